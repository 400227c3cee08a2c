"""Advice for the user: sentences with endmark commands in them.

A command is kept as data and has no model, because only the command line knows how the user named the model and which
flags it must repeat. `api/commands.py` makes it ready to paste.
"""

from endmark.text import printable


class Command:
    """`Command("fix", "--set", "pooling=MODE")`. A value in capitals is one that the user must fill in."""

    def __init__(self, name: str, *arguments: str) -> None:
        self.name = name
        self.arguments = arguments

    def __str__(self) -> str:
        return f"`{' '.join(('endmark', self.name, *self.arguments))}`"

    @property
    def hint(self) -> str:
        """Without the program's name, which shows that it cannot be pasted as it is."""
        return f"`{' '.join((self.name, *self.arguments))}`"


class Advice(str):
    """`Advice("to get the original back, run ", Command("undo"))`.

    It is the sentence as a string, and keeps its `parts` too. Join two with `Advice(a, b)`, as `+` would lose those.
    """

    parts: tuple[str | Command, ...]

    def __new__(cls, *parts: str | Command) -> "Advice":
        flat = (each for part in parts for each in (part.parts if isinstance(part, Advice) else (part,)))
        kept = tuple(printable(part) if isinstance(part, str) else part for part in flat)
        advice = super().__new__(cls, "".join(map(str, kept)))
        advice.parts = kept
        return advice

    def as_hints(self) -> "Advice":
        """For commands that are meant for another model than the one that the user named."""
        return Advice(*(part.hint if isinstance(part, Command) else part for part in self.parts))
