"""`probe`: sends a bounded number of ordinary requests to a server that the user names."""

from endmark.backends.client import Client
from endmark.backends.errors import EngineError
from endmark.checks.resolve import resolve
from endmark.errors import UsageError
from endmark.locate.loader import LocatedModel
from endmark.locate.location import LocalPart
from endmark.proof.outcome import Outcome
from endmark.proof.probe_base import Probe
from endmark.proof.probe_embedding import EmbeddingProbe
from endmark.proof.probe_generation import GenerationProbe

_SECONDS_PER_REQUEST = 120


async def probe(url: str, model: LocatedModel | None, api_key: str | None, name: str | None) -> list[Outcome]:
    resolved = resolve(model.loaded) if model else None
    part = model.location.parts[0] if model and model.location else None
    file = part.path if isinstance(part, LocalPart) else None
    client = Client(url, api_key, timeout=_SECONDS_PER_REQUEST)
    try:
        try:
            listed = await client.call("/v1/models")
            name = name or listed["data"][0]["id"]
        except EngineError as error:
            raise UsageError(f"cannot list the server's models: {error}") from error
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError("the server lists no model at /v1/models; --name gives one") from error
        probes: list[Probe] = [GenerationProbe(client, resolved, name), EmbeddingProbe(client, resolved, name, file)]
        outcomes = [outcome for each in probes for outcome in await each.run()]
        if all(outcome.status == "skip" for outcome in outcomes):
            reasons = dict.fromkeys(str(outcome.detail) for outcome in outcomes)
            raise UsageError(f"nothing could be observed: {'; '.join(reasons)}")
        return outcomes
    finally:
        await client.close()
