"""Probes which special tokens a server adds to an embedding input, and how it pools."""

import math
from pathlib import Path
from typing import Any

from endmark.backends.client import Client
from endmark.backends.errors import EngineError
from endmark.backends.settings import EngineOptions
from endmark.checks.model import ResolvedModel
from endmark.contract.hyperparameters import CONTEXT
from endmark.contract.tokenizer import BYTE_LEVEL
from endmark.engines.registry import DEFAULT
from endmark.errors import EndmarkError
from endmark.proof.outcome import Unobservable
from endmark.proof.probe_base import Check, Feature, Probe, Verdict
from endmark.proof.reference import require_source_weights
from endmark.proof.tokens import reference_tokenizer
from endmark.text import excerpt

_SAME = 0.999
_SAME_BUT_FOR_QUANTIZATION = 0.98
_LONGEST_INPUT = 1 << 16
_TEXT = "Honey bees perform a waggle dance, and the committee postponed its decision"
# Small and on the CPU, so that it takes few resources from the server that is being probed.
_LOCAL_ENGINE = EngineOptions(context=256, slots=1, gpu_layers=0)


def _cosine(first: list[float], second: list[float]) -> float:
    return sum(x * y for x, y in zip(first, second, strict=True)) / (math.hypot(*first) * math.hypot(*second) or 1)


async def _vectors_of_gguf(resolved: ResolvedModel, path: Path, poolings: list[str]) -> dict[str, list[float]]:
    """Runs the file in a local engine, and returns the probe text's vector under each pooling."""
    # These need the [serve] extra, which the other probes do not.
    from endmark.backends.connect import connect
    from endmark.backends.launching import for_vectors
    from endmark.backends.retrieval import ModelInput

    async with connect(resolved, _LOCAL_ENGINE, for_vectors(resolved, path, _LOCAL_ENGINE, "none", ())) as engine:
        ids = [*resolved.needed.prefix, *(await engine.tokenize([_TEXT], False))[0], *resolved.needed.suffix]
        return {pooling: (await engine.vectors([ModelInput(ids)], pooling))[0].tolist() for pooling in poolings}


def _vectors_of_source(resolved: ResolvedModel, poolings: list[str]) -> dict[str, list[float]]:
    """The same from the source's weights, in transformers."""
    source, tokenizer = require_source_weights(resolved), reference_tokenizer(resolved)
    if tokenizer is None:
        raise Unobservable("the source has no tokenizer.json")
    from endmark.backends.reference_model import token_vectors
    from endmark.backends.retrieval import pool
    from endmark.serve.retrieve.weights.layers import after_pooling

    rows = token_vectors(source, [*resolved.needed.prefix, *tokenizer.encode([_TEXT])[0], *resolved.needed.suffix])
    layers, vectors = after_pooling(source, skip_dense=False)[0], {}
    for pooling in poolings:
        vector = pool(rows, pooling)[None]
        # Dense layers take only vectors of the size that the right pooling gives.
        for layer in layers if vector.size == pool(rows, poolings[0]).size else ():
            vector = layer(vector)
        vectors[pooling] = vector[0].tolist()
    return vectors


