"""Turns an embedder's or reranker's text into ids that fit."""

import asyncio
import re
import unicodedata
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from endmark.formats.hf.messages import Frame
from endmark.formats.hf.source import Source
from endmark.serve.encoding import Encoder, Tokenize
from endmark.serve.errors import Refusal
from endmark.serve.retrieve.requests import Cutting
from endmark.serve.retrieve.truncation import Room, cut_pair
from endmark.serve.retrieve.weights.hf_tokenizer import HfTokenizer
from endmark.serve.served_model import Served

_T = TypeVar("_T")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_CHARACTERS_FOR_A_THREAD = 1 << 14
# `tokenizers` takes hundreds of bytes for each token, so long texts wait for their turn on one thread.
_TOKENIZING_THREAD = ThreadPoolExecutor(1)
_CHARACTERS_PER_CALL = 1 << 16
# A text up to this long is always tokenized whole.
_FIRST_WINDOW = 1 << 14
_LAST_WINDOW = 1 << 18
_CHARACTERS_PER_TOKEN = 8
# The last tokens of a window may differ from the whole text's.
_UNSURE_TOKENS = 128


class Pair(NamedTuple):
    query: list[int]
    document: list[int]
    is_cut: bool


@dataclass(frozen=True)
class Inputs:
    served: Served
    encoder: Encoder
    tokenizer: HfTokenizer | None
    source: Source | None
    limit: int
    """The most tokens that the engine takes."""
    composes: bool = False
    """Whether text must be normalized to NFC for the engine's tokenizer."""

    def room(self, request: Cutting, task: str | None = None) -> Room:
        """Unless the request gives a length or a side, cuts are made as the source's."""
        encoding = self.source.encoding if self.source else None
        side, length = request.truncation_side, request.truncate_prompt_tokens
        cuts_start = side == "left" if side else bool(encoding and encoding.cuts_start)
        if length == 0:
            raise Refusal("truncate_prompt_tokens must be -1, or at least 1", "truncate_prompt_tokens")
        if length is None or length == -1:
            length = encoding.lengths.get(task or "", encoding.max_length) if encoding else None
        tokens = min(self.limit, length or self.limit)
        if request.truncate_prompt_tokens or request.truncate:
            return Room(tokens, None, cuts_start)
        if request.truncate is False:
            return Room(tokens, tokens, cuts_start)
        # Unasked, a text that fits the context is truncated as in the source, whose result is the right one.
        return Room(tokens, None if self.served.policy.truncate else self.limit, cuts_start)

    async def clipped(self, text: str, room: Room, field: str, index: int = 0) -> str:
        """As much of a client's text as can matter. Tokenizing all of a huge one would take gigabytes."""
        _require_unicode([text], field)
        text = self._normalized(text)
        needed = room.refused_above or room.tokens
        window = max(_FIRST_WINDOW, needed * _CHARACTERS_PER_TOKEN)
        last = max(_LAST_WINDOW, 4 * window)
        while window < len(text):
            part = text[-window:] if room.cuts_start else text[:window]
            (ids,) = await self.encoder.untrusted([part], self._tokenize)
            if len(ids) > needed + _UNSURE_TOKENS:
                if room.refuses(len(ids)):
                    raise room.too_long(f"{field} {index} has about {len(ids) * len(text) // window} tokens", field)
                return part
            if window == last:
                raise Refusal(f"{field} {index} has {len(text)} characters, past the limit of {last}", field, 413)
            window = min(4 * window, last)
        return text

    async def encode(self, prompted: Iterable[tuple[str, str]]) -> AsyncIterator[list[int]]:
        """The ids of each text after its prompt, without prefix or suffix. A few at a time, so a refusal comes early.

        A prompt is the model's own, so its markers are tokens.
        """
        openings: dict[str, tuple[list[int], str]] = {}
        for group in in_groups(prompted, lambda each: len(each[0]) + len(each[1]), _CHARACTERS_PER_CALL):
            for prompt in {prompt for prompt, _ in group} - openings.keys():
                openings[prompt] = await self._opening(prompt)
            texts = [openings[prompt][1] + text for prompt, text in group]
            for (prompt, _), ids in zip(group, await self.encoder.untrusted(texts, self._tokenize), strict=True):
                yield openings[prompt][0] + ids

    async def _opening(self, prompt: str) -> tuple[list[int], str]:
        """A prompt's ids up to its last marker, and the rest, which is tokenized with the text."""
        parts = list(self.served.markers.split(prompt))
        rest = str(parts.pop()) if parts and isinstance(parts[-1], str) else ""
        return await self.encoder.joined(parts, self._tokenize), rest

    async def pairs(
        self, query: tuple[str, str], documents: Sequence[str], room: Room, added: int, per_document: int | None
    ) -> list[Pair]:
        """`query` has its prompt first. `added` tokens go around each pair."""
        encoded = self.encode([query, *(("", document) for document in documents)])
        query_ids, pairs = await anext(encoded), list[Pair]()
        async for whole in encoded:
            document = whole[: per_document or None]
            room.check(len(query_ids) + len(document) + added, added, "document", len(pairs))
            first, second = cut_pair(len(query_ids), len(document), room.tokens - added)
            is_cut = first + second < len(query_ids) + len(whole)
            pairs.append(Pair(room.cut(query_ids, first), room.cut(document, second), is_cut))
        return pairs

    async def framed(self, frame: Frame, texts: Mapping[str, str], room: Room, field: str, index: int) -> list[int]:
        ids = await self._filled(frame, texts)
        tail = await self._tail(frame) if len(ids) > room.tokens and frame.keeps_tail else []
        return room.fitted(ids, (), tail, field, index)

    async def _filled(self, frame: Frame, texts: Mapping[str, str]) -> list[int]:
        """The frame's markers are tokens, and those in `texts` stay text."""
        guarded = {role: self.encoder.guarded(text) for role, text in texts.items()}
        if self.tokenizer and guarded == texts:
            # In one piece, as a tokenizer may treat the spaces beside a marker, or the very start, in its own way.
            return (await _by_source(self.tokenizer, [frame.filled(texts)], all_markers=True))[0]
        return await self.tokenize(frame.filled(guarded), parse_special=True)

    async def _tail(self, frame: Frame) -> list[int]:
        """The ids that end the frame whatever it holds, found as sentence-transformers finds them."""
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
            return await self.encoder.joined(list(self.served.markers.split(text)), self._tokenize)
        return await self.encoder.prompt(text)

    def token_text(self, token: int) -> str:
        """As the source spells it, which the converter may have changed."""
        own = self.source.tokens.texts.get(token) if self.tokenizer and self.source else None
        return own or self.served.vocabulary.text(token)

    def outside(self, ids: Sequence[int]) -> int | None:
        """An id that the vocabulary lacks."""
        extremes = (max(ids), min(ids)) if ids else ()
        return next((token for token in extremes if token not in self.served.vocabulary), None)

    @property
    def _tokenize(self) -> Tokenize | None:
        return partial(_by_source, self.tokenizer) if self.tokenizer else None


def in_groups(items: Iterable[_T], size_of: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    """Runs of `items` whose sizes add up to `most`, or to a little more."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= most:
            yield group
            group, size = [], 0
    if group:
        yield group


def _require_unicode(texts: Sequence[str], field: str | None = None) -> None:
    if any(not text.isascii() and _LONE_SURROGATE.search(text) for text in texts):
        raise Refusal("the text is not valid Unicode", field)


async def _by_source(tokenizer: HfTokenizer, texts: Sequence[str], all_markers: bool = False) -> list[list[int]]:
    _require_unicode(texts)
    if sum(map(len, texts)) < _CHARACTERS_FOR_A_THREAD:
        return tokenizer.encode(texts, all_markers)
    return await asyncio.get_running_loop().run_in_executor(_TOKENIZING_THREAD, tokenizer.encode, texts, all_markers)
