"""Reads a trainer's real batches through its real collator, and leaves the trainer as it was."""

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy
import torch

from endmark.checks.training.rows import IGNORED_LABEL
from endmark.errors import DataError, UsageError
from endmark.formats.data.examples import TokenizedExample
from endmark.text import excerpt

MAX_ROWS = 10_000


class Batch(NamedTuple):
    numbers: list[int]
    """Of the dataset's rows that went into it, from 0."""
    examples: list[TokenizedExample]
    """One for each row of `input_ids`. A padding-free batch has only one."""


def dataset_size(dataset: Any) -> int | None:
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")
    return None if is_stream else len(dataset)


def rows_dropped_for_length(dataset: Any) -> int:
    """TRL truncates, and then filters out each row that has nothing left in the loss. The table still holds those."""
    table: Any = getattr(dataset, "data", None)
    if "labels" not in getattr(table, "column_names", ()) or table.num_rows <= len(dataset):
        return 0
    # A row that the user has filtered out is in the table too, and has labels.
    batches = (batch["labels"].to_pylist() for batch in table.to_batches(1000))
    without_loss = sum(set(labels or ()) == {IGNORED_LABEL} for batch in batches for labels in batch)
    return min(without_loss, int(table.num_rows) - len(dataset))


def sampled_rows(dataset: Any) -> Iterator[tuple[int, Any]]:
    """Up to `MAX_ROWS` rows with their numbers: a fixed sample of a large dataset, and the start of a stream."""
    if (size := dataset_size(dataset)) is not None:
        numbers = range(size) if size <= MAX_ROWS else random.Random(0).sample(range(size), MAX_ROWS)
        return ((number, dataset[number]) for number in numbers)
    try:
        return enumerate(islice(copy.deepcopy(dataset), MAX_ROWS))
    except TypeError as error:
        raise DataError(
            "the train_dataset is a stream that cannot be copied, so reading it would take rows away from training; "
            "check a trainer that has a list of its first rows"
        ) from error


def read_batches(trainer: Any) -> Iterator[Batch]:
    # Making a data loader records it in the accelerator, and sets attributes of the trainer.
    double = copy.copy(trainer)
    double.accelerator = copy.copy(trainer.accelerator)
    double.accelerator.prepare = lambda loader: loader
    double.data_collator = copy.copy(trainer.data_collator)
    try:
        loader = double.get_train_dataloader()
    except ValueError as error:
        raise DataError(f"the trainer cannot make batches of its train_dataset: {excerpt(str(error), 300)}") from error
    rows, size = sampled_rows(loader.dataset), loader.batch_size or trainer.args.per_device_train_batch_size
    while numbered := list(islice(rows, size)):
        numbers = [number for number, _ in numbered]
        try:
            # A collator may change the rows that it is given.
            batch = loader.collate_fn([copy.copy(row) for _, row in numbered])
        except Exception as error:
            cause = excerpt(f"{type(error).__name__}: {error}", 300)
            raise DataError(f"the collator fails on the batch of row {numbers[0] + 1}: {cause}") from error
        yield Batch(numbers, _examples(batch))


def _examples(batch: Any) -> list[TokenizedExample]:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None or batch.get("labels") is None:
        found = ", ".join(map(str, batch)) if isinstance(batch, Mapping) else type(batch).__name__
        raise UsageError(f"check_training needs batches with input_ids and labels, and the collator gives: {found}")
    ids = torch.as_tensor(batch["input_ids"])

    def rows_of(key: str) -> list[Any]:
        values = None if batch.get(key) is None else torch.as_tensor(batch[key])
        return values.long().tolist() if values is not None and values.shape == ids.shape else [None] * len(ids)

    if ids.dim() != 2 or None in (labels := rows_of("labels")):
        raise UsageError("check_training is for causal language models, whose labels have the shape of input_ids")
    columns = zip(ids.tolist(), labels, rows_of("attention_mask"), rows_of("position_ids"), strict=True)
    return [TokenizedExample(row, own, [], mask, positions) for row, own, mask, positions in columns if row]


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """A collator or a dataset may draw random numbers, and training must then draw the same ones."""
    of_python, of_numpy = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
