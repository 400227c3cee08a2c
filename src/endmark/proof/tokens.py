"""The ids that a real engine gives, beside the source's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest

from endmark.backends.client import EngineError, Json
from endmark.backends.connect import chosen_backend, connect
from endmark.backends.engine import Engine
from endmark.backends.settings import EngineOptions, Launch
from endmark.checks.model import ResolvedModel
from endmark.contract.pre_tokenization import readable
from endmark.contract.tokenizer import BYTE_LEVEL
from endmark.engines.registry import DEFAULT
from endmark.errors import SourceError, UsageError
from endmark.formats.template.render import render_chat
from endmark.locate.loader import LocatedModel, local_path
from endmark.serve.launching import for_vectors
from endmark.serve.retrieve.weights.hf_tokenizer import HfTokenizer, source_tokenizer

_CONTEXT = 256  # Nothing is computed.


@dataclass(frozen=True)
class Tokens:
    engine: list[int]
    source: list[int] | None
    """None without a source."""
    pieces: dict[int, str]
    """The text of each id on either side."""

    @classmethod
    def of(cls, resolved: ResolvedModel, engine: list[int], source: list[int] | None) -> "Tokens":
        return cls(engine, source, _pieces(resolved, dict.fromkeys([*engine, *(source or ())])))

    @property
    def parting(self) -> int | None:
        """The first place at which the two differ."""
        pairs = zip_longest(self.engine, self.engine if self.source is None else self.source)
        return next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), None)

    def spelled(self, window: slice = slice(None)) -> tuple[str, str]:
        """The engine's pieces and the source's, with bars between them."""
        ours, theirs = ("|".join(self.pieces[t] for t in ids[window]) for ids in (self.engine, self.source or []))
        return ours, theirs


async def tokens(model: LocatedModel, options: EngineOptions, prompt: str | Json) -> Tokens:
    """For a text, as a completion or an embedding gets it, or for the body of a chat request."""
    resolved = ResolvedModel(model.loaded)
    if not isinstance(prompt, str) and not resolved.generates:
        raise UsageError(f"--chat needs a model that generates, and this one is of the kind {resolved.kind}")
    reference, theirs = reference_tokenizer(resolved), None
    if reference is None and resolved.facts.source and resolved.facts.source.named:
        raise SourceError(f"{resolved.facts.source.source.name}: it has no tokenizer.json, so its ids cannot be had")
    if reference and isinstance(prompt, str):
        theirs = [*resolved.needed.prefix, *reference.encode([prompt])[0], *resolved.needed.suffix]
    elif reference and not isinstance(prompt, str):
        theirs = source_chat_ids(resolved, reference, prompt)
    async with connect(resolved, options, _launch(model, resolved, options)) as engine:
        try:
            ours = await (_text_ids(engine, prompt) if isinstance(prompt, str) else engine.chat_ids(prompt))
        except EngineError as error:
            raise UsageError(f"the engine refuses it: {error}") from error
    return Tokens.of(resolved, ours, theirs)


def _launch(model: LocatedModel, resolved: ResolvedModel, options: EngineOptions) -> Launch | None:
    if not chosen_backend(options):
        return None
    if resolved.generates:
        return Launch(model=local_path(model), context=options.context or _CONTEXT, slots=1)
    return for_vectors(resolved, local_path(model), replace(options, context=_CONTEXT, slots=1), "mean", ())


def reference_tokenizer(resolved: ResolvedModel) -> HfTokenizer | None:
    """The source's own, also where the GGUF's tokens differ from it. None if there is none."""
    matched = resolved.facts.source
    if matched is None or not matched.source.tokens.complete or not (own := matched.source.tokenizer.vocabulary):
        return None
    return source_tokenizer(matched._replace(vocabulary=own), parse_special=True)


def why_no_reference(resolved: ResolvedModel) -> str:
    if resolved.doubts_source_tokenizer:
        return "the source's tokenizer may be damaged, or --set pre overrules it; see `endmark check`"
    return "the source has no tokenizer.json"


async def _text_ids(engine: Engine, text: str) -> list[int]:
    return (await engine.tokenize([text], parse_special=True, add_special=True))[0]


def source_chat_ids(resolved: ResolvedModel, reference: HfTokenizer, body: Json) -> list[int]:
    """As transformers' `apply_chat_template` gives them: the template writes everything, and nothing is added."""
    source = resolved.source
    if source is None or not source.templates:
        raise SourceError("the source has no chat template, so its ids for a chat cannot be had")
    named = {f"{role}_token": token.text for role, token in source.tokens.named.items() if token.text}
    variables = {"add_generation_prompt": True, **named, **body, **(body.get("chat_template_kwargs") or {})}
    return reference.encode([render_chat(source.templates, variables)])[0]


def _pieces(resolved: ResolvedModel, ids: Iterable[int]) -> dict[int, str]:
    """Texts as a reader knows them. A part of a character keeps the vocabulary's spelling."""
    vocabulary, applied = resolved.vocabulary, resolved.view(DEFAULT).applied.tokenizer
    beyond = resolved.source.tokens.texts if resolved.source else {}
    pieces = {}
    for token in ids:
        text = vocabulary.text(token) if token in vocabulary else beyond.get(token, "")
        shown = readable(text) if applied and applied.kind == BYTE_LEVEL else text.replace("▁", " ")
        pieces[token] = text if text in vocabulary.matched_whole or "\ufffd" in shown else shown
    return pieces
