"""Hugging Face files that were damaged when they were saved, so that engines refuse, ignore or misread them."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.advice import Advice
from endmark.checks.findings import Problem, Rule, set_key, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import Comparison
from endmark.contract.values import Origin
from endmark.formats.hf.malformed import BOM, EMPTY, CleanedFile, Malformation
from endmark.text import excerpt

SOURCE_MALFORMED = Rule("""source-malformed: A Hugging Face file was saved in a form that transformers does not read.
    It starts with a byte order mark (BOM), has `2.0` or `"2"` for an integer, is a `merges.txt` with empty lines, or is
    an empty `chat_template.jinja`. transformers, vLLM, SGLang and mlx-lm then fail to load the model, put the BOM into
    every prompt, send an empty prompt, or silently ignore `generation_config.json`. The repair corrects the file, or
    removes the empty one.""")
SOURCE_TOKENIZER = Rule("""source-tokenizer: The source's `tokenizer.json` is damaged, or may be.
    transformers rewrites that file when it saves a model, and can drop or replace its pre-tokenizer. A pre-tokenizer or
    decoder that contradicts the vocabulary is an error in the folder, and so are other merges than its base model's. It
    is a warning if the folder splits text unlike its base, or unlike the well-known vocabulary whose tokens it has.
    With `--source BASE`, the repair restores the base's steps in the folder, and keeps its added tokens. `fix` never
    edits a GGUF to match a damaged source, unless you pass `--set pre=NAME`.""")
COPY_FROM_BASE = (
    "copy tokenizer.json and tokenizer_config.json from the base model, and add any tokens of your own again"
)
GARBLED = "spaces will be lost, and prompts garbled"
_REPAIRS = {BOM: "remove the BOM", EMPTY: "remove the empty file"}


def check_model(model: ResolvedModel) -> Iterator[Problem]:
    if model.is_hf_folder:
        yield from (replace(_problem(each), patches=_cleaned(each)) for each in _malformations(model))
        return
    if model.source and (contradiction := model.source.tokenizer.contradiction):
        summary = "the source's tokenizer is damaged, so the GGUF's was not compared with it"
        yield warning(SOURCE_TOKENIZER, summary, f"its {contradiction}", f"in the source, {COPY_FROM_BASE}")
    if model.source_tokenizer_mismatch:
        advice = Advice(
            "use the base model's tokenizer.json in the source; if the source is right: ", set_key("pre=NAME")
        )
        summary = "the source's tokenizer may be damaged, so the GGUF's pre-tokenizer is not changed to match it"
        yield warning(SOURCE_TOKENIZER, summary, unusual_split(model, "the source"), advice)


def unusual_split(model: ResolvedModel, subject: str) -> str:
    example, known = model.source_tokenizer_mismatch, model.known_vocabulary
    assert example is not None and known is not None
    usual, theirs = map(example.quoted, (example.applied, example.needed))
    return (
        f'{subject} splits "{excerpt(example.text)}" as {theirs}, but {known.name}, whose tokens these are, as '
        f"{usual}; transformers can drop a step of the pre-tokenizer when it saves"
    )


def check_source_of_gguf(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    """An engine that takes only the weights from a GGUF has the problems of the source's files."""
    if model.source is None or comparison.applied.origin is not Origin.HF_FILES:
        return
    if contradiction := model.source.tokenizer.contradiction:
        yield Problem(SOURCE_TOKENIZER, GARBLED, f"the source's {contradiction}", COPY_FROM_BASE, only_if_chosen=True)
    for each in _malformations(model):
        loses_a_stop_token = _is_ignored(each) and bool(comparison.of("stop", "missing"))
        yield replace(_problem(each), advice="run `fix` on the source", only_if_chosen=not loses_a_stop_token)


def _malformations(model: ResolvedModel) -> list[Malformation]:
    """Only a model that generates text has a use for its chat template."""
    return [
        each
        for each in (model.source.malformations if model.source else ())
        if model.generates or each.problem != EMPTY
    ]


def _cleaned(malformation: Malformation) -> tuple[CleanedFile, ...]:
    file, problem, cleaned = malformation
    usual = (
        "remove the empty lines" if file.endswith(".txt") else "write its integers without quotes or a decimal point"
    )
    shown = f"{excerpt(file)}: {_REPAIRS.get(problem, usual)}"
    return () if cleaned is None else (CleanedFile(file, shown, cleaned),)


def _is_ignored(malformation: Malformation) -> bool:
    return malformation.problem == BOM and malformation.file.endswith("generation_config.json")


def _problem(malformation: Malformation) -> Problem:
    file, problem, _ = malformation
    evidence = f"{excerpt(file)} {excerpt(problem, 120)}"
    if _is_ignored(malformation):
        summary = "the stop tokens and sampling defaults of generation_config.json will be ignored"
        evidence += ", so it is not parsed, and config.json is used in its place"
    elif problem == EMPTY:
        summary = "every chat will be rendered as an empty prompt"
        evidence += ", and transformers prefers it to a chat template in tokenizer_config.json"
    elif file.endswith(".jinja"):
        summary = "every prompt will start with a character that the model was not trained on"
    else:
        summary = "the model will fail to load or to run"
    return Problem(SOURCE_MALFORMED, summary, evidence, "correct it in an editor", topic=(file, problem))
