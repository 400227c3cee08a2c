"""Probes of the tokens that a server puts around an input to be embedded."""

import math
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from endmark.backends.client import Client, EngineError
from endmark.checks.model import ResolvedModel
from endmark.errors import EndmarkError
from endmark.formats.gguf import keys
from endmark.proof.probing import Probe, Unobservable, Verdict
from endmark.text import excerpt

_SAME = 0.999
_SAME_BUT_FOR_QUANTIZATION = 0.98
_LONGEST_INPUT = 1 << 16
_TEXT = "Honey bees perform a waggle dance, and the committee postponed its decision"


def _cosine(first: list[float], second: list[float]) -> float:
    return sum(x * y for x, y in zip(first, second, strict=True)) / (math.hypot(*first) * math.hypot(*second) or 1)


class EmbeddingProbe(Probe):
    def __init__(self, client: Client, resolved: ResolvedModel | None, name: str, file: Path | None) -> None:
        super().__init__(client, resolved, name)
        self._file = file

    def checks(self) -> dict[str, Callable[[], Awaitable[Verdict]]]:
        return {
            "embedding-suffix": self._suffix,
            "token-id-input": self._id_input,
            "truncation-keeps-suffix": self._truncation,
            "pooling": self._pooling,
        }

    async def prepare(self) -> None:
        if self._case and self._case.kind != "embedding":
            raise Unobservable(f"the model is of the kind {self._case.kind}")
        await self._embed("the")

    async def _embed(self, given: str | list[int], **fields: Any) -> tuple[list[float], int]:
        reply = await self.client.call("/v1/embeddings", {"model": self.name, "input": given, **fields})
        return list(map(float, reply["data"][0]["embedding"])), int(reply["usage"]["prompt_tokens"])

    def _repeated(self, count: int) -> tuple[str, int]:
        """A text of `count` equal tokens, and their id."""
        is_byte_level = self.resolved.metadata.text(keys.TOKENIZER_MODEL) == "gpt2"
        token = self.resolved.vocabulary.find("Ġthe" if is_byte_level else "▁the")
        if token is None:
            raise Unobservable('the vocabulary has no token for "the"')
        adds_space = not is_byte_level and self.resolved.metadata.flag("tokenizer.ggml.add_space_prefix") is not False
        return (" the" * count)[adds_space:], token

    async def _is_wrapped(self, vector: list[float], count: int, token: int) -> Verdict:
        """Whether `vector` is that of `count` tokens in all, the contract's ends among them."""
        prefix, suffix = self.resolved.needed.prefix, self.resolved.needed.suffix
        inner = [token] * (count - len(prefix) - len(suffix))
        wrapped = _cosine(vector, (await self._embed([*prefix, *inner, *suffix]))[0])
        unended = _cosine(vector, (await self._embed([*prefix, *inner, *[token] * len(suffix)]))[0])
        detail = f"cosine {wrapped:.4f} to the contract's ids, {unended:.4f} without its suffix"
        return wrapped >= max(_SAME, unended), detail

    async def _short_text(self) -> tuple[list[float], int, int]:
        """The vector of 3 tokens, how many the model got, and how many it should have."""
        vector, count = await self._embed(self._repeated(3)[0])
        ends, source = len(self.resolved.needed.prefix) + len(self.resolved.needed.suffix), self.resolved.source
        # One more at each end is what a doubled prefix and suffix would give.
        if count > 3 + ends + (0 if source and source.prompts.default_text else max(2, ends)):
            raise Unobservable(f"the server adds {count - 3 - ends} tokens of its own, as for a default prompt")
        return vector, count, 3 + ends

    async def _suffix(self) -> Verdict:
        vector, count, wanted = await self._short_text()
        if count != wanted:
            return False, f"3 tokens of text reach the model as {count}; with the contract's ends they are {wanted}"
        return await self._is_wrapped(vector, count, self._repeated(3)[1])

    async def _pooling(self) -> Verdict:
        """No reply tells the pooling, so the server's vector is held to those that the file gives here."""
        if not (self.resolved.needed.pooling and self._file):
            raise Unobservable("it needs a GGUF on this machine as --model, whose pooling is known")
        wanted, vector = self.resolved.needed.pooling, (await self._embed(_TEXT))[0]
        try:
            from endmark.proof.poolings import vectors_by_pooling

            ours = await vectors_by_pooling(self.resolved, self._file, _TEXT, [wanted, "cls", "mean", "last"])
        except (ModuleNotFoundError, EndmarkError, EngineError) as error:
            raise Unobservable(f"it needs to run the file here, and cannot: {excerpt(str(error), 120)}") from error
        cosines = {pooling: _cosine(vector, own) for pooling, own in ours.items() if len(own) == len(vector)}
        best = max(cosines, key=cosines.__getitem__, default=None)
        if best is None or cosines[best] < _SAME_BUT_FOR_QUANTIZATION:
            raise Unobservable("no pooling of this file gives the server's vector; its ends, layers or weights differ")
        right, detail = cosines.get(wanted, 0), f"the server's vector has cosine {cosines[best]:.4f} to {best} pooling"
        holds = right >= _SAME * cosines[best]
        return holds, detail if best == wanted else f"{detail}, and {right:.4f} to the contract's, {wanted}"

    async def _id_input(self) -> Verdict:
        try:
            count = (await self._embed([100, 101, 102]))[1]
        except EngineError as error:
            return False, f"an input of ids is refused: {excerpt(str(error), 200)}"
        return count == 3, f"an input of 3 ids reaches the model as {count} tokens"

    async def _truncation(self) -> Verdict:
        metadata = self.resolved.metadata
        context = metadata.integer(metadata.key("context_length"))
        if not self.resolved.needed.suffix or not context or context > _LONGEST_INPUT:
            raise Unobservable("the model has no suffix to lose, or no context that a probe should fill")
        await self._short_text()
        text, token = self._repeated(context + 8)
        vector, count = await self._embed(text, truncate=True)
        if count > context:
            raise Unobservable("the server took an input longer than the model's context")
        return await self._is_wrapped(vector, count, token)
