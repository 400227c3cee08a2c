"""The JSON output. Its shapes are a promise, so they are spelled out here and not derived from our types."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from endmark.api.reports import Report
from endmark.checks.findings import Skipped
from endmark.contract.values import contract_document
from endmark.proof.outcome import Outcome

if TYPE_CHECKING:
    from endmark.api.describing import Description
    from endmark.api.diffing import Change

SCHEMA = 1


def show_document(description: "Description") -> dict[str, Any]:
    contract = description.contract
    return {
        "schema": SCHEMA,
        "model": description.model,
        "kind": description.kind,
        "contract": contract_document(contract),
        "rerank": contract.prompt and {"prompt": contract.prompt, "answers": contract.answers},
        "evidence": {
            field: [{"file": item.file, "key": item.key, "said": item.said} for item in items]
            for field, items in description.evidence.items()
        },
        "engines": {name: contract_document(applied) for name, applied in description.engines.items()},
        "unknown_engines": dict(description.unknown_engines),
        "tokens": {str(token): text for token, text in description.tokens.items()},
        "source_hint": description.source_hint,
    }


def check_document(reports: Iterable[Report]) -> dict[str, Any]:
    return {"schema": SCHEMA, "models": [_report_document(report) for report in reports]}


def _report_document(report: Report) -> dict[str, Any]:
    return {
        "model": report.model,
        "skipped": _skipped_document(report.skipped),
        "findings": [
            {
                "rule": finding.rule,
                "severity": finding.severity,
                "engines": list(finding.engines),
                "message": finding.message,
                "fixable": finding.fixable,
                "cure": finding.cure,
            }
            for finding in report.findings
        ],
    }


def _skipped_document(skipped: Iterable[Skipped]) -> list[dict[str, str]]:
    return [{"check": each.check, "reason": each.reason} for each in skipped]


def outcomes_document(outcomes: Iterable[Outcome]) -> dict[str, Any]:
    return {"schema": SCHEMA, "checks": list(map(_outcome_document, outcomes))}


def _outcome_document(outcome: Outcome) -> dict[str, Any]:
    answers = [{"question": each.question, "text": each.text, "ended": each.has_ended} for each in outcome.answers]
    document: dict[str, Any] = {"name": outcome.name, "status": outcome.status, "detail": str(outcome.detail)}
    document |= {"lacking_feature": True} if outcome.is_lacking_feature else {}
    return document | ({"answers": answers} if answers else {})


def outcomes_of_many_document(results: Iterable[tuple[str, Iterable[Outcome]]]) -> dict[str, Any]:
    checks = [{"model": model, **check} for model, found in results for check in outcomes_document(found)["checks"]]
    return {"schema": SCHEMA, "checks": checks}


def diff_document(changes: Iterable["Change"], skipped: Sequence[Skipped]) -> dict[str, Any]:
    entries = [{"field": each.field, "a": each.a, "b": each.b, "message": each.message} for each in changes]
    return {"schema": SCHEMA, "differences": entries} | ({"skipped": _skipped_document(skipped)} if skipped else {})
