"""What an Ollama manifest puts in the place of the GGUF's template and stops."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.checks.findings import Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.rule import Fault
from endmark.checks.stop.early import STOP_MID_TURN
from endmark.checks.stop.needed import OWN, PACKAGED
from endmark.checks.stop.turns import Turns
from endmark.checks.template.rules import TEMPLATE_MISSING, absent_markers, differs
from endmark.contract.compare import Differences, compare
from endmark.engines.profile import View
from endmark.engines.registry import PROFILES
from endmark.engines.templates import in_gguf
from endmark.formats.loaded_model import ModelfileEdit
from endmark.formats.template.chats import ONE_TURN
from endmark.text import excerpt, listed


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    packaging, own = model.facts.packaging, model.stops.templates.get(OWN, Turns())
    for difference in differences.of("stop.strings"):
        yield _stop_strings(model, difference.applied)
    if packaging is None or not PROFILES[view.name].runs_packages or model.kind != "chat":
        return
    # Without its TEMPLATE, Ollama goes by the GGUF's.
    edits = (ModelfileEdit.without_template(),) if own.delimiters and not own.absent else ()
    cure = "write a Modelfile with the model's own TEMPLATE"
    turns = model.stops.templates.get(PACKAGED)
    flaws = list(absent_markers(model, turns, PACKAGED, False, cure)) if turns else []
    markers = [model.vocabulary.text(token) for token in own.answer_opening if token in own.delimiters]
    prompt = packaging.rendering.chats.get(ONE_TURN) if packaging.rendering else None
    if prompt is not None and markers and not flaws and not any(marker in prompt for marker in markers):
        evidence = f"Ollama's template displaces the GGUF's, and does not write {listed(map(excerpt, markers))}"
        flaws.append(Fault(TEMPLATE_MISSING, "the model will get no turn markers", evidence, cure=cure))
    yield from (replace(flaw, edits=edits) for flaw in flaws)
    # A difference between the GGUF's template and the source's is another finding.
    needed = replace(model.needed, template=in_gguf(model.facts, model.facts.own_rendering, model.needed.prefix))
    if not flaws and (partings := compare(needed, view.applied).of("template", "wrong")):
        cure = "if it was not changed on purpose, leave TEMPLATE and SYSTEM out of the Modelfile"
        yield differs(partings, ("Ollama", "the GGUF's template"), cure)


def check_model(model: ResolvedModel) -> Iterator[Skipped]:
    packaging = model.facts.packaging
    if model.kind == "chat" and packaging and packaging.rendering and (failure := packaging.rendering.failure):
        yield Skipped("ollama-template", f"the Go template's end of a turn is not known, as {failure}")


def _stop_strings(model: ResolvedModel, early: tuple[str, ...]) -> Fault:
    assert model.facts.packaging is not None
    # A model that writes part of its own header also opens its later messages itself.
    openers = set(map(model.vocabulary.text, set(model.turns.answer_opening) - set(model.needed.stop)))
    dropped = [text for text in model.facts.packaging.stop_strings if text in early or text in openers]
    evidence = f"the model writes {listed(map(excerpt, early))} before its answer, but that is a stop parameter"
    return Fault(STOP_MID_TURN, "answers will be empty", evidence, (ModelfileEdit.without_stops(dropped),), topic=early)
