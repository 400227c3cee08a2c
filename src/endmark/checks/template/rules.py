"""The chat template: whether there is one, whether it works, and whether it is the source's."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.checks.findings import Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.rule import NAME_THE_SOURCE, Fault, Rule, note, warning
from endmark.checks.stop.missing import STOP_MISSING
from endmark.checks.stop.needed import OWN
from endmark.checks.stop.turns import Turns
from endmark.contract.compare import Difference, Differences, compare
from endmark.contract.vocabulary import MARKER
from endmark.engines.profile import View
from endmark.engines.templates import in_gguf
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import changes, set_templates
from endmark.formats.gguf.metadata import Edit
from endmark.formats.hf.chat_templates import TemplateInFile
from endmark.formats.template import chats
from endmark.formats.template.lenient import mishandled, with_prelude
from endmark.formats.template.probes import EOS, Rendering
from endmark.models.families import TURN_FORMATS
from endmark.text import counted, excerpt, listed

TEMPLATE_MISSING = Rule("""template-missing: A chat model has no chat template.
    llama-server then uses ChatML, whatever the vocabulary holds. Where the source has one this is an error, and the
    repair writes it. Where only the model's name says that it chats, it is a doubt. An Ollama model whose template is a
    bare `{{ .Prompt }}` has this error too, and gets a Modelfile without that template. So has a folder whose only
    template is in `chat_template.json`, for the engines that load no processor. The repair gives the tokenizer
    a copy.""")
TEMPLATE_BROKEN = Rule("""template-broken: The chat template does not work.
    It does not parse, exceeds its limits, raises on every chat, or needs a part of Jinja that llama-server's own lacks,
    which stops that from starting. The repair writes the source's template if that is sound.""")
TEMPLATE_NO_PROMPT = Rule("""template-no-prompt: The chat template writes no generation prompt.
    It opens each answer in a history, but not the one that the model is to write. The repair writes the source's
    template if that is sound. It is a doubt where the model writes that opener itself, after its reasoning.""")
MARKER_ABSENT = Rule("""marker-absent: The template writes turn markers that are no tokens.
    It is then another model's, and the repair writes the source's if that is sound. Openers in plain text, as in Zephyr
    or Llama 2, count only where the vocabulary or the source shows another format. It is a warning where the source
    renders alike and the vocabulary has no other markers, since the model may then spell the end in pieces.""")
TEMPLATE_DIFFERS = Rule("""template-differs: The chat template renders a probe chat unlike the source's.
    Publishers mend templates on purpose, so this is a warning, and only `fix --template source` replaces it. An Ollama
    model's Go template and `system` layer are compared with the GGUF's template in the same way.""")
TEMPLATE_REFUSES = Rule("""template-refuses: The chat template raises on messages that agents send.
    These are a system message after the first turn, and user messages in a row. This is a note, and `fix --lenient`
    cures it.""")
TEMPLATE_DROPS = Rule("""template-drops: The chat template silently loses a message that agents send.
    This is a note. `fix --lenient` cures it, except for a tool's result.""")
RULES = (TEMPLATE_MISSING, TEMPLATE_BROKEN, TEMPLATE_NO_PROMPT, MARKER_ABSENT, TEMPLATE_REFUSES, TEMPLATE_DROPS)


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    if not (model.generates and view.runs_own_template and (view.id_keys or model.facts.is_hf_folder)):
        return
    if model.facts.is_hf_folder and model.facts.own_rendering and differences.of("template", "missing"):
        yield _only_for_a_processor(model)
        return
    flaws, partings = list(_flaws(model, view, differences)), differences.of("template", "wrong")
    edits = _from_the_source(model, view) if flaws else ()
    yield from (replace(flaw, edits=edits) if flaw.severity == "error" else flaw for flaw in flaws)
    if model.facts.packaging:  # What a manifest adds to the template is another finding.
        own = in_gguf(model.facts, model.facts.own_rendering, model.needed.prefix)
        partings = compare(model.needed, replace(view.applied, template=own)).of("template", "wrong")
    if partings and not flaws:
        cure = "if it was not changed on purpose: `endmark fix --template source`"
        if model.source and model.source.templates == model.metadata.chat_templates:
            cure = "the template is the same, but not its bos_token or eos_token; `endmark fix --set` changes them"
        yield differs(partings, ("the GGUF's template", "the source's"), cure)
    yield from _losses(model)


def check_model(model: ResolvedModel) -> Iterator[Skipped]:
    if model.kind == "chat" and (rendering := model.facts.rendering) and rendering.failure:
        yield Skipped("chat-template", f"the template's end of a turn is not known, as {rendering.failure}")


