"""Holds a running engine's chat prompts to the source's, id for id."""

import json
from collections.abc import Iterator

from endmark.backends.client import EngineError, Json
from endmark.backends.engine import Engine
from endmark.checks.catalogue import ON_TEMPLATES
from endmark.checks.diagnose import Diagnosis
from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError
from endmark.formats.template.chats import BASIC, OF_AGENTS, chats
from endmark.proof.outcome import Outcome
from endmark.proof.tokens import Tokens, source_chat_ids, why_no_reference
from endmark.serve.retrieve.weights.hf_tokenizer import HfTokenizer
from endmark.text import excerpt, listed

# llama-server gives these values of its own, unless a request does.
_PINNED = {"enable_thinking": True, "date_string": "01 Jan 2025", "datetime": "Jan 01 2025"}
_NOT_SETTINGS = ("messages", "tools", "bos_token", "eos_token", "add_generation_prompt")
_SHOWN = 6


def template_works(diagnosis: Diagnosis) -> list[Outcome]:
    """A model often answers well enough under a foreign template, so its answers alone do not show one."""
    errors = [error for error in diagnosis.errors if error.rule in ON_TEMPLATES]
    return [Outcome("template", "fail", f"{error.summary}: {error.evidence}") for error in errors[:1]]


async def compare_chats(
    resolved: ResolvedModel, engine: Engine, reference: HfTokenizer | None, limit: str | None
) -> list[Outcome]:
    if not (resolved.source and resolved.source.templates):
        return []
    if reference is None:
        return [Outcome("chats", "skip", why_no_reference(resolved))]
    prefix, agreeing, parted = list(resolved.needed.prefix), 0, {}
    for name, body in _requests():
        try:
            theirs = source_chat_ids(resolved, reference, body)
        except SourceError:
            continue
        theirs = theirs if theirs[: len(prefix)] == prefix else prefix + theirs
        try:
            tokens = Tokens.of(resolved, await engine.chat_ids(_as_sent(body)), theirs)
        except EngineError as error:
            parted[name] = f"the engine refuses it: {excerpt(str(error), 120)}"
            continue
        if tokens.parting is None:
            agreeing += 1
        else:
            parted[name] = _around(tokens, tokens.parting)
    return list(_outcomes(resolved, engine, agreeing, parted, limit))


def _outcomes(
    resolved: ResolvedModel, engine: Engine, agreeing: int, parted: dict[str, str], limit: str | None
) -> Iterator[Outcome]:
    differences = resolved.differences(engine.survey.profile).of("template")
    by_the_file = {difference.subject for difference in differences}
    # The engine reshapes tools and reasoning in ways of its own, for a faithful conversion too.
    wrong = [name for name in parted if name in by_the_file or name in BASIC]
    if wrong:
        detail = (
            f"{len(parted)} of {agreeing + len(parted)} probe chats get other ids; in {wrong[0]} {parted[wrong[0]]}"
        )
        if limit and not differences:
            yield Outcome("chats", "skip", f"{detail}; no key cures it, see {limit} in `endmark check`")
        else:
            yield Outcome("chats", "fail", detail)
        return
    if agreeing:
        yield Outcome("chats", "pass", f"the engine gives the source's ids for {agreeing} probe chats")
    else:
        yield Outcome("chats", "skip", "the source's template takes no probe chat")
    for name in list(parted)[:1]:
        detail = f"the template is the source's, but the engine has its own way with {listed(parted)}"
        yield Outcome("chats-reshaped", "skip", f"{detail}; in the first {parted[name]}")


def _requests() -> Iterator[tuple[str, Json]]:
    for chat in chats():
        context = chat["contexts"][0]
        if context["add_generation_prompt"] and chat["name"] not in OF_AGENTS:
            settings = {key: value for key, value in context.items() if key not in _NOT_SETTINGS}
            body = {key: context[key] for key in ("messages", "tools") if key in context}
            yield chat["name"], body | {"chat_template_kwargs": _PINNED | settings}


def _as_sent(body: Json) -> Json:
    """A client sends a call's arguments as JSON text, and a template gets them parsed."""

    def encode_arguments(value: Json) -> Json:
        return value | {"arguments": json.dumps(value["arguments"])} if "arguments" in value else value

    return dict(json.loads(json.dumps(body), object_hook=encode_arguments))


def _around(tokens: Tokens, place: int) -> str:
    ours, theirs = tokens.spelled(slice(max(0, place - 2), place + _SHOWN))
    return f'the engine gives "{excerpt(ours, 120)}" and the source "{excerpt(theirs, 120)}", at token {place}'
