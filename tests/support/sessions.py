"""What `endmark serve` is built on, in the tests' own process."""

import asyncio

from endmark.backends.settings import EngineOptions
from endmark.read.models import load_one
from endmark.read.wishes import Wishes
from endmark.serve.served import Policy
from endmark.serve.session import open_session
from support.engines import engine_choice


def in_session(model, engine, monkeypatch, use, template=None, context=256):
    """What `use` makes of a session."""
    for name, value in engine_choice(engine)[1].items():
        monkeypatch.setenv(name, value)
    model = load_one(model, None, None, None, Wishes(template))
    options = EngineOptions(backend="embedded" if engine == "embedded" else None, context=context, threads=1)

    async def opened():
        async with open_session(model, options, Policy()) as session:
            return await use(session)

    return asyncio.run(opened())
