"""What the engines that load a Hugging Face tokenizer have in common. They differ in their stop tokens."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from endmark.contract.values import NOT_APPLICABLE, AppliedContract, AppliedStops, Kind, Origin, SplitTokens, Unknown
from endmark.engines.chat_templates import source_template
from endmark.engines.profile import CannotPredict, EngineView, TemplateLoader
from endmark.formats.hf.tokens import SourceToken
from endmark.formats.loaded_model import LoadedModel

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source

# `apply_chat_template` adds nothing to what the template writes, and there is no route for infill.
HF_TOKENIZER: dict[str, object] = {
    "prefix.chat": NOT_APPLICABLE,
    "infill": NOT_APPLICABLE,
    "pooling.refuses_chat": False,
}


def read_hf_files(
    model: LoadedModel,
    kind: Kind,
    stops: Callable[["Source", int | None], Iterable[int | None]],
    template_loaders: tuple[TemplateLoader, ...] = ("tokenizer", "processor"),
) -> EngineView:
    """`stops` is given the source and its tokenizer's EOS."""
    if model.matched_source is None or (source := model.source) is None:
        raise CannotPredict(
            "the engine reads Hugging Face files and not the GGUF's keys; name those files with --source"
        )
    added, templates, eos_text = source.added_tokens, source.chat_templates, source.tokens.text_of("eos")
    eos = source.tokens.ids.get(eos_text or "", model.matched_source.by_text(eos_text))
    pair = (item if isinstance(item, str) else item.id for item in added.pair or ())
    finds_template = templates.of_tokenizer or (templates.has_processor and "processor" in template_loaders)
    not_stated = Unknown("the Hugging Face files do not say, so the engine's own default applies")

    def ids(tokens: tuple[SourceToken, ...] | None) -> tuple[int, ...] | Unknown:
        return not_stated if tokens is None else tuple(token.id for token in tokens if token.id is not None)

    values = HF_TOKENIZER | {
        "tokenizer": source.tokenizer,
        "template": source_template(model) if finds_template else None,
        "eos": eos,
        "stop": AppliedStops(tuple(sorted({token for token in stops(source, eos) if token is not None}))),
        "special_tokens": SplitTokens(),
        "prefix": ids(added.prefix),
        "suffix": () if kind == "chat" else ids(added.suffix),
        "pair": tuple(item for item in pair if item is not None) or not_stated,
        "pooling": source.pooling.name if source.pooling else not_stated,
        # It reads the very config.json that a GGUF is compared with.
        "hyperparameters": source.hyperparameters.values if model.is_hf_folder else NOT_APPLICABLE,
    }
    if kind == "reranker":
        by_flags = ("pooling", "rerank.prompt", "rerank.head", "rerank.answers", "rerank.segment_ids")
        values |= dict.fromkeys(by_flags, Unknown("that depends on how the engine is started"))
    return EngineView(AppliedContract(values, origin=Origin.HF_FILES), template_loaders=template_loaders)