class EmbeddingProbe(Probe):
    def __init__(self, client: Client, resolved: ResolvedModel | None, name: str, file: Path | None) -> None:
        super().__init__(client, resolved, name)
        self._file = file

    def checks(self) -> dict[str, Check]:
        return {
            "embedding-suffix": self._suffix,
            "token-id-input": self._id_input,
            "truncation-keeps-suffix": self._truncation,
            "pooling": self._pooling,
        }

    async def prepare(self) -> None:
        if self._known_model and self._known_model.kind != "embedding":
            raise Unobservable(f"the model's kind is {self._known_model.kind}")
        await self._embed("the")

    async def _embed(self, given: str | list[int], **fields: Any) -> tuple[list[float], int]:
        reply = await self.client.call("/v1/embeddings", {"model": self.name, "input": given, **fields})
        return list(map(float, reply["data"][0]["embedding"])), int(reply["usage"]["prompt_tokens"])

    def _repeated(self, count: int) -> tuple[str, int]:
        """Returns a text that consists of `count` times the same token, and that token's id."""
        if self.resolved.is_hf_folder and (own := reference_tokenizer(self.resolved)):
            for text in " the" * count, " ".join(["the"] * count):
                if len(ids := own.encode([text])[0]) == count and len(set(ids)) == 1:
                    return text, ids[0]
        tokenizer = self.resolved.view(DEFAULT).applied.tokenizer
        is_byte_level = tokenizer is not None and tokenizer.kind == BYTE_LEVEL
        token = self.resolved.vocabulary.find("Ġthe" if is_byte_level else "▁the")
        if token is None:
            raise Unobservable('the vocabulary has no token for "the"')
        adds_space = not is_byte_level and self.resolved.metadata.flag("tokenizer.ggml.add_space_prefix") is not False
        return (" the" * count)[adds_space:], token

    async def _has_special_tokens(self, vector: list[float], count: int, token: int) -> Verdict:
        """Whether `vector` embeds `count` tokens in all, including the BOS and EOS that the model needs."""
        prefix, suffix = self.resolved.needed.prefix, self.resolved.needed.suffix
        inner = [token] * (count - len(prefix) - len(suffix))
        wrapped = _cosine(vector, (await self._embed([*prefix, *inner, *suffix]))[0])
        unended = _cosine(vector, (await self._embed([*prefix, *inner, *[token] * len(suffix)]))[0])
        detail = f"cosine {wrapped:.4f} to the expected ids, {unended:.4f} to the same without the final EOS or SEP"
        return wrapped >= max(_SAME, unended), detail

    async def _short_text(self) -> tuple[list[float], int, int]:
        """Embeds 3 tokens of text.

        Returns the vector, the number of tokens that the model got, and the expected number.
        """
        vector, count = await self._embed(self._repeated(3)[0])
        special_count, source = (
            len(self.resolved.needed.prefix) + len(self.resolved.needed.suffix),
            self.resolved.source,
        )
        # Allow for a doubled BOS and EOS, which is a fault and not a prompt.
        if count > 3 + special_count + (0 if source and source.prompts.default_text else max(2, special_count)):
            raise Unobservable(
                f"the server adds {count - 3 - special_count} tokens of its own, as for a default prompt"
            )
        return vector, count, 3 + special_count

    async def _suffix(self) -> Verdict:
        vector, count, wanted = await self._short_text()
        if count != wanted:
            return (
                False,
                f"3 tokens of text reach the model as {count}; with the model's special tokens they should be {wanted}",
            )
        return await self._has_special_tokens(vector, count, self._repeated(3)[1])

    async def _pooling(self) -> Verdict:
        """No reply states the pooling, so the server's vector is compared with those that the model gives locally."""
        if not (wanted := self.resolved.needed.pooling):
            raise Unobservable("the model's pooling is unknown; give its source as --model or --source")
        vector, poolings = (await self._embed(_TEXT))[0], [wanted, "cls", "mean", "last"]
        try:
            if self._file:
                ours = await _vectors_of_gguf(self.resolved, self._file, poolings)
            else:
                ours = _vectors_of_source(self.resolved, poolings)
        except (ModuleNotFoundError, EndmarkError, EngineError) as error:
            raise Unobservable(f"it needs to run the model locally, and cannot: {excerpt(str(error), 120)}") from error
        cosines = {pooling: _cosine(vector, own) for pooling, own in ours.items() if len(own) == len(vector)}
        best = max(cosines, key=cosines.__getitem__, default=None)
        if best is None or cosines[best] < _SAME_BUT_FOR_QUANTIZATION:
            raise Unobservable(
                "no pooling of this model gives the server's vector; its special tokens, layers or weights differ"
            )
        right, detail = cosines.get(wanted, 0), f"the server's vector has cosine {cosines[best]:.4f} to {best} pooling"
        holds = right >= _SAME * cosines[best]
        return (
            holds,
            detail if best == wanted else f"{detail}, and {right:.4f} to {wanted} pooling, which the model needs",
        )

    async def _id_input(self) -> Verdict:
        try:
            count = (await self._embed([100, 101, 102]))[1]
        except EngineError as error:
            return Feature(False, f"an input of ids is refused: {excerpt(str(error), 200)}")
        return Feature(count == 3, f"an input of 3 ids reaches the model as {count} tokens")

    async def _truncation(self) -> Verdict:
        metadata = self.resolved.metadata
        context = metadata.integer(metadata.key("context_length")) or self.resolved.needed.hyperparameters.get(CONTEXT)
        if not self.resolved.needed.suffix or not context or context > _LONGEST_INPUT:
            raise Unobservable(
                "the model has no final EOS or SEP to lose, or its context length is unknown or too large to fill"
            )
        await self._short_text()
        text, token = self._repeated(context + 8)
        vector, count = await self._embed(text, truncate=True)
        if count > context:
            raise Unobservable("the server accepted an input longer than the model's context")
        return await self._has_special_tokens(vector, count, token)
