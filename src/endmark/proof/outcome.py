"""The result of a check that runs something."""

from typing import Literal, NamedTuple


class Outcome(NamedTuple):
    name: str
    status: Literal["pass", "fail", "skip"]
    detail: str


def judged(name: str, holds: object, detail: str) -> Outcome:
    return Outcome(name, "pass" if holds else "fail", detail)
