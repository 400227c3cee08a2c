"""A rule's text, and what it gives back."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from endmark.checks.findings import Finding, Severity
from endmark.formats.gguf.metadata import Edit

# What helps where no edit to the header does.
NAME_THE_SOURCE = "check again with --source FOLDER_OR_HUB_NAME to settle it"
CONVERT_AGAIN = "convert the model again, with a current convert_hf_to_gguf.py"
FIX_THE_GGUF = "repair the GGUF, with `fix --source`"
SERVE = "no key cures it; `endmark serve` does"
SERVE_WITH_SOURCE = "no key cures it; `endmark serve --source` does"
EXPORT = "no edit to the GGUF helps; `endmark export` writes files that do, and `endmark serve --upstream` corrects it"


def choose_token(key: str) -> str:
    return f"name the token yourself: `endmark fix --set {key.rpartition('.')[2]}=TOKEN`"


class Rule:
    def __init__(self, text: str) -> None:
        """`text` is a line with the id and the title, and then the explanation."""
        heading, _, explanation = text.partition("\n")
        self.id, _, self.title = heading.partition(": ")
        self.explanation = " ".join(explanation.split())


@dataclass(frozen=True)
class Fault:
    """What one rule found in one engine. Equal faults of several engines become one finding."""

    rule: Rule
    summary: str
    """What the user will see happen. The engines' names are added after it."""
    evidence: str
    edits: tuple[Edit, ...] = ()
    cure: str = ""
    """What helps where there are no edits."""
    _: KW_ONLY
    severity: Severity = "error"
    """In a chosen engine. In any other it is at most a warning."""
    only_if_chosen: bool = False
    """A limit that the engine has for every model."""
    goes_first: bool = False
    """Whether its edits may cure the other faults of its rule too."""
    topic: object = None
    """Keeps apart the faults of one rule that are about different things."""

    @property
    def shown_edits(self) -> str:
        return ", ".join(edit.shown for edit in self.edits)

    def finding(self, engines: Sequence[str] = ()) -> Finding:
        texts = {"summary": self.summary, "evidence": self.evidence, "cure": self.shown_edits or self.cure}
        return Finding(
            rule=self.rule.id, severity=self.severity, engines=tuple(engines), fixable=bool(self.edits), **texts
        )


def warning(rule: Rule, summary: str, evidence: str, cure: str, topic: object = None) -> Fault:
    """A doubt, or a limit that no key cures. It never has edits."""
    return Fault(rule, summary, evidence, cure=cure, severity="warning", topic=topic)


def note(rule: Rule, summary: str, evidence: str, cure: str = "", topic: object = None) -> Fault:
    return Fault(rule, summary, evidence, cure=cure, severity="note", topic=topic)
