"""What the engines that load a source's own tokenizer have in common. They differ in where they stop."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from endmark.contract.values import AppliedContract, Kind
from endmark.engines.profile import TemplateLoader, Unknown, View
from endmark.engines.templates import in_source
from endmark.formats.loaded_model import LoadedModel

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source


def read_source_files(
    loaded: LoadedModel,
    kind: Kind,
    stops: Callable[["Source", int | None], Iterable[int | None]],
    template_loaders: tuple[TemplateLoader, ...] = ("tokenizer", "processor"),
) -> View:
    """`stops` is given the source and its tokenizer's EOS."""
    if loaded.source is None:
        raise Unknown("it reads Hugging Face files, not the GGUF; name them with --source")
    source, wrapping = loaded.source.source, loaded.source.source.wrapping
    eos_text = source.tokens.text_of("eos")
    eos = source.tokens.ids.get(eos_text or "", loaded.source.by_text(eos_text))
    pair = [item if isinstance(item, str) else item.id for item in wrapping.pair or ()]
    stated = {"prefix": wrapping.prefix, "suffix": wrapping.suffix, "pooling": source.pooling}
    unknown = {field: f"the source's files leave the {field} to it" for field, said in stated.items() if said is None}
    pooling = source.pooling.name if source.pooling else None
    if kind == "reranker":
        unknown |= dict.fromkeys(("prompt", "pooling"), "how it scores a pair is set at its launch")
    templates = source.chat_templates
    finds_template = templates.of_tokenizer or (templates.has_processor and "processor" in template_loaders)
    applied = AppliedContract(
        prefix=tuple(token.id for token in wrapping.prefix or () if token.id is not None),
        suffix=tuple(token.id for token in wrapping.suffix or () if token.id is not None and kind != "chat"),
        pair=tuple(item for item in pair if item is not None) or None,
        stop=tuple(sorted({token for token in stops(source, eos) if token is not None})),
        eos=eos,
        template=in_source(loaded) if finds_template else None,
        pooling=pooling,
        tokenizer=source.tokenizer,
        unknown=unknown,
    )
    return View(applied, template_loaders=template_loaders)
