"""Surveys what a transformers Trainer is about to train on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from endmark.advice import Advice
from endmark.checks.findings import Finding, Skipped
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.saved_tokenizer import SPECIAL_WORD
from endmark.checks.preconditions.source_files import SOURCE_TOKENIZER
from endmark.checks.preconditions.vocabulary import TOKENIZER_ROWS
from endmark.checks.resolve import resolve
from endmark.checks.template.absent_tokens import MARKER_ABSENT
from endmark.checks.template.generation_prompt import TEMPLATE_PROMPT_DIFFERS
from endmark.checks.template.rules import TEMPLATE_BROKEN, TEMPLATE_NO_PROMPT
from endmark.checks.training.rules import dropped_by_trainer, training_findings
from endmark.checks.training.setup import frozen_end_tokens, serving_of
from endmark.checks.training.survey import Survey
from endmark.checks.untrained.rows import can_judge
from endmark.checks.untrained.rules import weights_not_verified
from endmark.engines.registry import engines_for
from endmark.errors import DataError, UsageError
from endmark.formats.data.examples import ChatExample, UnusableRow, chat_of
from endmark.formats.data.records import without_nulls
from endmark.formats.loaded_model import LoadedModel, OutputTable
from endmark.repair.diagnosis import diagnose
from endmark.training.batches import (
    MAX_ROWS,
    dataset_size,
    keeping_random_state,
    read_batches,
    rows_dropped_for_length,
    sampled_rows,
)
from endmark.training.chats import ChatRenderer
from endmark.training.token_rows import rows_of
from endmark.training.trainer_model import as_saved, is_tied, output_table

_MAX_TOKENS = 20_000_000
_CHATS_PER_JOB = 500
# These join the examples, and cut the result wherever a row is full.
_PACKING_THAT_SPLITS = ("wrapped", "bfd_split", "bfd-requeue")
_LOAD_AS_IT_IS = "load it with PreTrainedTokenizerFast.from_pretrained, which runs tokenizer.json as it is"
# The findings about a saved model that can be prevented before training, with the advice that applies then.
_OF_THE_MODEL = {
    TOKENIZER_ROWS.id: "call model.resize_token_embeddings(len(tokenizer))",
    SOURCE_TOKENIZER.id: _LOAD_AS_IT_IS,
    SPECIAL_WORD.id: "add a word with add_tokens, and not with add_special_tokens",
    TEMPLATE_PROMPT_DIFFERS.id: "",
    TEMPLATE_NO_PROMPT.id: "make the chat_template write that text if add_generation_prompt is set",
    TEMPLATE_BROKEN.id: "correct the tokenizer's chat_template",
    MARKER_ABSENT.id: "add the template's tokens with add_special_tokens, or use the model's own template",
}


def check_trainer(trainer: Any, chosen: tuple[str, ...]) -> tuple[str, list[Finding], list[Skipped]]:
    """The model's name, the findings, and what could not be verified."""
    if trainer.train_dataset is None:
        raise UsageError("the trainer has no train_dataset")
    model = getattr(trainer.model, "module", trainer.model)
    if getattr(model.config, "is_encoder_decoder", False) or not model.can_generate():
        raise UsageError(f"check_training is for causal language models, not {type(model).__name__}")
    size, limit = dataset_size(trainer.train_dataset), _max_length(trainer)
    dropped = rows_dropped_for_length(trainer.train_dataset) if limit else 0
    if size == 0 and not dropped:
        raise DataError("the train_dataset has no rows")
    with keeping_random_state(), as_saved(trainer, model) as loaded:
        resolved, table = _with_weights(loaded, model)
        engines = engines_for(resolved, chosen)
        survey = Survey(serving_of(resolved, engines))
        skipped = [] if size == 0 else [*_add_batches(trainer, survey), *_add_chats(trainer, survey)]
        findings = [*training_findings(survey), *_model_findings(survey.serving.model, engines)]
    findings += (problem.finding(engines) for problem in frozen_end_tokens(survey, table, is_tied(model)))
    if dropped and limit:
        findings.append(dropped_by_trainer(dropped, dropped + (size or 0), limit).finding(engines))
    if survey.ends_in_loss.keys() - table.trained_tokens and not (table.rows and can_judge(table.rows)):
        skipped.append(weights_not_verified(table, "the end-of-turn token"))
    return str(getattr(model.config, "name_or_path", "") or type(model).__name__), findings, skipped


