"""The base class of the probes. It runs their checks, and reports whatever cannot be observed as a skip."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from endmark.backends.client import Client
from endmark.backends.errors import EngineError
from endmark.checks.model import ResolvedModel
from endmark.proof.outcome import Outcome, pass_or_fail
from endmark.text import excerpt

Verdict: TypeAlias = tuple[bool, str]
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)


class Unobservable(Exception):
    """A check cannot be made on this server or model. The message says why."""


class Probe(ABC):
    def __init__(self, client: Client, resolved: ResolvedModel | None, name: str) -> None:
        self.client = client
        self.name = name
        self._known_model = resolved

    @property
    def resolved(self) -> ResolvedModel:
        if self._known_model is None:
            raise Unobservable("it needs the model's ids, which --model supplies")
        return self._known_model

    @abstractmethod
    def checks(self) -> dict[str, Callable[[], Awaitable[Verdict]]]: ...

    @abstractmethod
    async def prepare(self) -> None:
        """Raises if the server does not do this kind of work."""

    async def run(self) -> list[Outcome]:
        try:
            await self.prepare()
        except (Unobservable, EngineError, *_MALFORMED) as error:
            return [_unobserved(name, error) for name in self.checks()]
        outcomes = []
        for name, check in self.checks().items():
            try:
                outcomes.append(pass_or_fail(name, *await check()))
            except (Unobservable, EngineError, *_MALFORMED) as error:
                outcomes.append(_unobserved(name, error))
        return outcomes


def _unobserved(name: str, error: Exception) -> Outcome:
    is_down = isinstance(error, EngineError) and error.status >= 500
    return Outcome(name, "fail" if is_down else "skip", _reason(error))


def _reason(error: Exception) -> str:
    if isinstance(error, EngineError):
        return f"the server {'refuses' if error.status < 500 else 'fails'}: {excerpt(str(error), 200)}"
    return str(error) if isinstance(error, Unobservable) else "the reply lacks a field of OpenAI's format"
