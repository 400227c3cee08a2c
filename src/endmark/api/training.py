"""Checks what a model is about to be trained on."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from endmark.api.reports import Report
from endmark.checks.model import ResolvedModel
from endmark.checks.training.setup import serving_of
from endmark.engines.registry import checked_engines, engines_for
from endmark.errors import UsageError
from endmark.training.data_file import check_data


def check_training(trainer: object, *, engines: Iterable[str] = ()) -> Report:
    """Check the real batches of a transformers `Trainer` or TRL's `SFTTrainer` against what `engines` will do.

    It runs no forward pass, and leaves the trainer and the random state as they were.
    """
    chosen = checked_engines(engines)
    if not all(hasattr(trainer, name) for name in ("get_train_dataloader", "accelerator", "data_collator")):
        raise UsageError(f"check_training takes a transformers Trainer or an SFTTrainer, not {type(trainer).__name__}")
    from endmark.training.trainer import check_trainer

    name, findings, skipped = check_trainer(trainer, chosen)
    return Report(model=name, findings=tuple(sorted(findings, key=lambda each: each.rank)), skipped=tuple(skipped))


def with_data(
    report: Report, model: ResolvedModel | None, chosen: tuple[str, ...], data: Path, max_length: int | None
) -> Report:
    """The model's own report, with the findings about a file of training data."""
    if model is None or not model.generates or not len(model.vocabulary):
        raise UsageError(f"--data is for a model that generates text, and {report.model} cannot")
    findings, skipped = check_data(data, serving_of(model, engines_for(model, chosen)), max_length)
    findings = sorted([*findings, *report.findings], key=lambda each: each.rank)
    return replace(report, findings=tuple(findings), skipped=(*skipped, *report.skipped))