def _max_length(trainer: Any) -> int | None:
    return getattr(trainer.args, "max_length", None) or getattr(trainer.args, "max_seq_length", None)


def _with_weights(loaded: LoadedModel, model: Any) -> tuple[ResolvedModel, OutputTable]:
    """The rows as they are now tell a base model that ships a chat template from a chat model."""
    resolved = resolve(loaded)
    ends = [token for token in (resolved.stops.end_of_answer, *resolved.needed.stop) if token is not None]
    table = output_table(model, ends, loaded.source.tokens.added if loaded.source else ())
    with_rows = resolve(replace(loaded, output_table=OutputTable(table.rows), base=None))
    return replace(with_rows, base=loaded.base), table


def _add_batches(trainer: Any, survey: Survey) -> Iterator[Skipped]:
    arguments, size = trainer.args, dataset_size(trainer.train_dataset)
    limit = _max_length(trainer)
    is_packed = getattr(arguments, "packing", False)
    is_chunk = is_packed and getattr(arguments, "packing_strategy", "wrapped") in _PACKING_THAT_SPLITS
    read = tokens = 0
    for numbers, examples in read_batches(trainer):
        by_example = [list(rows_of("", each, survey.serving, limit, truncates=False)) for each in examples]
        if len(by_example) != len(numbers):  # Padding-free: the batch is one long row.
            rows = [row for each in by_example for row in each]
            by_example = [[row] for row in rows] if len(rows) == len(numbers) else [rows]
        for number, rows in zip(numbers, by_example, strict=False):
            for row in rows:
                row.name = f"row {number + 1}" if len(by_example) == len(numbers) else f"the batch of row {number + 1}"
                row.is_chunk = is_chunk
                survey.add(row)
                tokens += len(row.ids)
        read += len(numbers)
        if tokens > _MAX_TOKENS:
            break
    if not survey.rows:
        raise DataError("the train_dataset gives no rows, or only padding")
    if (read == MAX_ROWS or tokens > _MAX_TOKENS) and read != size:
        which = f"the first {read:,} rows of the stream" if size is None else f"{read:,} of the {size:,} rows"
        yield Skipped("training", f"only {which} were read")


def _add_chats(trainer: Any, survey: Survey) -> Iterator[Skipped]:
    """Ids do not show what the chat template left out, but the messages may still be beside them."""
    renderer = ChatRenderer(survey.serving)
    chats = _chats(trainer.train_dataset) if renderer.templates else iter(())
    while some := list(islice(chats, _CHATS_PER_JOB)):
        for (name, _), rendered in zip(some, renderer.render(some), strict=True):
            survey.add_chat(name, rendered.dropped)
    if renderer.templates and not survey.chats and survey.has_chat_rows:
        reason = "the dataset no longer has its messages; `endmark check MODEL --data FILE` reads them"
        yield Skipped("training", f"could not verify that the chat template keeps every role, because {reason}")


def _chats(dataset: Any) -> Iterator[tuple[str, ChatExample]]:
    for number, row in sampled_rows(dataset):
        with suppress(UnusableRow):
            if not isinstance(row, Mapping) or (chat := chat_of(without_nulls(dict(row)))) is None:
                return
            yield f"row {number + 1}", chat


def _model_findings(model: ResolvedModel, engines: tuple[str, ...]) -> Iterator[Finding]:
    for finding in diagnose(model, engines).findings:
        if finding.rule in _OF_THE_MODEL and not {*finding.engines}.isdisjoint(engines):
            yield replace(finding, cure=_OF_THE_MODEL[finding.rule] or Advice(finding.cure).as_hints(), fixable=False)
