"""The ids that a real engine gives, beside the source's."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest

from endmark.backends.client import EngineError, Json
from endmark.backends.connect import chosen_backend, connect
from endmark.backends.engine import Engine
from endmark.backends.settings import EngineOptions, Launch
from endmark.contract.splitting import readable
from endmark.contract.tokenizer import BYTE_LEVEL
from endmark.errors import SourceError, UsageError
from endmark.profiles.registry import DEFAULT
from endmark.read.models import Model, local_path
from endmark.read.template.render import render_chat
from endmark.resolve.case import Case
from endmark.serve.launching import for_vectors
from endmark.serve.retrieve.weights.tokenizer import HfTokenizer, source_tokenizer

_CONTEXT = 256  # Nothing is computed.


@dataclass(frozen=True)
class Tokens:
    engine: list[int]
    source: list[int] | None
    """None without a source."""
    pieces: dict[int, str]
    """The text of each id on either side."""

    @classmethod
    def of(cls, case: Case, engine: list[int], source: list[int] | None) -> "Tokens":
        return cls(engine, source, _pieces(case, dict.fromkeys([*engine, *(source or ())])))

    @property
    def parting(self) -> int | None:
        """The first place at which the two differ."""
        pairs = zip_longest(self.engine, self.engine if self.source is None else self.source)
        return next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), None)

    def spelled(self, window: slice = slice(None)) -> tuple[str, str]:
        """The engine's pieces and the source's, with bars between them."""
        ours, theirs = ("|".join(self.pieces[t] for t in ids[window]) for ids in (self.engine, self.source or []))
        return ours, theirs


async def tokens(model: Model, options: EngineOptions, prompt: str | Json) -> Tokens:
    """For a text, as a completion or an embedding gets it, or for the body of a chat request."""
    case = Case(model.reading)
    if not isinstance(prompt, str) and not case.generates:
        raise UsageError(f"--chat needs a model that generates, and this one is of the kind {case.kind}")
    reference, theirs = reference_tokenizer(case), None
    if reference is None and case.facts.source and case.facts.source.named:
        raise SourceError(f"{case.facts.source.source.name}: it has no tokenizer.json, so its ids cannot be had")
    if reference and isinstance(prompt, str):
        theirs = [*case.needed.prefix, *reference.encode([prompt])[0], *case.needed.suffix]
    elif reference and not isinstance(prompt, str):
        theirs = source_chat_ids(case, reference, prompt)
    async with connect(case, options, _launch(model, case, options)) as engine:
        try:
            ours = await (_text_ids(engine, prompt) if isinstance(prompt, str) else engine.chat_ids(prompt))
        except EngineError as error:
            raise UsageError(f"the engine refuses it: {error}") from error
    return Tokens.of(case, ours, theirs)


def _launch(model: Model, case: Case, options: EngineOptions) -> Launch | None:
    if not chosen_backend(options):
        return None
    if case.generates:
        return Launch(model=local_path(model), context=options.context or _CONTEXT, slots=1)
    return for_vectors(case, local_path(model), replace(options, context=_CONTEXT, slots=1), "mean", ())


def reference_tokenizer(case: Case) -> HfTokenizer | None:
    """The source's own, also where the GGUF's tokens differ from it. None if there is none."""
    matched = case.facts.source
    if matched is None or not matched.source.tokens.complete or not (own := matched.source.tokenizer.vocabulary):
        return None
    return source_tokenizer(matched._replace(vocabulary=own), parse_special=True)


def why_no_reference(case: Case) -> str:
    if case.doubts_source_tokenizer:
        return "the source's tokenizer may be damaged, or --set pre overrules it; see `endmark check`"
    return "the source has no tokenizer.json"


async def _text_ids(engine: Engine, text: str) -> list[int]:
    return (await engine.tokenize([text], parse_special=True, add_special=True))[0]


def source_chat_ids(case: Case, reference: HfTokenizer, body: Json) -> list[int]:
    """As transformers' `apply_chat_template` gives them: the template writes everything, and nothing is added."""
    source = case.source
    if source is None or not source.templates:
        raise SourceError("the source has no chat template, so its ids for a chat cannot be had")
    named = {f"{role}_token": token.text for role, token in source.tokens.named.items() if token.text}
    variables = {"add_generation_prompt": True, **named, **body, **(body.get("chat_template_kwargs") or {})}
    return reference.encode([render_chat(source.templates, variables)])[0]


def _pieces(case: Case, ids: Iterable[int]) -> dict[int, str]:
    """Texts as a reader knows them. A part of a character keeps the vocabulary's spelling."""
    vocabulary, applied = case.vocabulary, case.view(DEFAULT).applied.tokenizer
    beyond = case.source.tokens.texts if case.source else {}
    pieces = {}
    for token in ids:
        text = vocabulary.text(token) if token in vocabulary else beyond.get(token, "")
        shown = readable(text) if applied and applied.kind == BYTE_LEVEL else text.replace("▁", " ")
        pieces[token] = text if text in vocabulary.matched_whole or "\ufffd" in shown else shown
    return pieces
