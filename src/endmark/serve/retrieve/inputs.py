"""Tokenizes the texts of an embedder or reranker, and truncates them to the token budget."""

import asyncio
import re
import unicodedata
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from endmark.backends.errors import RequestError
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.backends.retrieval import in_groups
from endmark.formats.hf.input_template import RenderedTemplate
from endmark.formats.hf.source import Source
from endmark.serve.encoding import PromptEncoder, Tokenize
from endmark.serve.retrieve.requests import TruncationOptions
from endmark.serve.retrieve.truncation import TokenBudget, name_of, truncated_pair_lengths
from endmark.serve.served_model import ServedModel

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_CHARACTERS_FOR_A_THREAD = 1 << 14
# `tokenizers` takes hundreds of bytes for each token, so long texts wait for their turn on one thread.
_TOKENIZING_THREAD = ThreadPoolExecutor(1)
_CHARACTERS_PER_CALL = 1 << 16
# A text up to this long is always tokenized whole.
_FIRST_WINDOW = 1 << 14
_LAST_WINDOW = 1 << 18
_CHARACTERS_PER_TOKEN = 8
# The last tokens of a window may differ from those of the whole text at that position.
_UNSURE_TOKENS = 128


class Pair(NamedTuple):
    query: list[int]
    document: list[int]
    is_truncated: bool


