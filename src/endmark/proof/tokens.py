"""`tokens`: the token ids that a real engine gives for an input, next to the source's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest

from endmark.advice import Advice, Command
from endmark.backends.client import Json
from endmark.backends.connect import chosen_backend, connect
from endmark.backends.engine import Engine
from endmark.backends.errors import EngineError
from endmark.backends.hf_tokenizer import HfTokenizer, source_tokenizer
from endmark.backends.launching import for_vectors
from endmark.backends.settings import EngineOptions, LaunchConfig
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve
from endmark.contract.pre_tokenization import readable
from endmark.contract.tokenizer import BYTE_LEVEL
from endmark.engines.registry import DEFAULT
from endmark.errors import SourceError, UsageError
from endmark.formats.template.render import render_chat
from endmark.locate.loader import LocatedModel, local_path

_CONTEXT = 256  # Nothing is computed.


@dataclass(frozen=True)
class TokenComparison:
    engine: list[int]
    source: list[int] | None
    """None without a source."""
    pieces: dict[int, str]
    """The text of each id on either side."""

    @classmethod
    def of(cls, resolved: ResolvedModel, engine: list[int], source: list[int] | None) -> "TokenComparison":
        return cls(engine, source, readable_pieces(resolved, dict.fromkeys([*engine, *(source or ())])))

    @property
    def first_difference(self) -> int | None:
        """The first position at which the two sequences differ, or None."""
        pairs = zip_longest(self.engine, self.engine if self.source is None else self.source)
        return next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), None)

    def spelled(self, window: slice = slice(None)) -> tuple[str, str]:
        """The engine's pieces and the source's, with bars between them."""
        ours, theirs = ("|".join(self.pieces[t] for t in ids[window]) for ids in (self.engine, self.source or []))
        return ours, theirs


async def tokens(model: LocatedModel, options: EngineOptions, prompt: str | Json) -> TokenComparison:
    """`prompt` is a text, tokenized as for a completion or an embedding, or the body of a chat request."""
    resolved = resolve(model.loaded)
    if not isinstance(prompt, str) and not resolved.generates:
        raise UsageError(f"--chat needs a model that generates, and this model's kind is {resolved.kind}")
    reference, theirs = reference_tokenizer(resolved), None
    if reference is None and resolved.source and resolved.has_named_source:
        raise SourceError(f"{resolved.source.name}: it has no tokenizer.json, so its token ids cannot be computed")
    if reference and isinstance(prompt, str):
        theirs = [*resolved.needed.prefix, *reference.encode([prompt])[0], *resolved.needed.suffix]
    elif reference and not isinstance(prompt, str):
        theirs = source_chat_ids(resolved, reference, prompt)
    async with connect(resolved, options, _launch(model, resolved, options)) as engine:
        try:
            ours = await (_text_ids(engine, prompt) if isinstance(prompt, str) else engine.chat_ids(prompt))
        except EngineError as error:
            raise UsageError(f"the engine refuses it: {error}") from error
    return TokenComparison.of(resolved, ours, theirs)


def _launch(model: LocatedModel, resolved: ResolvedModel, options: EngineOptions) -> LaunchConfig | None:
    if not chosen_backend(options):
        return None
    if resolved.generates:
        return LaunchConfig(model=local_path(model), context=options.context or _CONTEXT, slots=1)
    return for_vectors(resolved, local_path(model), replace(options, context=_CONTEXT, slots=1), "mean", ())


def reference_tokenizer(resolved: ResolvedModel) -> HfTokenizer | None:
    """Returns the source's own tokenizer, even if the GGUF's vocabulary differs from it, or None."""
    matched = resolved.matched_source
    if matched is None or not matched.source.tokens.complete or not (own := matched.source.tokenizer.vocabulary):
        return None
    return source_tokenizer(matched._replace(vocabulary=own), parse_special=True)


def why_no_reference(resolved: ResolvedModel) -> Advice:
    if resolved.distrusts_source_tokenizer:
        return Advice("the source's tokenizer may be damaged, or --set pre overrules it; see ", Command("check"))
    return Advice("the source has no tokenizer.json")


async def _text_ids(engine: Engine, text: str) -> list[int]:
    return (await engine.tokenize([text], parse_special=True, add_special=True))[0]


def source_chat_ids(resolved: ResolvedModel, reference: HfTokenizer, body: Json) -> list[int]:
    """Tokenizes like transformers' `apply_chat_template`: only the template writes special tokens, even BOS."""
    source = resolved.source
    if source is None or not source.templates:
        raise SourceError("the source has no chat template, so its token ids for a chat cannot be computed")
    named = {f"{role}_token": token.text for role, token in source.tokens.named.items() if token.text}
    variables = {"add_generation_prompt": True, **named, **body, **(body.get("chat_template_kwargs") or {})}
    return reference.encode([render_chat(source.templates, variables)])[0]


def readable_pieces(resolved: ResolvedModel, ids: Iterable[int]) -> dict[int, str]:
    """Returns each token's readable text. An incomplete UTF-8 character keeps the vocabulary's spelling."""
    vocabulary, applied = resolved.vocabulary, resolved.view(DEFAULT).applied.tokenizer
    beyond = resolved.source.tokens.texts if resolved.source else {}
    pieces = {}
    for token in ids:
        text = vocabulary.text(token) if token in vocabulary else beyond.get(token, "")
        shown = readable(text) if applied and applied.kind == BYTE_LEVEL else text.replace("▁", " ")
        pieces[token] = text if text in vocabulary.matched_whole or "\ufffd" in shown else shown
    return pieces
