"""What is wrong with a model as the start of a fine-tune, whatever the rows hold."""

from collections.abc import Iterator

from endmark.checks.findings import Problem
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import as_chat_model
from endmark.checks.training.rules import severity_by_share
from endmark.checks.training.serving import Serving
from endmark.checks.training.survey import Survey
from endmark.checks.untrained.rows import find_untrained
from endmark.checks.untrained.rules import JUNK_FOR_AN_END, TOKEN_UNTRAINED, how_to_train, untrained_evidence
from endmark.formats.loaded_model import OutputTable


def serving_of(model: ResolvedModel, engines: tuple[str, ...]) -> Serving:
    return Serving(as_chat_model(model), engines, is_base_model=model.kind == "base")


def frozen_end_tokens(survey: Survey, table: OutputTable, is_tied: bool) -> Iterator[Problem]:
    """`table` says which rows the trainer will change."""
    model = survey.serving.model
    for token in survey.ends_in_loss:
        is_frozen = token not in table.trained_tokens
        if table.rows and is_frozen and (untrained := find_untrained(table.rows, token, model.stops.declared)):
            evidence = f"{untrained_evidence(untrained, table.rows.table, model.vocabulary)}, and it is frozen"
            advice = f"train its row, {how_to_train(model, token, is_tied)}"
            severity = severity_by_share(survey.ends_in_loss[token] * untrained.is_certain, survey.rows)
            yield Problem(TOKEN_UNTRAINED, JUNK_FOR_AN_END, evidence, advice, severity=severity)
