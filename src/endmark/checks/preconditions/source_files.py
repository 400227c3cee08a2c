"""A source's files that saving has damaged, so that the engines refuse, ignore or misread them."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import Fault, Rule, warning
from endmark.contract.compare import Differences
from endmark.engines.profile import View
from endmark.formats.hf.malformed import BOM, EMPTY, CleanedFile, Malformation
from endmark.text import excerpt

SOURCE_MALFORMED = Rule("""source-malformed: A source's file was saved in a form that transformers does not read.
    It starts with a byte order mark (BOM), has `2.0` or `"2"` for an integer, or is a `merges.txt` with empty lines
    or an empty `chat_template.jinja`. transformers, vLLM, SGLang and mlx-lm then fail to load the model, put the BOM
    into every prompt, send an empty prompt, or ignore `generation_config.json` without a word. The repair removes the
    flaw from the file, or removes the empty file.""")

SOURCE_TOKENIZER = Rule("""source-tokenizer: A source's tokenizer.json is damaged, or may be.
    transformers rewrites that file when it saves a model, and can drop or replace its pre-tokenizer. A pre-tokenizer
    that contradicts the vocabulary is an error in the folder. A source that splits text unlike the well-known
    vocabulary whose tokens it has is a warning. A GGUF is never edited to match either; `--set pre=NAME` does that.""")
_RESTORE = "copy tokenizer.json and tokenizer_config.json from the base model, and add any tokens of your own again"
_REPAIRS = {BOM: "remove the BOM", EMPTY: "remove the empty file"}


def check_model(model: ResolvedModel) -> Iterator[Fault]:
    if model.source and (contradiction := model.source.tokenizer.contradiction):
        if model.facts.is_hf_folder:
            yield Fault(SOURCE_TOKENIZER, "spaces will be lost, and prompts garbled", contradiction, cure=_RESTORE)
        else:
            summary = "the source's tokenizer is damaged, so the GGUF's was not compared with it"
            yield warning(SOURCE_TOKENIZER, summary, f"its {contradiction}", f"in the source, {_RESTORE}")
    if (example := model.source_departure) and (known := model.facts.known_vocabulary):
        usual, theirs = map(example.quoted, (example.applied, example.needed))
        evidence = (
            f'the source takes "{excerpt(example.text)}" as {theirs}, but {known.name}, whose tokens these are, as '
            f"{usual}; transformers can drop a step of the pre-tokenizer when it saves"
        )
        cure = "use the base model's tokenizer.json in the source; if the source is right: `endmark fix --set pre=NAME`"
        summary = "the source's tokenizer may be damaged, so the GGUF's pre-tokenizer is not changed to match it"
        yield warning(SOURCE_TOKENIZER, summary, evidence, cure)
    for flaw in _flaws(model) if model.facts.is_hf_folder else ():
        fault = _fault(model, flaw)
        if flaw.cleaned is not None:
            shown = f"{excerpt(flaw.file)}: {_REPAIRS.get(flaw.problem, 'save it in the usual form')}"
            fault = replace(fault, edits=(CleanedFile(flaw.file, None, shown, flaw.cleaned),))
        yield fault


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    """For a GGUF in an engine that takes all but the weights from the source's files."""
    if not model.source or model.facts.is_hf_folder or view.id_keys:
        return
    if contradiction := model.source.tokenizer.contradiction:
        summary = "spaces will be lost, and prompts garbled"
        yield Fault(SOURCE_TOKENIZER, summary, f"the source's {contradiction}", cure=_RESTORE, only_if_chosen=True)
    for flaw in _flaws(model):
        explains_a_missing_stop = _is_ignored(flaw) and bool(differences.of("stop", "missing"))
        yield replace(_fault(model, flaw), cure="run `fix` on the source", only_if_chosen=not explains_a_missing_stop)


def _flaws(model: ResolvedModel) -> list[Malformation]:
    """Only a model that generates text has a use for its chat template."""
    return [flaw for flaw in (model.source.flaws if model.source else ()) if model.generates or flaw.problem != EMPTY]


def _is_ignored(flaw: Malformation) -> bool:
    return flaw.problem == BOM and flaw.file.endswith("generation_config.json")


def _fault(model: ResolvedModel, flaw: Malformation) -> Fault:
    evidence, cure = f"{excerpt(flaw.file)} {excerpt(flaw.problem, 120)}", "correct it in an editor"
    if _is_ignored(flaw):
        summary = "the stop tokens and sampling defaults of generation_config.json will be ignored"
        evidence += ", so it is not parsed, and config.json is used in its place"
    elif flaw.problem == EMPTY:
        summary = "every chat will be rendered as an empty prompt"
        evidence += ", and transformers prefers it to a chat template in tokenizer_config.json"
    elif flaw.file.endswith(".jinja"):
        summary = "every prompt will start with a character that the model was not trained on"
    else:
        summary = "the model will fail to load or to run"
    return Fault(SOURCE_MALFORMED, summary, evidence, cure=cure, topic=(flaw.file, flaw.problem))
