"""The result of one check of `verify` or `probe`."""

from typing import Literal, NamedTuple

from endmark.advice import Advice

Status = Literal["pass", "fail", "skip"]
Result = tuple[Status, str | Advice]


class Outcome(NamedTuple):
    name: str
    status: Status
    detail: str | Advice
    """An `Advice` if it names a command, which the command line makes ready to paste."""


def pass_or_fail(name: str, holds: object, detail: str) -> Outcome:
    return Outcome(name, "pass" if holds else "fail", detail)
