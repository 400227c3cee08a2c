"""Advice for the user: sentences with endmark commands in them.

A command is kept as data and has no model, because only the command line knows how the user named the model and which
flags it must repeat. `cli/advice.py` makes it ready to paste.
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


class Advice:
    """`Advice("to get the original back, run ", Command("undo"))`."""

    def __init__(self, *parts: "str | Command | Advice") -> None:
        flat = (each for part in parts for each in (part.parts if isinstance(part, Advice) else (part,)))
        self.parts: tuple[str | Command, ...] = tuple(printable(p) if isinstance(p, str) else p for p in flat if p)

    def __str__(self) -> str:
        return "".join(map(str, self.parts))

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Advice) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def as_hints(self) -> "Advice":
        """For commands that are meant for another model than the one that the user named."""
        return Advice(*(part.hint if isinstance(part, Command) else part for part in self.parts))
