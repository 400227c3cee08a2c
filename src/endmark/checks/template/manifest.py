"""The Go template and the system prompt of an Ollama model, against the GGUF's chat template."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.advice import Advice, Command
from endmark.checks.findings import Problem, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.needed import MANIFEST_TEMPLATE, OWN_TEMPLATE
from endmark.checks.stop.turns import Turns
from endmark.checks.template.absent_tokens import absent_tokens
from endmark.checks.template.agents import TEMPLATE_IGNORES_TOOLS, lost_tool_parts
from endmark.checks.template.differences import differences_between, own_template, renders_differently
from endmark.checks.template.missing import TEMPLATE_MISSING, WRONG_FORMAT
from endmark.contract.compare import Comparison
from endmark.contract.template import Template
from endmark.contract.values import Edit
from endmark.engines.registry import PROFILES
from endmark.formats.template import chats
from endmark.text import excerpt, listed

_FOLLOW_THE_GGUF = Command("fix", "--template", "gguf")


def explain_manifest(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    applied = comparison.applied.template
    defects = list(_manifest_defects(model, applied, comparison.engine)) if applied and applied.is_from_manifest else []
    own = model.stops.templates.get(OWN_TEMPLATE, Turns())
    edit = Edit("template.manifest") if model.own_rendering and not (own.absent and own.delimiters) else None
    yield from (replace(defect, edit=edit) for defect in defects)
    if defects:
        return
    if differences := differences_between(_as_reference(model), applied):
        advice = Advice("if the Modelfile's TEMPLATE was not chosen on purpose: ", _FOLLOW_THE_GGUF)
        problem = renders_differently(differences, "Ollama", "the GGUF's template", advice)
        if model.manifest and model.manifest.system and {each.chat for each in differences} == {chats.ONE_TURN}:
            summary = "the Modelfile's SYSTEM will replace the model's default system message"
            problem = replace(problem, summary=summary, advice="if that is not on purpose, leave SYSTEM out")
        yield problem
    if applied and applied.is_from_manifest:
        yield from _lost_tools(model, applied, comparison.engine)


def _as_reference(model: ResolvedModel) -> Template | None:
    """The GGUF's template. The manifest's may do better with a chat that it refuses or loses a message of."""
    own, rendering = own_template(model), model.own_rendering
    return replace(own, mishandled=rendering.drops.union(rendering.refusals)) if own and rendering else None


def _manifest_defects(model: ResolvedModel, applied: Template, engine: str) -> Iterator[Problem]:
    assert model.manifest is not None
    own, theirs = model.stops.templates.get(OWN_TEMPLATE, Turns()), model.stops.templates.get(MANIFEST_TEMPLATE)
    advice = "write a Modelfile with the model's own TEMPLATE"
    if isinstance(model.go_template, str):
        advice = f"endmark cannot write the TEMPLATE, because {model.go_template}; write it yourself"
    if applied.may_be_own:
        advice += f", or {PROFILES[engine].upgrade}, which runs the GGUF's template"
    special = [model.vocabulary.text(token) for token in own.answer_opening if token in own.delimiters]
    prompt = model.manifest.rendering.chats.get(chats.ONE_TURN) if model.manifest.rendering else None
    if theirs and (defects := list(absent_tokens(model, theirs, MANIFEST_TEMPLATE, False, advice))):
        yield from defects
    elif not (model.manifest.template or model.manifest.has_renderer):
        evidence = "the model has no TEMPLATE, and Ollama up to 0.24 then sends the bare question"
        yield Problem(TEMPLATE_MISSING, WRONG_FORMAT, f"{evidence}, whatever the GGUF's template says", advice)
    elif prompt is not None and special and not any(text in prompt for text in special):
        evidence = f"Ollama's template replaces the GGUF's, and does not write {listed(map(excerpt, special))}"
        yield Problem(TEMPLATE_MISSING, WRONG_FORMAT, evidence, advice)


def _lost_tools(model: ResolvedModel, applied: Template, engine: str) -> Iterator[Problem]:
    if not (model.manifest and (go := model.manifest.template) and model.own_rendering):
        return
    fields = {"tools": "Tools", "tool calls": "ToolCalls"}
    absent = lost_tool_parts(model.own_rendering)
    if lost := {part: f".{field}" for part, field in fields.items() if part not in absent and not go.reads(field)}:
        summary = "requests with tools will be refused" if "tools" in lost else "tool calls will never reach the model"
        evidence = f"the GGUF's template writes {listed(lost)}, but the TEMPLATE lacks {listed(lost.values())}"
        later = f"{PROFILES[engine].upgrade}, which then prefers the GGUF's template, or " if applied.may_be_own else ""
        advice = Advice(f"{later}add that to the TEMPLATE, or use ", Command("serve"))
        yield warning(TEMPLATE_IGNORES_TOOLS, summary, evidence, advice)
