"""What each pooling makes of a text, by running the file here."""

from pathlib import Path

from endmark.backends.connect import connect
from endmark.backends.settings import EngineOptions
from endmark.checks.model import ResolvedModel
from endmark.serve.launching import for_vectors
from endmark.serve.retrieve.vectors import pooled

# Small and on the CPU, so that it takes little from the server that runs beside it.
_OPTIONS = EngineOptions(context=256, slots=1, gpu_layers=0)


async def vectors_by_pooling(
    resolved: ResolvedModel, path: Path, text: str, poolings: list[str]
) -> dict[str, list[float]]:
    async with connect(resolved, _OPTIONS, for_vectors(resolved, path, _OPTIONS, "none", ())) as engine:
        ids = [*resolved.needed.prefix, *(await engine.tokenize([text], False))[0], *resolved.needed.suffix]
        return {pooling: (await pooled(engine, [ids], pooling))[0].tolist() for pooling in poolings}
