"""The chat template: whether there is one, whether it works, and whether it renders as the source's does."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.advice import Advice, Command
from endmark.checks.findings import Problem, Rule
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.needed import OWN_TEMPLATE
from endmark.checks.stop.turns import Turns
from endmark.checks.template.absent_tokens import MARKER_ABSENT, absent_tokens
from endmark.checks.template.agents import ABOUT_AGENTS, agent_problems
from endmark.checks.template.differences import differences_between, own_template, renders_differently
from endmark.checks.template.generation_prompt import TEMPLATE_PROMPT_DIFFERS, prompt_differs
from endmark.checks.template.manifest import explain_manifest
from endmark.checks.template.missing import TEMPLATE_MISSING, no_template, only_for_a_processor
from endmark.contract.compare import Comparison
from endmark.contract.template import RenderingDifference
from endmark.contract.values import NOT_APPLICABLE, Edit, Known, Origin, Unknown
from endmark.engines.chat_templates import source_template
from endmark.engines.registry import PROFILES
from endmark.formats.template import chats
from endmark.text import excerpt, listed

TEMPLATE_BROKEN = Rule("""template-broken: The chat template does not work.
    It does not parse, exceeds the limits on time or memory, or raises an error on every chat. Or it needs a Jinja
    feature that llama-server lacks, so that the server does not start. The repair writes the source's template, if that
    works.""")
TEMPLATE_NO_PROMPT = Rule("""template-no-prompt: The chat template writes no generation prompt.
    It writes the assistant's role header before each earlier answer, but not before the one that the model is to write.
    The repair writes the source's template, if that works. It is only a warning where the model writes that header
    itself, after its reasoning.""")
# What these find lies in the template itself, and so is the same in a folder and in its conversion.
OF_THE_TEMPLATE = (
    TEMPLATE_MISSING,
    TEMPLATE_BROKEN,
    TEMPLATE_NO_PROMPT,
    TEMPLATE_PROMPT_DIFFERS,
    MARKER_ABSENT,
    *ABOUT_AGENTS,
)


def needed(model: ResolvedModel) -> dict[str, object]:
    if model.source_rendering:
        return {"template": source_template(model)}
    if model.source and model.kind != "chat":
        return {"template": NOT_APPLICABLE}
    own = Known(own_template(model))
    if model.source:
        return {"template": Unknown("the source has no chat template; name one that has with --source", "source", own)}
    return {"template": model.unverified(own)}


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    if _uses_own_template(model, comparison):
        yield from _explain_own(model, comparison)
    if model.manifest and model.kind == "chat" and PROFILES[comparison.engine].runs_manifests:
        yield from explain_manifest(model, comparison)


def _uses_own_template(model: ResolvedModel, comparison: Comparison) -> bool:
    """An engine may use the source's template or a manifest's in place of the GGUF's."""
    applied = comparison.applied
    uses_the_sources = applied.origin is Origin.HF_FILES and not model.is_hf_folder
    is_replaced = applied.template and applied.template.is_from_manifest and not applied.template.may_be_own
    return model.generates and not uses_the_sources and not is_replaced


def template_failure(model: ResolvedModel, comparison: Comparison) -> str | None:
    """Why the engine cannot use the model's chat template at all, if it cannot."""
    defects = template_defects(model, comparison) if _uses_own_template(model, comparison) else ()
    return next((defect.evidence for defect in defects if defect.rule is TEMPLATE_BROKEN), None)


def _explain_own(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    if model.own_rendering and comparison.of("template", "missing"):
        yield only_for_a_processor(model)
        return
    defects = list(template_defects(model, comparison))
    can_use_source = model.has_named_source and model.source_rendering and not model.has_chosen_template
    edit = Edit("template", model.source.templates) if model.source and can_use_source else None
    yield from (replace(defect, edit=edit) if defect.severity == "error" else defect for defect in defects)
    differences = [RenderingDifference(d.chat, d.needed, d.applied) for d in comparison.of("template", "wrong")]
    if model.manifest:  # What a manifest adds to the template is another finding.
        differences = differences_between(model.needed.template, own_template(model))
    if differences and not defects:
        advice = Advice("if it was not changed on purpose: ", Command("fix", "--template", "source"))
        if model.source and model.source.templates == model.metadata.chat_templates:
            advice = Advice(
                "the template is the same, but not its bos_token or eos_token; change that with ",
                Command("fix", "--set", "KEY=TOKEN"),
            )
        yield renders_differently(differences, "the GGUF's template", "the source's", advice)
    if model.own_rendering and not defects:
        yield from prompt_differs(model.own_rendering)
    yield from agent_problems(model, PROFILES[comparison.engine])


def template_defects(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    """What is wrong with the model's own template, whatever the source's renders."""
    rendering, applied = model.own_rendering, comparison.applied.template
    or_source = "" if model.source else ", or name the model that it came from with --source"
    advice = Advice("give the model its own template with ", Command("fix", "--template", "FILE"), or_source)
    if rendering is None:
        yield from no_template(model, comparison, advice)
        return
    if rendering.broken:
        yield Problem(TEMPLATE_BROKEN, "chat will fail", f"the chat template is broken: {rendering.failure}", advice)
    elif "default" not in model.metadata.chat_templates:
        return  # A named template may be for another task, such as speech.
    elif applied and applied.unsupported:
        evidence = (
            f"the chat template uses {listed(map(excerpt, applied.unsupported))}, which llama-server's Jinja lacks"
        )
        yield Problem(TEMPLATE_BROKEN, "the server will not start", evidence, advice)
    elif all(chat in rendering.refusals for chat in chats.BASIC) and not rendering.failure:
        error = excerpt(rendering.refusals[chats.ONE_TURN], 200)
        yield Problem(
            TEMPLATE_BROKEN, "chat will fail", f"the chat template raises on every plain chat: {error}", advice
        )
    turns = model.stops.templates.get(OWN_TEMPLATE, Turns())
    if header := turns.missing_generation_prompt:
        model_writes_it = any(model.vocabulary.text(token) in header for token in turns.mid_turn)
        yield Problem(
            TEMPLATE_NO_PROMPT,
            "the model will not know that it is its turn to answer",
            f'the chat template writes "{excerpt(header)}" before earlier answers, but not as the generation prompt',
            advice,
            severity="warning" if model_writes_it else "error",
        )
    matches_source = bool(model.source_rendering) and not model.is_hf_folder and not comparison.of("template")
    yield from absent_tokens(model, turns, OWN_TEMPLATE, matches_source, advice)
