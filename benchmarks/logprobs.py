"""What `logprobs` measures on SmolLM2 in llama-server, for healthy files and with a wrong RoPE base."""

import asyncio
from contextlib import aclosing

import measure  # noqa: F401 - it puts the tests' helpers on the path.

from endmark.backends.client import Client
from endmark.checks.resolve import resolve
from endmark.locate.loader import load_one
from endmark.proof.logprobs import mean_divergence
from endmark.proof.next_tokens import NextTokens
from endmark.proof.reference import language_reference
from endmark.proof.tokens import reference_tokenizer
from support.engines import llama_server
from support.real_models import SMOL, quantized


async def sampled(url, resolved):
    async with aclosing(Client(url, None)) as client:
        return await NextTokens(client, "", resolved, reference_tokenizer(resolved)).early_and_late(None)


if __name__ == "__main__":
    print("| File | RoPE base | With the GGUF's weights | With the source's |\n|---|---|---|---|")
    for kind in "F16", "Q8_0", "Q4_K_M", "Q2_K":
        resolved = resolve(load_one(file := quantized(SMOL, kind), SMOL, None, None).loaded)
        references = language_reference(resolved, file), language_reference(resolved, None)
        for base in 100_000, 10_000:
            with llama_server(file, "-c", 1024, "--rope-freq-base", base) as server:
                samples = asyncio.run(sampled(server.url, resolved))
            means = (", ".join(f"{mean_divergence(each, part):.4f}" for part in samples) for each in references)
            print("|", " | ".join((kind, f"{base:,}", *means)), "|", flush=True)
