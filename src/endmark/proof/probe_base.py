"""The base class of the probes. It runs their checks, and reports whatever cannot be observed as a skip."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from endmark.backends.client import Client
from endmark.backends.errors import EngineError
from endmark.checks.model import ResolvedModel
from endmark.proof.outcome import MALFORMED, Outcome, Unobservable, pass_or_fail
from endmark.text import excerpt


class Feature(NamedTuple):
    """The verdict on something that a server may lack however well it is set up."""

    holds: bool
    detail: str


Verdict = tuple[bool, str] | Feature
Check = Callable[[], Awaitable[Verdict | list[Outcome]]]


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
    def checks(self) -> dict[str, Check]: ...

    @abstractmethod
    async def prepare(self) -> None:
        """Raises if the server does not do this kind of work."""

    async def run(self) -> list[Outcome]:
        try:
            await self.prepare()
        except (Unobservable, EngineError, *MALFORMED) as error:
            return [_unobserved(name, error) for name in self.checks()]
        outcomes = []
        for name, check in self.checks().items():
            try:
                verdict = await check()
            except (Unobservable, EngineError, *MALFORMED) as error:
                verdict = [_unobserved(name, error)]
            outcomes += verdict if isinstance(verdict, list) else [_outcome(name, verdict)]
        return outcomes


def _outcome(name: str, verdict: Verdict) -> Outcome:
    return pass_or_fail(name, *verdict)._replace(is_lacking_feature=isinstance(verdict, Feature) and not verdict.holds)


def _unobserved(name: str, error: Exception) -> Outcome:
    is_down = isinstance(error, EngineError) and error.status >= 500
    return Outcome(name, "fail" if is_down else "skip", _reason(error))


def _reason(error: Exception) -> str:
    if isinstance(error, EngineError):
        return f"the server {'refuses' if error.status < 500 else 'fails'}: {excerpt(str(error), 200)}"
    return str(error) if isinstance(error, Unobservable) else "the reply lacks a field of OpenAI's format"