def in_processor_file(model: ResolvedModel, fault: Fault) -> Fault:
    """A fault that was found with the processor's template, which is the one that its edits must then change."""
    assert model.source is not None
    file = model.source.chat_templates.processor_file
    if fault.rule not in (*RULES, STOP_MISSING):
        return fault
    edits = tuple(
        TemplateInFile(file, None, f"{file}: {edit.shown}", edit.value.data)
        if edit.key == keys.CHAT_TEMPLATE and edit.value
        else edit
        for edit in fault.edits
    )
    return replace(fault, evidence=f"{fault.evidence} (with the processor's chat template, in {file})", edits=edits)


def _only_for_a_processor(model: ResolvedModel) -> Fault:
    assert model.source is not None
    templates, file = model.source.chat_templates, model.source.folder + "tokenizer_config.json"
    evidence = f"the only chat template is in {templates.processor_file}, which AutoTokenizer does not read"
    template = templates.of_processor.get("default")
    edits = (TemplateInFile(file, None, f"{file}: a copy of that chat template", template),) if template else ()
    fault = Fault(TEMPLATE_MISSING, "chats will not be laid out as the model was trained", evidence, edits)
    # A model that has a processor is meant to be loaded with it.
    return replace(fault, severity="warning") if templates.has_processor else fault


def differs(partings: list[Difference], whose: tuple[str, str], cure: str) -> Fault:
    difference, count = partings[0], len(partings)
    evidence = (
        f"for the chat {difference.subject}, {whose[0]} gives {difference.applied}, and {whose[1]} {difference.needed}"
    )
    evidence += f"; they part on {counted(count - 1, 'more probe chat')}" if count > 1 else ""
    return warning(
        TEMPLATE_DIFFERS, "the model will get other prompts than it may have been trained on", evidence, cure
    )


