"""Asks a server for its next-token distributions, early and late in a long text, by whichever route gives them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from endmark.backends.client import Client, Json
from endmark.backends.errors import EngineError
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.checks.model import ResolvedModel
from endmark.contract.hyperparameters import CONTEXT, SLIDING_WINDOW
from endmark.errors import SourceError
from endmark.proof.chats import PINNED_VARIABLES
from endmark.proof.long_text import long_text
from endmark.proof.outcome import MALFORMED, Unobservable
from endmark.proof.tokens import readable_pieces, source_chat_ids

_TOP = 20  # vLLM and Ollama give no more.
_PLACES = 24
_LEAST_PLACES = 6
_USUAL_LENGTH, _LONGEST, _PAST_THE_WINDOW = 640, 2040, 256
_EARLY = range(3, 3 + 2 * _PLACES, 2)


class Distributions(NamedTuple):
    ids: list[int]
    after: dict[int, dict[int, float]]
    """By the number of `ids` that the model has read: the log-probabilities of its likeliest next tokens."""


class NextTokens:
    def __init__(self, client: Client, name: str, resolved: ResolvedModel, tokenizer: HfTokenizer) -> None:
        self._client, self._name, self._resolved, self._tokenizer = client, name, resolved, tokenizer

    async def early_and_late(self, context: int | None) -> tuple[Distributions, Distributions]:
        length = self._length(context)
        if length < 2 * _EARLY[-1]:
            raise Unobservable(f"it needs a context of at least {2 * _EARLY[-1] + 8} tokens")
        routes: list[Callable[[int], Awaitable[tuple[Distributions, Distributions]]]] = [
            partial(self._by_ids, self._by_openai),
            partial(self._by_ids, self._by_completion),
            self._by_chats,
        ]
        for route in routes:
            with suppress(EngineError, SourceError, *MALFORMED):
                early, late = await route(length)
                if min(len(early.after), len(late.after)) >= _LEAST_PLACES:
                    return early, late
        raise Unobservable(
            "the server gives no top_logprobs for a long prompt of ids, or for a chat that it reads right"
        )

    def _length(self, context: int | None) -> int:
        """Past the sliding window, if that is short enough."""
        hyperparameters = self._resolved.needed.hyperparameters
        window = hyperparameters.get(SLIDING_WINDOW) or 0
        past_window = window + _PAST_THE_WINDOW if window + _PAST_THE_WINDOW <= _LONGEST else 0
        contexts = (each - 8 for each in (context, hyperparameters.get(CONTEXT)) if each)
        return int(min([max(_USUAL_LENGTH, past_window), *contexts]))

    async def _ask(self, path: str, body: Json, prompt_length: int) -> Json:
        """The reply's `logprobs`, if the model read a prompt of this length."""
        reply = await self._client.call(path, {"model": self._name, "temperature": 0, **body})
        if reply["usage"]["prompt_tokens"] != prompt_length:
            raise ValueError
        return dict(reply["choices"][0]["logprobs"] or {})

    async def _by_openai(self, ids: list[int]) -> Json:
        body = {"prompt": ids, "max_tokens": 1, "logprobs": _TOP, "return_tokens_as_token_ids": True}
        logprobs = await self._ask("/v1/completions", body, len(ids))
        return dict(next(iter(logprobs.get("content") or logprobs.get("top_logprobs") or ()), {}))

    async def _by_completion(self, ids: list[int]) -> Json:
        """Older builds of llama-server take ids only on this route of their own."""
        reply = await self._client.call(
            "/completion", {"prompt": ids, "n_predict": 1, "n_probs": _TOP, "temperature": 0}
        )
        if reply["tokens_evaluated"] != len(ids):
            raise ValueError
        return dict(next(iter(reply.get("completion_probabilities") or ()), {}))

    async def _by_ids(
        self, ask: Callable[[list[int]], Awaitable[Json]], length: int
    ) -> tuple[Distributions, Distributions]:
        ids = [*self._resolved.needed.prefix, *self._tokenizer.encode([long_text(length)])[0]][:length]
        late = range(len(ids), len(ids) // 4, -max(1, 3 * len(ids) // (4 * _PLACES)))[:_PLACES]
        found = Distributions(ids, {}), Distributions(ids, {})
        for distributions, counts in zip(found, (_EARLY, reversed(late)), strict=True):
            # A server's context may end before the text does.
            with suppress(EngineError, ValueError):
                for count in counts:
                    # llama-server gives none where the next token is only a part of a character.
                    if top := self._top(await ask(ids[:count])):
                        distributions.after[count] = top
        return found

    async def _by_chats(self, length: int) -> tuple[Distributions, Distributions]:
        """The distributions along the model's own answers, to a short message and to a long one."""
        return await self._along_an_answer(1), await self._along_an_answer(length // 2)

    async def _along_an_answer(self, words: int) -> Distributions:
        messages = [{"role": "user", "content": f"{long_text(words)} Go on with this story."}]
        chat = {"messages": messages, "chat_template_kwargs": PINNED_VARIABLES}
        ids, after = source_chat_ids(self._resolved, self._tokenizer, chat), {}
        body = chat | {"max_tokens": _PLACES, "logprobs": True, "top_logprobs": _TOP}
        for entry in (await self._ask("/v1/chat/completions", body, len(ids)))["content"]:
            if (chosen := self._id_of(entry)) is None:
                break
            after[len(ids)] = self._top(entry)
            ids.append(chosen)
        return Distributions(ids, {count: top for count, top in after.items() if top})

    def _top(self, entry: Json) -> dict[int, float]:
        """Of an entry in the form of a chat reply, or in that of a completion, which maps texts to numbers."""
        entries = entry.get("top_logprobs")
        if not isinstance(entries, list):
            entries = [{"token": text, "logprob": logprob} for text, logprob in entry.items()]
        found = ((self._id_of(each), each["logprob"]) for each in entries)
        return {token: float(logprob) for token, logprob in found if token is not None and logprob is not None}

    def _id_of(self, entry: Json) -> int | None:
        text = str(entry["token"])
        if "id" in entry or text.startswith("token_id:"):
            return int(entry.get("id", text.removeprefix("token_id:")))
        return self._ids_by_text.get(text)

    @cached_property
    def _ids_by_text(self) -> dict[str, int | None]:
        """None for a text that several tokens have."""
        ids: dict[str, int | None] = {}
        for token, text in readable_pieces(self._resolved, range(len(self._resolved.vocabulary))).items():
            ids[text] = None if text in ids else token
        return ids