@dataclass(frozen=True)
class InputEncoder:
    served: ServedModel
    encoder: PromptEncoder
    tokenizer: HfTokenizer | None
    source: Source | None
    limit: int
    """The maximum number of tokens that the engine accepts for one input."""
    composes: bool = False
    """Whether text must be normalized to NFC for the engine's tokenizer."""

    def budget(self, request: TruncationOptions, task: str | None = None) -> TokenBudget:
        """Returns a request's token budget.

        The length and truncation side are the source's, unless the request sets them.
        """
        encoding = self.source.encoding if self.source else None
        side, length = request.truncation_side, request.truncate_prompt_tokens
        truncates_left = side == "left" if side else bool(encoding and encoding.truncates_left)
        if length == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1", "truncate_prompt_tokens")
        if length is None or length == -1:
            length = encoding.lengths.get(task or "", encoding.max_length) if encoding else None
        tokens = min(self.limit, length or self.limit)
        if request.truncate_prompt_tokens or request.truncate:
            return TokenBudget(tokens, None, truncates_left)
        if request.truncate is False:
            return TokenBudget(tokens, tokens, truncates_left)
        # By default, a text that fits the context is truncated as sentence-transformers would truncate it.
        return TokenBudget(tokens, None if self.served.policy.truncate else self.limit, truncates_left)

    async def clip_text(self, text: str, budget: TokenBudget, field: str, index: int = 0) -> str:
        """Returns as much of a client's text as can affect the result.

        Tokenizing all of a huge text would take gigabytes.
        """
        _require_unicode([text], field)
        text = self._normalized(text)
        needed = budget.refused_above or budget.tokens
        window = max(_FIRST_WINDOW, needed * _CHARACTERS_PER_TOKEN)
        last, what = max(_LAST_WINDOW, 4 * window), name_of(field, index)
        while window < len(text):
            part = text[-window:] if budget.truncates_left else text[:window]
            (ids,) = await self.encoder.untrusted([part], self._tokenize)
            if len(ids) > needed + _UNSURE_TOKENS:
                if budget.refuses(len(ids)):
                    raise budget.too_long(f"{what} has about {len(ids) * len(text) // window} tokens", field)
                return part
            if window == last:
                raise RequestError(f"{what} has {len(text)} characters, over the limit of {last}", field, 413)
            window = min(4 * window, last)
        return text

    async def encode(self, prompted: Iterable[tuple[str, str]]) -> AsyncIterator[list[int]]:
        """Yields the ids of each prompt and text, without BOS or EOS. It works in small groups, so that errors come
        early.

        A prompt belongs to the model, so its special tokens are parsed.
        """
        openings: dict[str, tuple[list[int], str]] = {}
        for group in in_groups(prompted, lambda each: len(each[0]) + len(each[1]), _CHARACTERS_PER_CALL):
            for prompt in {prompt for prompt, _ in group} - openings.keys():
                openings[prompt] = await self._opening(prompt)
            texts = [openings[prompt][1] + text for prompt, text in group]
            for (prompt, _), ids in zip(group, await self.encoder.untrusted(texts, self._tokenize), strict=True):
                yield openings[prompt][0] + ids

    async def _opening(self, prompt: str) -> tuple[list[int], str]:
        """Returns a prompt's ids up to its last special token, and the remaining text, which is tokenized with the
        input.
        """
        parts = list(self.served.special_tokens.split(prompt))
        rest = str(parts.pop()) if parts and isinstance(parts[-1], str) else ""
        return await self.encoder.joined(parts, self._tokenize), rest

    async def pairs(
        self,
        query: tuple[str, str],
        documents: Sequence[str],
        budget: TokenBudget,
        added: int,
        per_document: int | None,
    ) -> list[Pair]:
        """`query` is the prompt and the query's text.

        `added` is the number of tokens that the layout adds to each pair.
        """
        encoded = self.encode([query, *(("", document) for document in documents)])
        query_ids, pairs = await anext(encoded), list[Pair]()
        async for whole in encoded:
            document = whole[: per_document or None]
            budget.check(len(query_ids) + len(document) + added, added, "documents", len(pairs))
            first, second = truncated_pair_lengths(len(query_ids), len(document), budget.tokens - added)
            is_truncated = first + second < len(query_ids) + len(whole)
            pairs.append(Pair(budget.truncate(query_ids, first), budget.truncate(document, second), is_truncated))
        return pairs

    async def framed(
        self, frame: RenderedTemplate, texts: Mapping[str, str], budget: TokenBudget, field: str, index: int
    ) -> list[int]:
        ids = await self._filled(frame, texts)
        tail = await self._tail(frame) if len(ids) > budget.tokens and frame.restores_suffix else []
        return budget.fit(ids, (), tail, field, index)

    async def _filled(self, frame: RenderedTemplate, texts: Mapping[str, str]) -> list[int]:
        """Tokenizes the filled-in chat template.

        Its special tokens are parsed, and those in `texts` stay plain text.
        """
        escaped = {role: self.encoder.escape_untrusted(text) for role, text in texts.items()}
        if self.tokenizer and escaped == texts:
            # Use one call, because a tokenizer may have its own rules for the start and for spaces by a special token.
            return (await _by_source(self.tokenizer, [frame.filled(texts)], force_parse_special=True))[0]
        return await self.tokenize(frame.filled(escaped), parse_special=True)

    async def _tail(self, frame: RenderedTemplate) -> list[int]:
        """Returns the ids that the chat template always ends with, found the same way as in sentence-transformers."""
        first, second = [await self._filled(frame, dict.fromkeys(frame.trims, text)) for text in ("0", "1 2 3 4")]
        pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
        return first[len(first) - next((count for count, (a, b) in pairs if a != b), 0) :]

    def _normalized(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.composes else text

    async def tokenize(self, text: str, parse_special: bool) -> list[int]:
        text = self._normalized(text)
        if not parse_special:
            return (await self.encoder.literal([text], self._tokenize))[0]
        if self.tokenizer:
            return await self.encoder.joined(list(self.served.special_tokens.split(text)), self._tokenize)
        return await self.encoder.prompt(text)

    def token_text(self, token: int) -> str:
        """Returns the token's text in the source's spelling, which the converter may have changed."""
        own = self.source.tokens.texts.get(token) if self.tokenizer and self.source else None
        return own or self.served.vocabulary.text(token)

    def outside(self, ids: Sequence[int]) -> int | None:
        """Returns one of the ids that is outside the vocabulary, or None."""
        extremes = (max(ids), min(ids)) if ids else ()
        return next((token for token in extremes if token not in self.served.vocabulary), None)

    @property
    def _tokenize(self) -> Tokenize | None:
        return partial(_by_source, self.tokenizer) if self.tokenizer else None


def _require_unicode(texts: Sequence[str], field: str | None = None) -> None:
    if any(not text.isascii() and _LONE_SURROGATE.search(text) for text in texts):
        raise RequestError("the text is not valid Unicode", field)


async def _by_source(
    tokenizer: HfTokenizer, texts: Sequence[str], force_parse_special: bool = False
) -> list[list[int]]:
    _require_unicode(texts)
    if sum(map(len, texts)) < _CHARACTERS_FOR_A_THREAD:
        return tokenizer.encode(texts, force_parse_special)
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_TOKENIZING_THREAD, tokenizer.encode, texts, force_parse_special)
