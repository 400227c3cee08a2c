"""Rules, the problems that they find, and the findings that a report makes of those."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

from endmark.advice import Advice, Command
from endmark.contract.values import Edit
from endmark.formats.gguf.metadata import Patch
from endmark.text import printable

Severity: TypeAlias = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

# What helps where no edit does.
NAME_THE_SOURCE = "to be sure, check again with --source FOLDER_OR_HUB_NAME"
CONVERT_AGAIN = "convert the model again, with a current convert_hf_to_gguf.py"
UPGRADE = "use a newer llama.cpp"
RESTORE = Advice("restore the key with ", Command("fix", "--source", "FOLDER_OR_HUB_NAME"), f", or {CONVERT_AGAIN}")
SERVE_WITH_SOURCE = Advice("this cannot be fixed in GGUF metadata, but ", Command("serve", "--source"), " corrects it")
EXPORT = Advice(
    "the engine does not read the GGUF's keys; ",
    Command("export"),
    " writes the right Hugging Face files for it, or ",
    Command("serve", "--upstream", "URL"),
    " corrects it as a proxy",
)
WILL_NOT_LOAD = "the file will not load"
ABORTS = "the first input aborts the process"


def set_key(setting: str) -> Command:
    return Command("fix", "--set", setting)


def choose_token(key: str) -> Advice:
    return Advice("name the token yourself: ", set_key(f"{key.rpartition('.')[2]}=TOKEN"))


class MarkedText(str):
    """Evidence that quotes a text and points at a place in it. A terminal underlines the place, as a compiler does.

    As a string it is one line, which names the place in words.
    """

    before: str
    marked: str
    after: str
    label: str

    def __new__(cls, before: str, marked: str, after: str, label: str) -> "MarkedText":
        before, marked, after, label = map(printable, (before, marked, after, label))
        place = f'at "{marked}"' if marked else "at the end" if not after else f'before "{after}"'
        text = super().__new__(cls, f"{before}{marked}{after} ({place}: {label})")
        text.before, text.marked, text.after, text.label = before, marked, after, label
        return text


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A harmful difference between what a model needs and what an engine will do."""

    rule: str
    severity: Severity
    engines: tuple[str, ...]
    summary: str
    """What the user will see happen."""
    evidence: str
    cure: str
    """The edits if `fixable`, or else advice. Empty where nothing needs doing."""
    fixable: bool
    """Whether `fix`, with the same source and engines, removes this finding."""

    @property
    def rank(self) -> int:
        """For sorting, the most severe first."""
        return SEVERITIES.index(self.severity)

    @property
    def message(self) -> str:
        return f"{self.summary}: {self.evidence}"


@dataclass(frozen=True)
class Skipped:
    """A check that could not run."""

    check: str
    reason: str


class Rule:
    def __init__(self, text: str) -> None:
        """`text` is a line with the id and the title, and then the explanation."""
        heading, _, explanation = text.partition("\n")
        self.id, _, self.title = heading.partition(": ")
        self.explanation = " ".join(explanation.split())


@dataclass(frozen=True)
class Problem:
    """What one rule found in one engine. Equal problems of several engines become one finding."""

    rule: Rule
    summary: str
    """What the user will see happen. The engines' names are added after it."""
    evidence: str
    advice: str = ""
    """What helps if it cannot be repaired. An `Advice` if it has a command in it."""
    _: KW_ONLY
    edit: Edit | None = None
    """The repair, if a writer can make it."""
    patches: tuple[Patch, ...] = ()
    """The repair of a key or a file that is itself malformed. No aspect can name that."""
    if_unfixable: "tuple[Problem, ...] | None" = None
    """What to report in its place if no writer can make the edit."""
    severity: Severity = "error"
    """In a chosen engine. In any other it is at most a warning."""
    only_if_chosen: bool = False
    """For a limit that the engine has with every model."""
    is_requested: bool = False
    """Whether the user asked for its repair, so that it is made whichever engines have the problem."""
    explains: tuple[str, ...] = ()
    """The aspects whose differences follow from this problem, and need no finding of their own."""
    topic: object = None
    """Keeps apart the problems of one rule that are about different things."""

    def finding(self, engines: Sequence[str] = ()) -> Finding:
        return Finding(
            rule=self.rule.id,
            severity=self.severity,
            engines=tuple(engines),
            summary=self.summary,
            evidence=self.evidence,
            cure=", ".join(patch.shown for patch in self.patches) or self.advice,
            fixable=bool(self.patches),
        )


def warning(rule: Rule, summary: str, evidence: str, advice: str, topic: object = None) -> Problem:
    """For what is uncertain, or cannot be fixed in the model's files. It is never repaired automatically."""
    return Problem(rule, summary, evidence, advice, severity="warning", topic=topic)


def note(rule: Rule, summary: str, evidence: str, advice: str = "", topic: object = None) -> Problem:
    return Problem(rule, summary, evidence, advice, severity="note", topic=topic)
