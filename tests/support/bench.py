"""A place to write a model, check it and repair it."""

from itertools import count

import endmark
from endmark.checks.template.agents import ABOUT_AGENTS
from support.headers import changed_keys, read_tensors
from support.sources import write_source


def found(report, *severities):
    return {finding.rule: finding.severity for finding in report.findings if finding.severity in severities}


def without_agent_notes(report):
    """Nearly every real template gets some of those, and so do the short ones of the tests."""
    rules = [rule.id for rule in ABOUT_AGENTS]
    return tuple(each for each in report.findings if each.severity != "note" or each.rule not in rules)


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self._numbers = count()

    def file(self, model):
        return model.write(self.folder / f"model{next(self._numbers)}.gguf")

    def source(self, model, **parts):
        return write_source(self.folder / f"source{next(self._numbers)}", model, **parts)

    def contract(self, model, **options):
        return endmark.show(self.file(model), **options).contract

    def errors(self, model, **options):
        return set(found(endmark.check(self.file(model), **options), "error"))

    def findings(self, model, **options):
        """The severity of each rule that fires, the highest if it fires twice."""
        findings = without_agent_notes(endmark.check(self.file(model), **options))
        return {finding.rule: finding.severity for finding in reversed(findings)}

    def repair(self, model, **options):
        """The keys that `fix` changes, once the promises that hold for every repair are checked."""
        before = self.file(model)
        after, again = before.with_suffix(".fixed.gguf"), before.with_suffix(".again.gguf")
        repair = endmark.fix(before, output=after, **options)
        report = endmark.check(after, **options)
        assert report.findings == repair.after.findings
        assert not any(finding.fixable for finding in report.findings)
        assert endmark.fix(after, output=again, **options).edits == ()
        assert again.read_bytes() == after.read_bytes()
        self.repaired, self.remaining = after, set(found(report, "error"))
        if after.read_bytes() == before.read_bytes():
            return {}
        assert read_tensors(after) == read_tensors(before)
        return changed_keys(before, after)
