"""`verify`'s chat checks: compares the token ids of the engine's chat prompts with the source's."""

import json
from collections.abc import Awaitable, Callable, Collection, Iterator
from typing import NamedTuple

from endmark.advice import Advice, Command
from endmark.backends.client import Json
from endmark.backends.errors import EngineError
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.checks.catalogue import ABOUT_TEMPLATES
from endmark.checks.model import ResolvedModel
from endmark.contract.values import with_prefix
from endmark.errors import SourceError
from endmark.formats.template.chats import AGENT_CHATS, BASIC, chats
from endmark.proof.outcome import Outcome
from endmark.proof.tokens import TokenComparison, source_chat_ids, why_no_reference
from endmark.repair.diagnosis import Diagnosis
from endmark.text import excerpt, listed

# llama-server fills in these template variables itself unless the request sets them.
PINNED_VARIABLES = {"enable_thinking": True, "date_string": "01 Jan 2025", "datetime": "Jan 01 2025"}
_NOT_SETTINGS = ("messages", "tools", "bos_token", "eos_token", "add_generation_prompt")
_SHOWN = 6


def template_works(diagnosis: Diagnosis) -> list[Outcome]:
    """Reports a template error.

    A model often answers well enough with the wrong template, so its answers would not show one.
    """
    errors = [error for error in diagnosis.errors if error.rule in ABOUT_TEMPLATES]
    return [Outcome("template", "fail", f"{error.summary}: {error.evidence}") for error in errors[:1]]


class ChatEngine(NamedTuple):
    chat_ids: Callable[[Json], Awaitable[list[int]]]
    differing_by_template: Collection[str]
    """The probe chats that its chat template is known to render differently from the source's."""
    may_lack_bos: bool = False
    """Whether it may leave out a BOS that the chat template does not write, as transformers does."""


async def compare_chats(
    resolved: ResolvedModel, engine: ChatEngine, reference: HfTokenizer | None, limitation: str | None
) -> list[Outcome]:
    if not (resolved.source and resolved.source.templates):
        return []
    if reference is None:
        return [Outcome("chats", "skip", why_no_reference(resolved))]
    agreeing, differing = 0, {}
    for name, body in probe_requests():
        try:
            written = source_chat_ids(resolved, reference, body)
        except SourceError:
            continue
        try:
            ours = await engine.chat_ids(_as_sent(body))
        except EngineError as error:
            differing[name] = f"the engine refuses it: {excerpt(str(error), 120)}"
            continue
        tokens = TokenComparison.of(resolved, ours, with_prefix(written, resolved.needed.prefix))
        if tokens.first_difference is None or (engine.may_lack_bos and ours == written):
            agreeing += 1
        else:
            differing[name] = _around(tokens, tokens.first_difference)
    return list(_outcomes(engine.differing_by_template, agreeing, differing, limitation))


def _outcomes(
    by_template: Collection[str], agreeing: int, differing: dict[str, str], limitation: str | None
) -> Iterator[Outcome]:
    # The engine reformats tools and reasoning in its own way, even for a correct conversion.
    wrong = [name for name in differing if name in by_template or name in BASIC]
    if wrong:
        count = f"{len(differing)} of {agreeing + len(differing)}"
        detail = f"{count} probe chats get different ids; in {wrong[0]} {differing[wrong[0]]}"
        if limitation and not by_template:
            see = Advice(f"{detail}; this cannot be fixed in GGUF metadata, see {limitation} in ", Command("check"))
            yield Outcome("chats", "skip", see)
        else:
            yield Outcome("chats", "fail", detail)
        return
    if agreeing:
        yield Outcome("chats", "pass", f"the engine gives the source's ids for {agreeing} probe chats")
    else:
        yield Outcome("chats", "skip", "the source's chat template renders none of the probe chats")
    for name in list(differing)[:1]:
        detail = f"the chat template is the source's, but the engine reformats the messages of {listed(differing)}"
        yield Outcome("chats-reshaped", "skip", f"{detail}; in the first {differing[name]}")


def probe_requests() -> Iterator[tuple[str, Json]]:
    for chat in chats():
        context = chat["contexts"][0]
        if context["add_generation_prompt"] and chat["name"] not in AGENT_CHATS:
            settings = {key: value for key, value in context.items() if key not in _NOT_SETTINGS}
            body = {key: context[key] for key in ("messages", "tools") if key in context}
            yield chat["name"], body | {"chat_template_kwargs": PINNED_VARIABLES | settings}


def _as_sent(body: Json) -> Json:
    """A client sends a tool call's arguments as a JSON string, whereas a template gets them parsed."""

    def encode_arguments(value: Json) -> Json:
        return value | {"arguments": json.dumps(value["arguments"])} if "arguments" in value else value

    return dict(json.loads(json.dumps(body), object_hook=encode_arguments))


def _around(tokens: TokenComparison, place: int) -> str:
    ours, theirs = tokens.spelled(slice(max(0, place - 2), place + _SHOWN))
    return f'the engine gives "{excerpt(ours, 120)}" and the source "{excerpt(theirs, 120)}", at token {place}'
