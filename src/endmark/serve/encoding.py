"""Tokenizes prompts. Special tokens are parsed in a template's text, and stay plain text in a client's."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias

from endmark.backends.client import Json
from endmark.backends.errors import RequestError
from endmark.contract.values import with_prefix
from endmark.serve.served_model import ServedModel

Tokenize: TypeAlias = Callable[[Sequence[str]], Awaitable[list[list[int]]]]


class PromptEncoder:
    def __init__(self, served: ServedModel) -> None:
        self._backend = served.backend
        self._served = served
        self._special_tokens = served.all_special_tokens
        # A random string that escapes special tokens in untrusted text while the chat template is rendered.
        self._separator = "emk" + secrets.token_hex(8)

    def checked(self, ids: Sequence[int], field: str) -> list[int]:
        if outside := [token for token in ids if token not in self._served.vocabulary]:
            raise RequestError(f"{field} has the id {outside[0]}, which is outside the vocabulary", field)
        return list(ids)

    async def untrusted(self, texts: Sequence[str], tokenize: Tokenize | None = None) -> list[list[int]]:
        """Tokenizes a client's texts. `tokenize`, if given, replaces the engine's tokenizer."""
        if self._served.policy.parse_special:
            return await (tokenize(texts) if tokenize else self._backend.tokenize(texts, parse_special=True))
        return await self.literal(texts, tokenize)

    async def literal(self, texts: Sequence[str], tokenize: Tokenize | None = None) -> list[list[int]]:
        """Tokenizes texts as plain text, even where they spell a special token."""
        tokenize = tokenize or partial(self._backend.tokenize, parse_special=False)
        encoded = await tokenize(texts)
        for index, text in enumerate(texts):
            # Special tokens can appear even so: some engines always parse them, all parse USER_DEFINED tokens, and a
            # Unigram model matches any token. Such a text is tokenized again, split inside each special token.
            if not self._special_tokens.ids_in(text).isdisjoint(encoded[index]):
                pieces = self._special_tokens.escape_text(text, self._separator).split(self._separator)
                encoded[index] = [token for ids in await tokenize(pieces) for token in ids]
        return encoded

    def escape_untrusted(self, text: str) -> str:
        """Escapes the special tokens in a client's text, so that it can be inserted into a text for `prompt`."""
        return text if self._served.policy.parse_special else self._special_tokens.escape_text(text, self._separator)

    async def prompt(self, text: str) -> list[int]:
        """Tokenizes a prompt and parses its special tokens, except those that `escape_untrusted` has escaped."""
        if self._separator not in text and not self._served.differences.of("special_tokens"):
            return (await self._backend.tokenize([text], parse_special=True))[0]
        return await self.joined(list(self._special_tokens.split(text)))

    async def joined(self, parts: Sequence[int | str], tokenize: Tokenize | None = None) -> list[int]:
        """Concatenates token ids and texts, which are tokenized as plain text."""
        texts = [part.replace(self._separator, "") for part in parts if isinstance(part, str)]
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
        """Tokenizes the untrusted texts and ids of an infill request, without adding BOS or EOS."""
        encoded = iter(await self.untrusted([part for part in parts if isinstance(part, str)]))
        return self.checked(
            [token for part in parts for token in (next(encoded) if isinstance(part, str) else [part])], field
        )

    async def chat(self, template_body: Json) -> list[int]:
        return with_prefix(await self.prompt(await self._rendered(template_body)), self._served.chat_prefix)

    async def chat_text(self, template_body: Json) -> str:
        return (await self._rendered(template_body)).replace(self._separator, "")

    async def _rendered(self, template_body: Json) -> str:
        return await self._served.engine.chat_text(self._served.escape_request(template_body, self._separator))
