"""From text to ids, with a clear line between text that may hold special tokens and text that may not."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias

from endmark.backends.client import Json
from endmark.serve.errors import Refusal
from endmark.serve.served_model import Served

Tokenize: TypeAlias = Callable[[Sequence[str]], Awaitable[list[list[int]]]]


def with_prefix(ids: list[int], prefix: tuple[int, ...]) -> list[int]:
    """Exactly one prefix, whether or not the text spelled it."""
    return ids if tuple(ids[: len(prefix)]) == prefix else [*prefix, *ids]


class Encoder:
    def __init__(self, served: Served) -> None:
        self._engine = served.engine
        self._served = served
        self._markers = served.all_markers
        # Stands inside markers in untrusted text while that text is part of a prompt. Nobody can guess it.
        self._filler = "emk" + secrets.token_hex(8)

    def checked(self, ids: Sequence[int], field: str) -> list[int]:
        if outside := [token for token in ids if token not in self._served.vocabulary]:
            raise Refusal(f"{field} has the id {outside[0]}, which is outside the vocabulary", field)
        return list(ids)

    async def untrusted(self, texts: Sequence[str], tokenize: Tokenize | None = None) -> list[list[int]]:
        """`tokenize` stands in for the engine's tokenizer."""
        if self._served.policy.parse_special:
            return await (tokenize(texts) if tokenize else self._engine.tokenize(texts, parse_special=True))
        return await self.literal(texts, tokenize)

    async def literal(self, texts: Sequence[str], tokenize: Tokenize | None = None) -> list[list[int]]:
        tokenize = tokenize or partial(self._engine.tokenize, parse_special=False)
        encoded = await tokenize(texts)
        for index, text in enumerate(texts):
            # Old builds and vLLM always parse, every build parses USER_DEFINED tokens, and Unigram matches them all.
            if not self._markers.ids_in(text).isdisjoint(encoded[index]):
                pieces = self._markers.broken_up(text, self._filler).split(self._filler)
                encoded[index] = [token for ids in await tokenize(pieces) for token in ids]
        return encoded

    def guarded(self, text: str) -> str:
        """Untrusted text, ready to be put into a prompt that `prompt` will encode."""
        return text if self._served.policy.parse_special else self._markers.broken_up(text, self._filler)

    async def prompt(self, text: str) -> list[int]:
        """Text whose markers are meant as tokens, apart from those that were guarded."""
        if self._filler not in text and not self._served.differences.of("tokenizer.markers"):
            return (await self._engine.tokenize([text], parse_special=True))[0]
        return await self.joined(list(self._markers.split(text)))

    async def joined(self, parts: Sequence[int | str], tokenize: Tokenize | None = None) -> list[int]:
        """Markers' ids, and between them text that stays text."""
        texts = [part.replace(self._filler, "") for part in parts if isinstance(part, str)]
        encoded = iter(await self.literal(texts, tokenize))
        return [token for part in parts for token in (next(encoded) if isinstance(part, str) else [part])]

    async def completion(self, parts: Sequence[int | str], adds_prefix: bool = True) -> list[int]:
        ids = []
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                for text in run:
                    ids += await self.prompt(str(text))
            else:
                ids += self.checked(list(map(int, run)), "prompt")
        return with_prefix(ids, self._served.contract.prefix) if adds_prefix and isinstance(parts[0], str) else ids

    async def code(self, parts: Sequence[int | str], field: str) -> list[int]:
        """Untrusted text and ids, with nothing around them."""
        encoded = iter(await self.untrusted([part for part in parts if isinstance(part, str)]))
        return self.checked(
            [token for part in parts for token in (next(encoded) if isinstance(part, str) else [part])], field
        )

    async def chat(self, template_body: Json) -> list[int]:
        return with_prefix(await self.prompt(await self._rendered(template_body)), self._served.chat_prefix)

    async def chat_text(self, template_body: Json) -> str:
        return (await self._rendered(template_body)).replace(self._filler, "")

    async def _rendered(self, template_body: Json) -> str:
        return await self._engine.chat_text(self._served.defused(template_body, self._filler))
