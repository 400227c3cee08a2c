"""The result of one check of `verify` or `probe`."""

from typing import Literal, NamedTuple

from endmark.advice import Advice

Status = Literal["pass", "fail", "skip"]
Result = tuple[Status, str | Advice]


class Answer(NamedTuple):
    question: str
    text: str
    tokens: tuple[int, ...]
    """With the stop token, if it has ended."""
    has_ended: bool


class Outcome(NamedTuple):
    name: str
    status: Status
    detail: str | Advice
    """An `Advice` if it names a command, which the command line makes ready to paste."""
    answers: tuple[Answer, ...] = ()
    """Those that were judged."""


def pass_or_fail(name: str, holds: object, detail: str) -> Outcome:
    return Outcome(name, "pass" if holds else "fail", detail)
