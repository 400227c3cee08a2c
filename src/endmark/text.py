"""Untrusted text made safe to show."""

from collections.abc import Iterable

_SHOWN_LENGTH = 80


def printable(text: str) -> str:
    """Escape whatever a terminal would act on: controls, line breaks and direction marks."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def excerpt(text: str, length: int = _SHOWN_LENGTH) -> str:
    """A printable start of `text`, for values whose length a file controls."""
    return printable(text[:length]) + ("..." if len(text) > length else "")


def listed(items: Iterable[str], most: int = 8) -> str:
    """`a, b and c`, with a count in place of a long tail."""
    names = list(items)
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
