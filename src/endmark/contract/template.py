"""A chat template, known by what it renders for the probe chats."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from endmark.text import common_start, printable

_CHARACTERS_BEFORE, _CHARACTERS_AFTER = 30, 50


@dataclass(frozen=True)
class Template:
    chats: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    """The prompt for each probe chat, by the chat's description. None where the template raises an error."""
    mishandled: frozenset[str] = frozenset()
    """The chats that it was not written for. Another template may do better with them."""
    bos: str = ""
    """A BOS that the tokenizer adds, so that it does not matter whether the template writes it too."""
    unsupported: tuple[str, ...] = ()
    """The Jinja features that it uses and the engine lacks."""
    is_from_manifest: bool = False
    """Whether the model's manifest decides the template. It may do so by having none."""
    may_be_own: bool = False
    """Whether other releases of the engine run the GGUF's template all the same."""


class RenderingDifference(NamedTuple):
    """A chat, and what each of two templates writes around the first character that differs."""

    chat: str
    needed: str
    applied: str


def rendering_differences(needed: Template, applied: Template) -> Iterator[RenderingDifference]:
    bos = needed.bos or applied.bos
    for chat, wanted in needed.chats.items():
        if chat in needed.mishandled or chat not in applied.chats:
            continue
        texts = [text and text.removeprefix(bos) for text in (wanted, applied.chats[chat])]
        if texts[0] != texts[1]:
            yield RenderingDifference(chat, *around_difference(*texts))


def around_difference(*texts: str | None) -> list[str]:
    """Each text around the first character that differs, quoted and safe to print."""
    same = len(common_start(*(text or "" for text in texts)))
    return [_around(text, same) for text in texts]


def _around(text: str | None, at: int) -> str:
    if text is None:
        return "an error"
    start, end = max(0, at - _CHARACTERS_BEFORE), at + _CHARACTERS_AFTER
    return f'"{"..." if start else ""}{printable(text[start:end])}{"..." if end < len(text) else ""}"'
