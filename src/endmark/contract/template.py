"""A chat template, known by what it renders."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from endmark.text import printable

_BEFORE, _AFTER = 30, 50


@dataclass(frozen=True)
class Template:
    chats: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    """The prompt for each probe chat, by the chat's description. None where the template raises."""
    mishandled: frozenset[str] = frozenset()
    """The chats that it was not written for. Another template may do better with them."""
    start: str = ""
    """A BOS that the tokenizer adds, so that it does not matter whether the template writes it."""


class RenderingDifference(NamedTuple):
    """A chat, and what each of two templates writes around the place where they part."""

    chat: str
    needed: str
    applied: str


def rendering_differences(needed: Template, applied: Template) -> Iterator[RenderingDifference]:
    start = needed.start or applied.start
    for chat, wanted in needed.chats.items():
        if chat in needed.mishandled or chat not in applied.chats:
            continue
        texts = [text and text.removeprefix(start) for text in (wanted, applied.chats[chat])]
        if texts[0] != texts[1]:
            same = len(os.path.commonprefix([text or "" for text in texts]))  # noqa: RUF071 - these are no paths.
            yield RenderingDifference(chat, *(_around(text, same) for text in texts))


def _around(text: str | None, at: int) -> str:
    if text is None:
        return "an error"
    start, end = max(0, at - _BEFORE), at + _AFTER
    return f'"{"..." if start else ""}{printable(text[start:end])}{"..." if end < len(text) else ""}"'
