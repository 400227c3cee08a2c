"""The result of one check of `verify` or `probe`."""

from typing import Literal, NamedTuple

from endmark.advice import Advice

Status = Literal["pass", "fail", "skip"]
Result = tuple[Status, str | Advice]
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)
"""What reading a server's reply raises if that has another form."""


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
    is_lacking_feature: bool = False
    """Whether it fails because the server lacks a feature, which is no fault of this deployment."""


class Unobservable(Exception):
    """A check cannot be made on this server or model. The message says why."""


def pass_or_fail(name: str, holds: object, detail: str) -> Outcome:
    return Outcome(name, "pass" if holds else "fail", detail)