def _flaws(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    rendering, matched = model.facts.own_rendering, model.facts.source
    cure = "give it its own: `endmark fix --template FILE`"
    cure += "" if matched else ", or --source with the model that it came from"
    if rendering is None:
        summary = "chats will not be laid out as the model was trained"
        if differences.of("template", "missing") and matched:
            fault = Fault(TEMPLATE_MISSING, summary, "the source has a chat template, and the GGUF has none", cure=cure)
            yield fault if matched.named else replace(fault, severity="warning", cure=NAME_THE_SOURCE)
        elif sign := _sign_of_chat(model):
            evidence = f"{sign}, but it has no chat template"
            yield warning(TEMPLATE_MISSING, summary.replace("will", "may"), evidence, cure)
        return
    jinja = view.llama_vocab.build.jinja if view.llama_vocab and view.has_own_jinja else None
    if rendering.broken:
        yield Fault(TEMPLATE_BROKEN, "chat will fail", f"the chat template is broken: {rendering.failure}", cure=cure)
    elif "default" not in model.metadata.chat_templates:
        return  # A named template may be for another task, such as speech.
    elif jinja and (lacking := jinja.lacking(rendering.dialect)):
        evidence = f"the chat template uses {listed(map(excerpt, lacking))}, which llama-server's Jinja lacks"
        yield Fault(TEMPLATE_BROKEN, "the server will not start", evidence, cure=cure)
    elif all(chat in rendering.refusals for chat in chats.BASIC) and not rendering.failure:
        evidence = f"the chat template raises on every plain chat: {excerpt(rendering.refusals[chats.ONE_TURN], 200)}"
        yield Fault(TEMPLATE_BROKEN, "chat will fail", evidence, cure=cure)
    turns = model.stops.templates.get(OWN, Turns())
    if turns.unwritten_prompt:
        evidence = (
            f'the chat template opens answers with "{excerpt(turns.unwritten_prompt)}", but ends a prompt without it'
        )
        fault = Fault(TEMPLATE_NO_PROMPT, "the model will not know that it is to answer", evidence, cure=cure)
        opens_its_own = any(model.vocabulary.text(token) in turns.unwritten_prompt for token in turns.mid_turn)
        yield replace(fault, severity="warning") if opens_its_own else fault
    is_the_sources = (
        bool(model.facts.source_rendering) and not model.facts.is_hf_folder and not differences.of("template")
    )
    yield from absent_markers(model, turns, OWN, is_the_sources, cure)


def _sign_of_chat(model: ResolvedModel) -> str | None:
    if model.metadata.names.suggest_chat_model:
        return "its name says that it is a chat model"
    # A folder's name is its owner's choice, and says little.
    ends = [token for token in model.needed.stop if model.vocabulary.text(token) in TURN_FORMATS]
    return (
        f"it stops on {model.vocabulary.describe(ends[0])}, the end of a turn"
        if model.facts.is_hf_folder and ends
        else None
    )


def absent_markers(model: ResolvedModel, turns: Turns, origin: str, is_the_sources: bool, cure: str) -> Iterator[Fault]:
    vocabulary, packaging = model.vocabulary, model.facts.packaging
    closer = MARKER.match(turns.ending_text.strip())
    covered = (EOS, *(packaging.stop_strings if packaging else ()))
    lacks_closer = closer is not None and closer[0] not in covered and vocabulary.find(closer[0]) is None
    # The turn markers of a known format that the vocabulary has, and this template does not write.
    unused = {
        end: start
        for end, start in TURN_FORMATS.items()
        if (token := vocabulary.find(start)) is not None and token not in turns.delimiters
    }
    eos = "" if model.needed.eos is None else vocabulary.text(model.needed.eos)
    end = vocabulary.text(turns.answer.token) if turns.answer else ""
    is_foreign = eos in unused or TURN_FORMATS.get(end) in turns.absent or _source_has_its_markers(model)
    if not lacks_closer and not (turns.absent and is_foreign and not is_the_sources):
        return
    absent = dict.fromkeys([*turns.absent, *([closer[0]] if closer and lacks_closer else [])])
    evidence = f"the {origin} writes {listed(map(excerpt, absent))}, for which the vocabulary has no token"
    if is_the_sources and not unused:
        cure = "if the model writes its end out in pieces, send that as a stop string; if not, the template is wrong"
        yield warning(MARKER_ABSENT, "answers may not stop", evidence, cure, origin)
    else:
        yield Fault(
            MARKER_ABSENT, "the model will not know where turns begin and end", evidence, cure=cure, topic=origin
        )


def _source_has_its_markers(model: ResolvedModel) -> bool:
    turns = model.stops.of_the_source
    return turns is not None and not turns.absent and len(turns.delimiters) > 1


def _from_the_source(model: ResolvedModel, view: View) -> tuple[Edit, ...]:
    """Its template, unless the user chose one, or it is no better."""
    matched = model.facts.source
    if not (matched and matched.named and matched.source.templates) or model.facts.has_chosen_template:
        return ()
    if not (edits := changes(model.metadata, set_templates(model.metadata, matched.source.templates))):
        return ()
    after = model.edited(edits)
    flaws = _flaws(after, after.view(view.name), after.differences(view.name))
    return () if any(flaw.severity == "error" for flaw in flaws) else edits


def _losses(model: ResolvedModel) -> Iterator[Fault]:
    rendering = model.facts.own_rendering
    if rendering is None or rendering.failure:
        return
    lost, cure = mishandled(rendering), "`endmark fix --lenient`"
    edits = _lenient_edits(model, rendering) if lost and model.facts.lenient else ()
    cure = "no prelude cures this template" if model.facts.lenient else cure
    if refused := [chat for chat in lost if chat in rendering.refusals]:
        evidence = f"the chat template raises on {listed(refused)}: {excerpt(rendering.refusals[refused[0]], 120)}"
        yield Fault(TEMPLATE_REFUSES, "an agent's requests may fail", evidence, edits, cure, severity="note")
    if dropped := [chat for chat in lost if chat in rendering.drops]:
        evidence = f"the chat template leaves out a message of {listed(dropped)}"
        yield Fault(
            TEMPLATE_DROPS, "an agent's message may never reach the model", evidence, edits, cure, severity="note"
        )
    if chats.TOOL_RESULT in rendering.drops and "call" in rendering.outputs:
        evidence = "the chat template writes a tool call, but leaves out the tool's result"
        yield note(TEMPLATE_DROPS, "a tool's result will never reach the model", evidence, topic="tools")


def _lenient_edits(model: ResolvedModel, before: Rendering) -> tuple[Edit, ...]:
    """Only if the prelude cures all, and leaves every other chat as it was."""
    edits = changes(model.metadata, set_templates(model.metadata, with_prelude(model.metadata.chat_templates, before)))
    after = model.edited(edits).facts.own_rendering
    others = (chat for chat in before.chats if chat not in chats.OF_AGENTS)
    is_cured = after and not mishandled(after) and all(after.chats.get(chat) == before.chats[chat] for chat in others)
    return edits if is_cured else ()
