"""The chat template: whether there is one, whether it works, and whether it renders as the source's does."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.advice import Advice, Command
from endmark.checks.findings import NAME_THE_SOURCE, Problem, Rule, note, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.needed import MANIFEST_TEMPLATE, OWN_TEMPLATE
from endmark.checks.stop.turns import Turns
from endmark.checks.template.absent_tokens import MARKER_ABSENT, absent_tokens
from endmark.checks.template.generation_prompt import TEMPLATE_PROMPT_DIFFERS, prompt_differs
from endmark.contract.compare import Comparison
from endmark.contract.template import RenderingDifference, Template, rendering_differences
from endmark.contract.values import NOT_APPLICABLE, Edit, Known, Origin, Unknown
from endmark.engines.chat_templates import gguf_template, source_template
from endmark.engines.registry import PROFILES
from endmark.formats.template import chats
from endmark.formats.template.lenient import mishandled
from endmark.models.families import TURN_FORMATS
from endmark.text import counted, excerpt, listed

TEMPLATE_MISSING = Rule("""template-missing: A chat model has no chat template.
    llama-server then uses ChatML, whatever the vocabulary holds. If the source has a template, this is an error and the
    repair writes that template. If only the model's name says that it is for chat, it is a warning. An Ollama model
    whose template is a bare `{{ .Prompt }}` has this error too, and gets a Modelfile without that template. So does a
    folder whose only template is in `chat_template.json`, for the engines that load no processor. There the repair
    copies it into `tokenizer_config.json`.""")
TEMPLATE_BROKEN = Rule("""template-broken: The chat template does not work.
    It does not parse, exceeds the limits on time or memory, or raises an error on every chat. Or it needs a Jinja
    feature that llama-server lacks, so that the server does not start. The repair writes the source's template, if that
    works.""")
TEMPLATE_NO_PROMPT = Rule("""template-no-prompt: The chat template writes no generation prompt.
    It writes the assistant's role header before each earlier answer, but not before the one that the model is to write.
    The repair writes the source's template, if that works. It is only a warning where the model writes that header
    itself, after its reasoning.""")
TEMPLATE_DIFFERS = Rule("""template-differs: The chat template renders a probe chat differently from the source's.
    Publishers patch templates on purpose, so this is a warning, and only `fix --template source` replaces the template.
    An Ollama model's Go template and system prompt are compared with the GGUF's template in the same way.""")
TEMPLATE_REFUSES = Rule("""template-refuses: The chat template raises an error on messages that agents send.
    These are a system message after the first turn, and several user messages in a row. This is a note, and
    `fix --lenient` repairs it.""")
TEMPLATE_DROPS = Rule("""template-drops: The chat template silently leaves out a message.
    It is a late system message, one of several user messages in a row, or a tool's result, all of which agents send.
    This is a note. `fix --lenient` repairs it, unless the message is a tool's result.""")
# What these find lies in the template itself, and so is the same in a folder and in its conversion.
OF_THE_TEMPLATE = (
    TEMPLATE_MISSING,
    TEMPLATE_BROKEN,
    TEMPLATE_NO_PROMPT,
    TEMPLATE_PROMPT_DIFFERS,
    MARKER_ABSENT,
    TEMPLATE_REFUSES,
    TEMPLATE_DROPS,
)
_WRONG_FORMAT = "chats will have the wrong format"


def needed(model: ResolvedModel) -> dict[str, object]:
    if model.source_rendering:
        return {"template": source_template(model)}
    if model.source and model.kind != "chat":
        return {"template": NOT_APPLICABLE}
    own = Known(_own_template(model))
    if model.source:
        return {"template": Unknown("the source has no chat template; name one that has with --source", "source", own)}
    return {"template": model.unverified(own)}


def _own_template(model: ResolvedModel) -> Template | None:
    value = gguf_template(model, model.own_rendering, model.prefix.tokens)
    known = value.assumed if isinstance(value, Unknown) else value
    return known.value if known else None


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    if _uses_own_template(model, comparison):
        yield from _explain_own(model, comparison)
    if model.manifest and model.kind == "chat" and PROFILES[comparison.engine].runs_manifests:
        yield from _explain_manifest(model, comparison.applied.template)


def _uses_own_template(model: ResolvedModel, comparison: Comparison) -> bool:
    """An engine may use the source's template or a manifest's in place of the GGUF's."""
    applied = comparison.applied
    uses_the_sources = applied.origin is Origin.HF_FILES and not model.is_hf_folder
    return model.generates and not uses_the_sources and not (applied.template and applied.template.is_from_manifest)


def template_failure(model: ResolvedModel, comparison: Comparison) -> str | None:
    """Why the engine cannot use the model's chat template at all, if it cannot."""
    defects = template_defects(model, comparison) if _uses_own_template(model, comparison) else ()
    return next((defect.evidence for defect in defects if defect.rule is TEMPLATE_BROKEN), None)


