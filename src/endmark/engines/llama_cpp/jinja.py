"""The features of llama-server's own Jinja (common/jinja). A template that needs more stops it from starting."""

from collections.abc import Iterable
from typing import NamedTuple


class Jinja(NamedTuple):
    statements: frozenset[str]
    syntax: frozenset[str]
    """Of the rarer spellings that the renderer reports."""
    functions: frozenset[str]
    """Filters, methods and global functions. It keeps the first two in one table."""
    tests: frozenset[str]

    def lacking(self, dialect: Iterable[tuple[str, str]]) -> list[str]:
        known = {"statement": self.statements, "syntax": self.syntax, "test": self.tests}
        return sorted(f"the {kind} {name}" for kind, name in dialect if name not in known.get(kind, self.functions))


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


B9222 = Jinja(
    statements=_names("set if elif else macro for break continue call filter generation"),
    syntax=frozenset(),
    functions=_names("""abs append capitalize default dictsort endswith first float get indent int items join keys last
        length list lower lstrip map namespace pop raise_exception range reject rejectattr replace reverse rsplit rstrip
        safe select selectattr slice sort split startswith strftime_now string strip title tojson trim upper values"""),
    tests=_names("""boolean callable defined divisibleby eq equalto even false float ge greaterthan gt in integer
        iterable lessthan lower lt mapping ne none number odd sequence string test true undefined upper"""),
)
NEWEST = B9222._replace(
    syntax=_names(r"** // \x"),
    functions=B9222.functions | _names("count d dict format max min sum unique"),
    tests=B9222.tests | {"sameas"},
)
