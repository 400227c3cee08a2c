"""Probes how a server handles BOS and stop tokens.

No probe uses a grammar, which aborts some builds when tokens are banned.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from endmark.backends.client import Json
from endmark.backends.errors import EngineError
from endmark.contract.compare import compare
from endmark.contract.values import AppliedContract, AppliedStops
from endmark.contract.vocabulary import TokenType
from endmark.engines.registry import DEFAULT
from endmark.proof.outcome import Unobservable
from endmark.proof.probe_base import Check, Feature, Probe, Verdict
from endmark.proof.stopping import QUESTIONS
from endmark.text import excerpt

_ANSWER_TOKENS = 64
_MOST_IDS = 16
_FEW = 4


class ProbeReply(NamedTuple):
    text: str
    stopped: bool
    length: int
    prompt_count: int


class GenerationProbe(Probe):
    _question = QUESTIONS[0]
    _answers: dict[str, ProbeReply]
    _natural: ProbeReply
    _bias: Callable[[int], Any] | None = None

    def checks(self) -> dict[str, Check]:
        return {
            "answers-stop": self._answers_stop,
            "stop-ids": self._stop_ids,
            "ignore-eos": self._ignore_eos,
            "min-tokens": self._min_tokens,
            "stop-token-ids": self._stop_token_ids,
            "special-stop-string": self._special_stop_string,
            "one-bos": self._one_bos,
            "user-text-stays-text": self._user_text,
            "token-id-prompt": self._id_prompt,
        }

    async def prepare(self) -> None:
        if self._known_model and not self._known_model.generates:
            raise Unobservable(f"the model's kind is {self._known_model.kind}")
        self._answers = {question: await self._chat(_ANSWER_TOKENS, question) for question in QUESTIONS}
        # The other checks build on an answer that ends by itself, if there is one.
        self._question = max(QUESTIONS, key=lambda question: self._answers[question].stopped)
        self._natural = self._answers[self._question]
        if self._known_model is None:
            return
        # Servers take logit_bias as an object, as a list of pairs, or not at all.
        tokens = self._known_model.vocabulary.tokens
        word = next((t for t in reversed(range(len(tokens))) if tokens[t].isalpha() and len(tokens[t]) > 3), None)
        spellings: list[Callable[[int], Any]] = [lambda token: {str(token): 100}, lambda token: [[token, 100]]]
        for spelling in spellings:
            with suppress(EngineError):
                if word and tokens[word].decode() in (await self._chat(2, logit_bias=spelling(word))).text:
                    self._bias = spelling
                    return

    async def _call(self, path: str, body: Json) -> ProbeReply:
        reply = await self.client.call(path, {"model": self.name, "temperature": 0} | body)
        choice, usage = reply["choices"][0], reply["usage"]
        message = choice.get("message") or {"content": choice["text"]}
        text = "".join(message.get(field) or "" for field in ("reasoning_content", "content"))
        return ProbeReply(
            text, choice["finish_reason"] == "stop", int(usage["completion_tokens"]), int(usage["prompt_tokens"])
        )

    async def _chat(self, limit: int, content: str | None = None, **fields: Any) -> ProbeReply:
        messages = [{"role": "user", "content": content or self._question}]
        return await self._call("/v1/chat/completions", {"messages": messages, "max_tokens": limit, **fields})

    async def _forced(self, token: int, limit: int, **fields: Any) -> ProbeReply:
        if self._bias is None:
            raise Unobservable("the server ignores logit_bias, so the model cannot be forced to generate a token")
        return await self._chat(limit, logit_bias=self._bias(token), **fields)

    def _all_stop_ids(self) -> list[int]:
        """The model's stop tokens, and those that an engine may stop on as well."""
        return sorted({*self.resolved.needed.stop, *self.resolved.view(DEFAULT).applied.stop})[:_MOST_IDS]

    def _other_control_token(self) -> int:
        """Returns a CONTROL token that is neither BOS nor a stop token."""
        vocabulary, taken = self.resolved.vocabulary, {*self._all_stop_ids(), *self.resolved.needed.prefix}
        tokens = (*self.resolved.turns.delimiters, *vocabulary.matched_whole.values())
        for token in tokens:
            if vocabulary.type(token) == TokenType.CONTROL and token not in taken:
                return token
        raise Unobservable("the model has no CONTROL token other than BOS and its stop tokens")

    async def _answers_stop(self) -> Verdict:
        replies = list(self._answers.values())
        stops = (
            [self._known_model.vocabulary.text(token) for token in self._known_model.needed.stop]
            if self._known_model
            else []
        )
        for reply in replies:
            if any(end in reply.text for end in stops) or re.search(r"<\|\w+\|>", reply.text):
                return False, f'an answer contains a special token: "{excerpt(reply.text)}"'
        stopped = sum(reply.stopped for reply in replies)
        if not stopped and self._known_model and (self._known_model.turns.mid_turn or self._known_model.kind == "base"):
            raise Unobservable(f"a reasoning or base model may need more than {_ANSWER_TOKENS} tokens")
        return stopped > 0, f"{stopped} of {len(replies)} short answers end within {_ANSWER_TOKENS} tokens"

    async def _stop_ids(self) -> Verdict:
        needed, describe = self.resolved.needed, self.resolved.vocabulary.describe_all
        if not (stop := needed.stop[:_MOST_IDS]):
            raise Unobservable("no stop token is known for this model")
        tried = sorted(set(stop).union(*needed.stops.alternatives.values()))
        stopped = [token for token in tried if (await self._forced(token, _FEW)).stopped]
        seen = AppliedContract({"stop": AppliedStops(tuple(stopped))})
        passed = [token for token in compare(needed, seen).tokens("stop", "missing") if token in stop]
        return not passed, f"does not stop on {describe(passed)}" if passed else f"stops on {describe(stop)}"

    async def _suppresses_stops(self, field: str, fields: Callable[[int], Json]) -> Verdict:
        """`fields` returns the request fields that must yield at least a given number of tokens."""
        wanted = self._natural.length + _FEW
        if self._natural.stopped and (count := (await self._chat(wanted + 1, **fields(wanted))).length) < wanted:
            return Feature(False, f"{field} is silently ignored: the answer has {count} tokens, not {wanted}")
        stops, describe = self._all_stop_ids(), self.resolved.vocabulary.describe_all
        early = [token for token in stops if (await self._forced(token, _FEW + 1, **fields(_FEW))).length < _FEW]
        return not early, f"still stops on {describe(early)}" if early else f"suppresses {describe(stops)}"

    async def _ignore_eos(self) -> Verdict:
        return await self._suppresses_stops("ignore_eos", lambda _: {"ignore_eos": True})

    async def _min_tokens(self) -> Verdict:
        return await self._suppresses_stops("min_tokens", lambda count: {"min_tokens": count})

    async def _stop_token_ids(self) -> Verdict:
        words = self._natural.text.split()[1:-1][:_FEW]
        ids = self.resolved.vocabulary.find_all(space + word for word in words for space in "Ġ▁")
        if not ids:
            raise Unobservable("no word of the answer is one token")
        reply = await self._chat(_ANSWER_TOKENS, stop_token_ids=ids)
        holds = reply.stopped and len(reply.text.split()) <= _FEW + 1 and reply.length < self._natural.length
        return Feature(holds, "ends the answer on a given id" if holds else "stop_token_ids is silently ignored")

    async def _special_stop_string(self) -> Verdict:
        token = self._other_control_token()
        reply = await self._forced(token, _FEW, stop=[self.resolved.vocabulary.text(token)])
        verb = "ends" if reply.stopped else "does not end"
        return Feature(reply.stopped, f"the stop string {self.resolved.vocabulary.describe(token)} {verb} the answer")

    async def _one_bos(self) -> Verdict:
        prefix, text = self.resolved.needed.prefix, self.resolved.vocabulary.text
        special = text(self._other_control_token())
        prompts = dict.fromkeys([special, "".join(map(text, prefix)) + special])
        counts = [(await self._call("/v1/completions", {"prompt": p, "max_tokens": 1})).prompt_count for p in prompts]
        if min(counts) > len(prefix) + _FEW:
            raise Unobservable("the server wraps a raw prompt in a chat template, or does not parse its special tokens")
        added = " and, if the prompt already starts with BOS, ".join(str(count - 1) for count in counts)
        verdict = (
            set(counts) == {len(prefix) + 1},
            f"special tokens around a prompt: {added}; the model needs {len(prefix)}",
        )
        # Few servers notice a BOS that the prompt already has.
        return Feature(*verdict) if counts[0] == len(prefix) + 1 else verdict

    async def _user_text(self) -> Verdict:
        token = self._other_control_token()
        with_special = await self._chat(1, self._question + self.resolved.vocabulary.text(token) * _FEW)
        extra = with_special.prompt_count - self._natural.prompt_count
        if extra < _FEW:
            raise Unobservable("usage does not count the whole prompt")
        described = self.resolved.vocabulary.describe(token)
        return Feature(extra >= 2 * _FEW, f"{_FEW} times {described} in a message make {extra} tokens")

    async def _id_prompt(self) -> Verdict:
        try:
            count = (await self._call("/v1/completions", {"prompt": [100, 101, 102], "max_tokens": 1})).prompt_count
        except EngineError as error:
            return Feature(False, f"a prompt of ids is refused: {excerpt(str(error), 200)}")
        return Feature(count == 3, f"a prompt of 3 ids reaches the model as {count} tokens")
