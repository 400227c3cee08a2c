"""`verify`'s chat checks: compares the token ids of the engine's chat prompts with the source's."""

import json
from collections.abc import Iterator

from endmark.advice import Advice, Command
from endmark.backends.client import Json
from endmark.backends.engine import Engine
from endmark.backends.errors import EngineError
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.checks.catalogue import ABOUT_TEMPLATES
from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError
from endmark.formats.template.chats import AGENT_CHATS, BASIC, chats
from endmark.proof.outcome import Outcome
from endmark.proof.tokens import TokenComparison, source_chat_ids, why_no_reference
from endmark.repair.diagnosis import Diagnosis
from endmark.text import excerpt, listed

# llama-server fills in these template variables itself unless the request sets them.
_PINNED = {"enable_thinking": True, "date_string": "01 Jan 2025", "datetime": "Jan 01 2025"}
_NOT_SETTINGS = ("messages", "tools", "bos_token", "eos_token", "add_generation_prompt")
_SHOWN = 6


def template_works(diagnosis: Diagnosis) -> list[Outcome]:
    """Reports a template error.

    A model often answers well enough with the wrong template, so its answers would not show one.
    """
    errors = [error for error in diagnosis.errors if error.rule in ABOUT_TEMPLATES]
    return [Outcome("template", "fail", f"{error.summary}: {error.evidence}") for error in errors[:1]]


async def compare_chats(
    resolved: ResolvedModel, engine: Engine, reference: HfTokenizer | None, limitation: str | None
) -> list[Outcome]:
    if not (resolved.source and resolved.source.templates):
        return []
    if reference is None:
        return [Outcome("chats", "skip", why_no_reference(resolved))]
    prefix, agreeing, differing = list(resolved.needed.prefix), 0, {}
    for name, body in _requests():
        try:
            theirs = source_chat_ids(resolved, reference, body)
        except SourceError:
            continue
        theirs = theirs if theirs[: len(prefix)] == prefix else prefix + theirs
        try:
            tokens = TokenComparison.of(resolved, await engine.chat_ids(_as_sent(body)), theirs)
        except EngineError as error:
            differing[name] = f"the engine refuses it: {excerpt(str(error), 120)}"
            continue
        if tokens.first_difference is None:
            agreeing += 1
        else:
            differing[name] = _around(tokens, tokens.first_difference)
    return list(_outcomes(resolved, engine, agreeing, differing, limitation))


def _outcomes(
    resolved: ResolvedModel, engine: Engine, agreeing: int, differing: dict[str, str], limitation: str | None
) -> Iterator[Outcome]:
    differences = resolved.compared_with(engine.info.profile).of("template")
    by_the_file = {difference.chat for difference in differences}
    # The engine reformats tools and reasoning in its own way, even for a correct conversion.
    wrong = [name for name in differing if name in by_the_file or name in BASIC]
    if wrong:
        count = f"{len(differing)} of {agreeing + len(differing)}"
        detail = f"{count} probe chats get different ids; in {wrong[0]} {differing[wrong[0]]}"
        if limitation and not differences:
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


def _requests() -> Iterator[tuple[str, Json]]:
    for chat in chats():
        context = chat["contexts"][0]
        if context["add_generation_prompt"] and chat["name"] not in AGENT_CHATS:
            settings = {key: value for key, value in context.items() if key not in _NOT_SETTINGS}
            body = {key: context[key] for key in ("messages", "tools") if key in context}
            yield chat["name"], body | {"chat_template_kwargs": _PINNED | settings}


def _as_sent(body: Json) -> Json:
    """A client sends a tool call's arguments as a JSON string, whereas a template gets them parsed."""

    def encode_arguments(value: Json) -> Json:
        return value | {"arguments": json.dumps(value["arguments"])} if "arguments" in value else value

    return dict(json.loads(json.dumps(body), object_hook=encode_arguments))


def _around(tokens: TokenComparison, place: int) -> str:
    ours, theirs = tokens.spelled(slice(max(0, place - 2), place + _SHOWN))
    return f'the engine gives "{excerpt(ours, 120)}" and the source "{excerpt(theirs, 120)}", at token {place}'
