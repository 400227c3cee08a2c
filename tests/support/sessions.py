"""What `endmark serve` is built on, in the tests' own process."""

import asyncio

from endmark.backends.settings import EngineOptions
from endmark.locate.fix_options import FixOptions
from endmark.locate.loader import load_one
from endmark.serve.served_model import Policy
from endmark.serve.session import open_session
from support.engines import engine_choice


def in_session(model, engine, monkeypatch, use, template=None, context=256):
    """What `use` makes of a session."""
    for name, value in engine_choice(engine)[1].items():
        monkeypatch.setenv(name, value)
    model = load_one(model, None, None, None, FixOptions(template))
    options = EngineOptions(backend="embedded" if engine == "embedded" else "llama-server", context=context, threads=1)

    async def opened():
        async with open_session(model, options, Policy()) as session:
            return await use(session)

    return asyncio.run(opened())
