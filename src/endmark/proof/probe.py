"""`probe`: sends a bounded number of ordinary requests to a server that the user names."""

from contextlib import suppress

from endmark.backends.client import Client, Json
from endmark.backends.errors import EngineError
from endmark.checks.resolve import resolve
from endmark.errors import UsageError
from endmark.locate.loader import LocatedModel
from endmark.locate.location import LocalPart
from endmark.proof.outcome import MALFORMED, Outcome
from endmark.proof.probe_base import Probe
from endmark.proof.probe_embedding import EmbeddingProbe
from endmark.proof.probe_generation import GenerationProbe
from endmark.proof.probe_source import SourceProbe
from endmark.proof.reference import single_file

_SECONDS_PER_REQUEST = 120


async def probe(url: str, model: LocatedModel | None, api_key: str | None, name: str | None) -> list[Outcome]:
    """The faults of the deployment come first, and then the features that the server lacks."""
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
        entry, whole = _entry_of(listed, name), single_file(model) if model else None
        probes: list[Probe] = [
            SourceProbe(client, resolved, name, entry, whole),
            GenerationProbe(client, resolved, name),
            EmbeddingProbe(client, resolved, name, file),
        ]
        outcomes = [outcome for each in probes for outcome in await each.run()]
        if all(outcome.status == "skip" for outcome in outcomes):
            reasons = dict.fromkeys(str(outcome.detail) for outcome in outcomes)
            raise UsageError(f"nothing could be observed: {'; '.join(reasons)}")
        return sorted(outcomes, key=lambda outcome: (outcome.status != "fail", outcome.is_lacking_feature))
    finally:
        await client.close()


def _entry_of(listed: Json, name: str) -> Json:
    with suppress(*MALFORMED):
        return next((entry for entry in listed["data"] if entry["id"] == name), {})
    return {}