def _explain_own(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    if model.own_rendering and comparison.of("template", "missing"):
        yield _only_for_a_processor(model)
        return
    defects = list(template_defects(model, comparison))
    can_use_source = model.has_named_source and model.source_rendering and not model.has_chosen_template
    edit = Edit("template", model.source.templates) if model.source and can_use_source else None
    yield from (replace(defect, edit=edit) if defect.severity == "error" else defect for defect in defects)
    differences = [RenderingDifference(d.chat, d.needed, d.applied) for d in comparison.of("template", "wrong")]
    if model.manifest:  # What a manifest adds to the template is another finding.
        differences = _differences(model.needed.template, _own_template(model))
    if differences and not defects:
        advice = Advice("if it was not changed on purpose: ", Command("fix", "--template", "source"))
        if model.source and model.source.templates == model.metadata.chat_templates:
            advice = Advice(
                "the template is the same, but not its bos_token or eos_token; change that with ",
                Command("fix", "--set", "KEY=TOKEN"),
            )
        yield _renders_differently(differences, "the GGUF's template", "the source's", advice)
    if model.own_rendering and not defects:
        yield from prompt_differs(model.own_rendering)
    yield from _lost_messages(model)


def template_defects(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    """What is wrong with the model's own template, whatever the source's renders."""
    rendering, applied = model.own_rendering, comparison.applied.template
    or_source = "" if model.source else ", or name the model that it came from with --source"
    advice = Advice("give the model its own template with ", Command("fix", "--template", "FILE"), or_source)
    if rendering is None:
        if comparison.of("template", "missing"):
            evidence = "the source has a chat template, and the GGUF has none"
            is_certain = model.has_named_source
            yield Problem(
                TEMPLATE_MISSING,
                _WRONG_FORMAT,
                evidence,
                advice if is_certain else NAME_THE_SOURCE,
                severity="error" if is_certain else "warning",
            )
        elif sign := _sign_of_chat_model(model):
            evidence = f"{sign}, but it has no chat template"
            yield warning(TEMPLATE_MISSING, _WRONG_FORMAT.replace("will", "may"), evidence, advice)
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


def _sign_of_chat_model(model: ResolvedModel) -> str | None:
    if model.metadata.names.suggest_chat_model:
        return "its name says that it is a chat model"
    # A folder's name is its owner's choice, and says little.
    ends = [token for token in model.needed.stop if model.vocabulary.text(token) in TURN_FORMATS]
    return (
        f"it stops on {model.vocabulary.describe(ends[0])}, an end-of-turn token"
        if model.is_hf_folder and ends
        else None
    )


def _only_for_a_processor(model: ResolvedModel) -> Problem:
    assert model.source is not None
    templates = model.source.chat_templates
    return Problem(
        TEMPLATE_MISSING,
        _WRONG_FORMAT,
        f"the only chat template is in {templates.processor_file}, which AutoTokenizer does not read",
        edit=Edit("template", templates.of_processor, "add"),
        # A model that has a processor is meant to be loaded with it.
        severity="warning" if templates.has_processor else "error",
    )


def _explain_manifest(model: ResolvedModel, applied: Template | None) -> Iterator[Problem]:
    assert model.manifest is not None
    own, theirs = model.stops.templates.get(OWN_TEMPLATE, Turns()), model.stops.templates.get(MANIFEST_TEMPLATE)
    advice = "write a Modelfile with the model's own TEMPLATE"
    defects = list(absent_tokens(model, theirs, MANIFEST_TEMPLATE, False, advice)) if theirs else []
    special = [model.vocabulary.text(token) for token in own.answer_opening if token in own.delimiters]
    prompt = model.manifest.rendering.chats.get(chats.ONE_TURN) if model.manifest.rendering else None
    if prompt is not None and special and not defects and not any(text in prompt for text in special):
        evidence = f"Ollama's template replaces the GGUF's, and does not write {listed(map(excerpt, special))}"
        defects.append(Problem(TEMPLATE_MISSING, _WRONG_FORMAT, evidence, advice))
    # Without the manifest's TEMPLATE, Ollama uses the GGUF's.
    edit = Edit("template.manifest", action="remove") if own.delimiters and not own.absent else None
    yield from (replace(defect, edit=edit) for defect in defects)
    if not defects and (differences := _differences(_own_template(model), applied)):
        advice = "if it was not changed on purpose, leave TEMPLATE and SYSTEM out of the Modelfile"
        yield _renders_differently(differences, "Ollama", "the GGUF's template", advice)


def _differences(needed: Template | None, applied: Template | None) -> list[RenderingDifference]:
    return list(rendering_differences(needed, applied)) if needed and applied else []


def _renders_differently(differences: list[RenderingDifference], whose: str, reference: str, advice: str) -> Problem:
    (chat, needed, applied), others = differences[0], len(differences) - 1
    evidence = f"for the chat {chat}, {whose} gives {applied}, and {reference} {needed}"
    evidence += f"; they differ on {counted(others, 'more probe chat')} too" if others else ""
    return warning(TEMPLATE_DIFFERS, "prompts may have the wrong format", evidence, advice)


def _lost_messages(model: ResolvedModel) -> Iterator[Problem]:
    rendering = model.own_rendering
    if rendering is None or rendering.failure:
        return
    lost, edit = mishandled(rendering), Edit("template.lenient") if model.lenient else None
    advice = "--lenient cannot repair this template" if model.lenient else Advice(Command("fix", "--lenient"))
    if refused := [chat for chat in lost if chat in rendering.refusals]:
        evidence = f"the chat template raises on {listed(refused)}: {excerpt(rendering.refusals[refused[0]], 120)}"
        yield replace(note(TEMPLATE_REFUSES, "an agent's requests may fail", evidence, advice), edit=edit)
    if dropped := [chat for chat in lost if chat in rendering.drops]:
        evidence = f"the chat template leaves out a message of {listed(dropped)}"
        yield replace(note(TEMPLATE_DROPS, "an agent's message may never reach the model", evidence, advice), edit=edit)
    if chats.TOOL_RESULT in rendering.drops and "call" in rendering.outputs:
        evidence = "the chat template writes a tool call, but leaves out the tool's result"
        yield note(TEMPLATE_DROPS, "a tool's result will never reach the model", evidence, topic="tools")
