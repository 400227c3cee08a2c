"""Reports for continuous integration: SARIF 2.1.0 and GitHub's workflow commands."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from endmark.api.reports import Report
from endmark.checks.catalogue import RULES
from endmark.checks.findings import Finding
from endmark.cli.output import RunnerCommand
from endmark.text import harmless, printable

_GITHUB_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def sarif_document(reports: Sequence[Report], version: str) -> dict[str, Any]:
    rules = [
        {"id": name, "shortDescription": {"text": rule.title}, "fullDescription": {"text": rule.explanation}}
        for name, rule in RULES.items()
    ]
    results = [
        {
            "ruleId": finding.rule,
            "ruleIndex": list(RULES).index(finding.rule),
            "level": finding.severity,
            "message": {"text": _sarif_text(_sentence(finding))},
            "locations": [{"physicalLocation": {"artifactLocation": {"uri": _uri(report.model)}}}],
            "properties": {"engines": list(finding.engines), "fixable": finding.fixable},
        }
        for report in reports
        for finding in report.findings
    ]
    skips = [
        {"level": "note", "message": {"text": _sarif_text(f"{report.model}: skipped {skip.check}: {skip.reason}")}}
        for report in reports
        for skip in report.skipped
    ]
    run = {
        "tool": {"driver": {"name": "endmark", "version": version, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": skips}],
        "results": results,
    }
    return {"version": "2.1.0", "runs": [run]}


def _sentence(finding: Finding) -> str:
    cure = f". {'Fix' if finding.fixable else 'Help'}: {finding.cure}" if finding.cure else ""
    return finding.message + cure


def _sarif_text(text: str) -> str:
    """A viewer takes `[text](target)` for a link, and braces for placeholders."""
    return printable(text).translate({ord("["): "\\[", ord("]"): "\\]", ord("{"): "{{", ord("}"): "}}"})


def _uri(model: str) -> str:
    if model.startswith(("http://", "https://")):
        return quote(model, safe="/:?&=%", errors="replace")
    path = Path(model)
    return path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="replace")


def github_lines(reports: Sequence[Report]) -> Iterator[str]:
    for report in reports:
        file = _escaped(report.model).replace(":", "%3A").replace(",", "%2C")
        for finding in report.findings:
            message = _escaped(_sentence(finding))
            yield RunnerCommand(f"::{_GITHUB_LEVELS[finding.severity]} file={file},title={finding.rule}::{message}")


def _escaped(text: str) -> str:
    """One line, in which the runner finds no command of either the present or the old `##[...]` form."""
    return harmless(printable(text)).replace("%", "%25")
