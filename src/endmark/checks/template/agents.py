"""What a chat template does with the requests of agents: their message orders and shapes, tools and long histories."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from endmark.advice import Advice, Command
from endmark.checks.findings import Problem, Rule, note
from endmark.checks.model import ResolvedModel
from endmark.contract.template import around_difference
from endmark.contract.values import Edit
from endmark.engines.profile import Profile
from endmark.formats.template import chats, probes
from endmark.formats.template.lenient import mishandled
from endmark.formats.template.probes import Loss, Rendering
from endmark.text import common_start, excerpt, listed

TEMPLATE_REFUSES = Rule("""template-refuses: The chat template raises an error on messages that agents send.
    These are a system message after the first turn, several user messages in a row, the `developer` role, content as a
    list of text parts, null content beside a tool call, and arguments as a JSON string or as an object. The finding
    names only the engines that hand such a message to the template. This is a note, and `fix --lenient` repairs it.""")
TEMPLATE_DROPS = Rule("""template-drops: The chat template silently leaves out or garbles a message that agents send.
    The messages are those of `template-refuses`. A Python repr in the prompt counts, such as `[{'type': 'text', ...}]`
    or `None`, and so do arguments that are quoted a second time. This is a note, and `fix --lenient` repairs it.""")
TEMPLATE_IGNORES_TOOLS = Rule("""template-ignores-tools: Tools, tool calls or tool results never reach the model.
    The chat template has no place for them, probably because the model was not trained on them. This is a note. It is
    a warning where the GGUF's template has tools, and the Go template of an Ollama model loses them.""")
TEMPLATE_REWRITES_HISTORY = Rule("""template-rewrites-history: A chat's prompt is no prefix of its continuation's.
    The template renders earlier messages differently once another follows, so the engine cannot use its prompt cache
    from that point on. This is a note. It names the template's own switch if there is one, such as
    `preserve_thinking`. The template is never rewritten, because the model may have been trained on it.""")
ABOUT_AGENTS = (TEMPLATE_REFUSES, TEMPLATE_DROPS, TEMPLATE_IGNORES_TOOLS, TEMPLATE_REWRITES_HISTORY)

# Where a prompt is, by the last of these texts that it has had.
_PLACES = {chats.SYSTEM: "after the system message", probes.QUESTION: "after the earlier user message"}


def agent_problems(model: ResolvedModel, profile: Profile) -> Iterator[Problem]:
    rendering = model.own_rendering
    if rendering is None or rendering.failure:
        return
    edit = Edit("template.lenient") if model.lenient else None
    advice = "--lenient cannot repair this template" if model.lenient else Advice(Command("fix", "--lenient"))
    by_order = {
        chat: Loss("raises on", rendering.refusals[chat])
        if chat in rendering.refusals
        else Loss("leaves out a message of")
        for chat in mishandled(rendering)
    }
    passed_on = set(profile.passes_on("".join(model.metadata.chat_templates.values()), rendering))
    by_shape = {shape: loss for shape, loss in rendering.lost_shapes.items() if shape in passed_on}
    for problem in *_lost_messages(by_order), *_lost_messages(by_shape):
        yield replace(problem, advice=advice, edit=edit, is_requested=model.lenient)
    if "default" in model.metadata.chat_templates and model.kind == "chat":
        yield from _ignored_tools(rendering)
        yield from _rewritten_history(rendering)


def _lost_messages(losses: Mapping[str, Loss]) -> Iterator[Problem]:
    """Engines that lose the same messages share a finding."""
    if refused := {name: loss.error for name, loss in losses.items() if loss.error is not None}:
        errors = "; ".join(excerpt(error, 120) for error in list(dict.fromkeys(refused.values()))[:3])
        evidence = f"the chat template raises on {listed(refused)}: {errors}"
        yield note(TEMPLATE_REFUSES, "an agent's requests may fail", evidence, topic=evidence)
    if verbs := dict.fromkeys(loss.verb for loss in losses.values() if loss.error is None):
        said = (f"{verb} {listed(name for name, loss in losses.items() if loss.verb == verb)}" for verb in verbs)
        evidence = f"the chat template {'; it '.join(said)}"
        yield note(TEMPLATE_DROPS, "an agent's message may not reach the model intact", evidence, topic=evidence)


def lost_tool_parts(rendering: Rendering) -> list[str]:
    offers = any(probes.TOOL_NAME in rendering.chats.get(chat, "") for chat in chats.WITH_TOOLS)
    used = rendering.chats.get(chats.TOOL_RESULT, "")
    reaches = {"tools": offers, "tool calls": probes.ARGUMENT in used, "tool results": probes.RESULT in used}
    return [part for part, is_rendered in reaches.items() if not is_rendered]


def _ignored_tools(rendering: Rendering) -> Iterator[Problem]:
    if lost := lost_tool_parts(rendering):
        error = rendering.refusals.get(chats.TOOL_RESULT)
        evidence = f"the chat template does not put {listed(lost)} into the prompt"
        evidence += "" if error is None else f", and raises on {chats.TOOL_RESULT}: {excerpt(error, 120)}"
        advice = Advice(
            "if the model was trained on tools, give it that template: ", Command("fix", "--template", "FILE")
        )
        yield note(TEMPLATE_IGNORES_TOOLS, f"{listed(lost)} will never reach the model", evidence, advice)


def _rewritten_history(rendering: Rendering) -> Iterator[Problem]:
    if (rewrite := rendering.rewrite) is None:
        return
    kept = common_start(rewrite.earlier, rewrite.later)
    place = next((place for text, place in reversed(_PLACES.items()) if text in kept), "before the first user message")
    earlier, later = around_difference(*map(_with_variable_names, (rewrite.earlier, rewrite.later)))
    evidence = f"once a chat has grown to {rewrite.chat}, its prompt changes {place}: {earlier} becomes {later}"
    advice = "the template has no switch for this, and the model may have been trained on it, so it is left as it is"
    if rewrite.switch:
        advice = f'the template has a switch for this: send "chat_template_kwargs": {json.dumps(rewrite.switch)}'
    summary = "each new user message will make the prompt cache miss earlier turns"
    yield note(TEMPLATE_REWRITES_HISTORY, summary, evidence, advice)


def _with_variable_names(prompt: str) -> str:
    return prompt.replace(probes.BOS, "{{ bos_token }}").replace(probes.EOS, "{{ eos_token }}")
