"""llama-server, either started from PATH or running as an upstream.

Some builds misreport their build number, so their behaviour is observed and never inferred from it.
"""

import asyncio
import re
import shutil
import subprocess
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from endmark.backends.backend import EngineInfo
from endmark.backends.client import Json
from endmark.backends.engine import Biases, ChatNeeds, Engine, GenerationPath, RerankRoute, StopControls
from endmark.backends.errors import EngineError, RequestError
from endmark.backends.flags import server_flags
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.backends.retrieval import AnswerTokens, Array, ModelInput, RerankHead, log_odds, pool, require_finite
from endmark.backends.settings import EngineOptions, LaunchConfig
from endmark.backends.stream_assembly import STREAMED, assemble_reply
from endmark.backends.wordpiece import wordpiece_tokenizer
from endmark.checks.catalogue import ABOUT_SCORES
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve_patched
from endmark.contract.values import AppliedStops, ChatPrefix, SplitTokens
from endmark.engines.llama_cpp import profiles
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.errors import UsageError
from endmark.formats.gguf import keys
from endmark.models.retrievers import HeadSettings
from endmark.repair.diagnosis import diagnose

_PROGRAM = "llama-server"
_LONG_TEXT = 1 << 17
_PIECES_PER_CALL = 1 << 14
_STRONGEST_BIAS = -1000.0
_ANSWER_BIAS = 100
# Bounds the size of a reply that has a vector for every token.
_VECTORS_PER_CALL = 8192


def _printed_for(flag: str) -> bytes:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run([_PROGRAM, flag], capture_output=True, timeout=60).stdout
    return b""


class LlamaServer(Engine):
    scores_answer_tokens = True
    raw_vector_fields: ClassVar[Json] = {"embd_normalize": -1}
    running_usage_fields: ClassVar[Json] = {"timings_per_token": True}
    profiles: ClassVar[tuple[str, ...]] = tuple(profile.name for profile in profiles.PROFILES)
    """The profiles of the builds that this engine may be, newest first."""

    @staticmethod
    def is_installed() -> bool:
        return shutil.which(_PROGRAM) is not None

    @staticmethod
    def always_normalizes() -> bool:
        return b"--embd-normalize" not in _printed_for("--help")

    @staticmethod
    def has_gpu() -> bool:
        # A BLAS library is listed as a device too, with no memory.
        return re.search(rb"(?m)^ +\S+: .*\([1-9]\d* MiB, \d+ MiB free\)", _printed_for("--list-devices")) is not None

    @staticmethod
    def takes_flags() -> bool:
        """Whether it can be given `Launch.overrides` and the operator's own flags."""
        return True

    @staticmethod
    def job(launch: LaunchConfig, options: EngineOptions, scratch: Path, port: int, key: str) -> Json:
        """Returns what `child.py` needs to start the engine."""
        command = [shutil.which(_PROGRAM) or _PROGRAM, *server_flags(launch, options, port, scratch)]
        return {"command": command, "environment": {"LLAMA_API_KEY": key}}

    @cached_property
    def _tokenizing_a_long_text(self) -> asyncio.Lock:
        """Long texts go one at a time, because llama-server uses over 100 bytes per character, on one thread per
        request.
        """
        return asyncio.Lock()

    async def tokenize(self, texts: Sequence[str], parse_special: bool, add_special: bool = False) -> list[list[int]]:
        # /tokenize copies the ids in a mixed list to its output, so -1 can separate many texts in one call.
        content = [item for text in texts for item in (text, -1)]
        body = {"content": content, "parse_special": parse_special, "add_special": add_special}
        async with self._tokenizing_a_long_text if sum(map(len, texts)) > _LONG_TEXT else nullcontext():
            tokens: list[int] = (await self.client.call("/tokenize", body))["tokens"] if texts else []
        ends = [index for index, token in enumerate(tokens) if token == -1]
        return [tokens[start + 1 : end] for start, end in zip([-1, *ends], ends, strict=False)]

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.client.call("/detokenize", {"tokens": list(tokens)}))["content"])

    async def chat_text(self, body: Json) -> str:
        return str((await self.client.call("/apply-template", body | {"n": 1, "stream": False}))["prompt"])

    async def chat_ids(self, body: Json) -> list[int]:
        request = {"content": await self.chat_text(body), "add_special": True}
        return list((await self.client.call("/tokenize", request))["tokens"])

    async def token_pieces(self, tokens: Sequence[int]) -> list[Json]:
        # The reply takes far more memory than the ids, so each distinct token is requested only once.
        distinct, pieces = list(set(tokens)), dict[int, Json]()
        for start in range(0, len(distinct), _PIECES_PER_CALL):
            body = {"content": distinct[start : start + _PIECES_PER_CALL], "with_pieces": True}
            pieces |= {entry["id"]: entry for entry in (await self.client.call("/tokenize", body))["tokens"]}
        return [pieces[token] for token in tokens]

    def chat_path(self, needs: ChatNeeds) -> GenerationPath:
        if needs.requires_ids and needs.requires_chat_route:
            conflict = f"{needs.requires_ids} cannot be combined with {needs.requires_chat_route}"
            raise RequestError(f"{conflict}, because llama-server's chat route does not accept token ids")
        if needs.requires_chat_route or not (needs.requires_ids or needs.prefers_ids):
            return "pass-through"
        return "token-ids"

    def completion_path(self, fields: Json) -> GenerationPath:
        if fields.get("echo") and "logprobs" in fields:
            raise RequestError(
                "echo cannot be combined with logprobs, because the engine returns no logprobs for a prompt", "echo"
            )
        if fields.get("best_of", 1) not in (1, fields.get("n")):
            raise RequestError("best_of is not supported by llama-server", "best_of")
        if fields.get("suffix"):
            raise RequestError("suffix is not supported by llama-server; use /infill instead", "suffix")
        return "token-ids"

    def control_fields(self, controls: StopControls) -> Json:
        # Builds differ in whether `ignore_eos` or `logit_bias` overrides the engine's --ignore-eos, so send both.
        return {"ignore_eos": False, "logit_bias": controls.biases, "stop": controls.stop_strings}

    def biases_under_grammar(self, biases: Biases, grammar_field: str, bans_stops_by: str | None) -> Biases:
        # Some builds abort when every token that the grammar allows is banned.
        if bans_stops_by:
            raise RequestError(
                f"{bans_stops_by} cannot be combined with {grammar_field}, whose grammar needs a stop token to finish",
                grammar_field,
            )
        return [(key, _STRONGEST_BIAS if bias is False else max(bias, _STRONGEST_BIAS)) for key, bias in biases]

    def restrict_tools(self, allowed_tools: list[Json], mode: str) -> Json:
        # llama-server treats a `tool_choice` that names tools as "auto", so it must not see the other tools.
        return {"tools": allowed_tools, "tool_choice": mode}

    def max_input_tokens(self, is_causal: bool) -> int:
        # It rejects an input that fills a causal model's context exactly.
        return self.info.context - is_causal

    def replacement_tokenizer(self, resolved: ResolvedModel, parse_special: bool) -> HfTokenizer | None:
        return wordpiece_tokenizer(resolved, parse_special)

    async def vectors(self, inputs: Sequence[ModelInput], pooling: str) -> Array:
        if self.info.pools:
            return await super().vectors(inputs, pooling)
        call = partial(self._pooled_here, pooling)
        return np.concatenate(await self._pacing.in_calls(call, inputs, lambda each: len(each.ids), _VECTORS_PER_CALL))

    async def _pooled_here(self, pooling: str, inputs: Sequence[ModelInput]) -> Array:
        entries, vectors = await self._embed("/embedding", {"input": list(map(self._ids_to_send, inputs))}), []
        for entry in sorted(entries, key=lambda entry: entry["index"]):
            rows = require_finite(np.array(entry["embedding"], dtype=np.float32))
            vectors.append(pool(rows, pooling, inputs[entry["index"]].unpooled))
        return np.stack(vectors)

    def _ids_to_send(self, model_input: ModelInput) -> Sequence[int]:
        ids, start = model_input.ids, model_input.second_segment
        if start is None:
            return ids
        assert self.launch and self.launch.second_segment_offset
        return [*ids[:start], *(token + self.launch.second_segment_offset for token in ids[start:])]

    async def scores(self, inputs: Sequence[ModelInput], head: RerankHead | AnswerTokens) -> Array:
        if isinstance(head, RerankHead):
            return await super().scores(inputs, head)
        call = partial(self._answer_scores, head)
        return np.concatenate(await self._pacing.in_calls(call, inputs, lambda each: len(each.ids)))

    async def _answer_scores(self, answers: AnswerTokens, inputs: Sequence[ModelInput]) -> Array:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._probabilities(each.ids, answers)) for each in inputs]
        except* EngineError as failures:
            raise failures.exceptions[0] from None
        probabilities = np.array([task.result() for task in tasks])
        return log_odds(probabilities[:, :1], probabilities[:, 1:])

    async def _probabilities(self, ids: Sequence[int], answers: AnswerTokens) -> list[float]:
        body = {
            "prompt": ids,
            "n_predict": 1,
            "logit_bias": [[token, _ANSWER_BIAS] for token in answers],
            "samplers": ["temperature"],
            "temperature": 1,
            "n_probs": 2,
            "post_sampling_probs": True,
        }
        async with self.slot:
            reply = await self.client.call("/completion", body)
        probabilities = {entry["id"]: entry["prob"] for entry in reply["completion_probabilities"][0]["top_probs"]}
        return [probabilities.get(token, 0.0) for token in answers]

    def rerank_route(self, resolved: ResolvedModel) -> RerankRoute:
        needed, loaded = resolved.needed, resolve_patched(resolved, self.launch.overrides if self.launch else ())
        errors = diagnose(loaded, [self.info.profile]).errors
        ends_in_softmax = resolved.metadata.architecture in NEWEST.yes_no_heads and bool(needed.answers)
        return RerankRoute(
            output="probability" if ends_in_softmax else "final score" if needed.prompt else "logit",
            parses_special_tokens=bool(needed.prompt),
            fixed_head=HeadSettings(),
            errors=[error for error in errors if error.rule in ABOUT_SCORES],
        )

    def translate_sampling_fields(self, fields: Json) -> Json:
        wanted = fields.get("response_format", {})
        if not isinstance(wanted, dict) or (wanted.get("type") or "text") not in ("text", "json_object", "json_schema"):
            raise RequestError("response_format needs the type text, json_object or json_schema", "response_format")
        penalty = fields.get("repetition_penalty", 1)
        if penalty == 1 or "repeat_penalty" in fields:
            return fields
        # In transformers and vLLM the penalty covers the whole context.
        return {"repeat_penalty": penalty, "repeat_last_n": self.info.context} | fields

    def _split_by_choices(self, body: Json) -> Iterator[tuple[int, Json]]:
        """Splits a request whose `n` is too large for the engine.

        Yields each part with the index of its first choice.
        """
        wanted, at_once = body.get("n", 1), self.info.max_choices
        if wanted <= at_once:
            yield 0, body
            return
        for first in range(0, wanted, at_once):
            seed = {"seed": body["seed"] + first} if body.get("seed", -1) >= 0 else {}
            yield first, body | seed | {"n": min(at_once, wanted - first)}

    async def stream(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        generated, identity = 0, None
        for first, request in self._split_by_choices(body):
            async with aclosing(super().stream(path, request)) as events:
                async for event in events:
                    event["id"] = identity = identity or event.get("id")
                    for choice in event.get("choices") or ():
                        choice["index"] += first
                    if usage := event.get("usage"):  # llama-server reports the usage of each choice separately.
                        usage["completion_tokens"] = generated = generated + usage["completion_tokens"]
                        usage["total_tokens"] = usage["prompt_tokens"] + generated
                    yield event

    def can_stream_whole_reply(self, body: Json) -> bool:
        return not (body.get("logprobs") and body.get("tools"))

    async def complete_reply(self, path: str, body: Json, postprocess: Callable[[Json], Json]) -> Json:
        if self.can_stream_whole_reply(body):
            # A busy llama-server notices a disconnect only when it next writes, so use a stream here too.
            return await assemble_reply(self.stream(path, body | STREAMED), postprocess)
        reply, *others = [await self.client.call(path, request) for _, request in self._split_by_choices(body)]
        for other in others:
            first = len(reply["choices"])
            reply["choices"] += [choice | {"index": first + choice["index"]} for choice in other["choices"]]
            for count in "completion_tokens", "total_tokens":
                reply["usage"][count] += other["usage"]["completion_tokens"]
        return postprocess(reply)

    async def task_count(self) -> int:
        """Returns the number of running and queued tasks.

        The main loop answers this, so a stuck engine does not reply.
        """
        counts = re.findall(r"^llamacpp:requests_(?:processing|deferred) (\d+)", await self.client.metrics(), re.M)
        return sum(map(int, counts))

    async def seconds_for_a_token(self) -> float:
        started = time.monotonic()
        with suppress(EngineError):  # The request can fail if the token is an incomplete UTF-8 character.
            await self.client.call("/completion", {"prompt": [0], "n_predict": 1})
        return time.monotonic() - started

    async def inspect(self, resolved: ResolvedModel, model_entry: Json) -> EngineInfo:
        props, special_tokens = await self.client.call("/props"), resolved.needed.turn_tokens
        profile = await self._nearest_profile(resolved)
        prefix, suffix = await self.added_special_tokens()
        encoded = await self.tokenize(list(map(resolved.vocabulary.text, special_tokens)), parse_special=True)
        split = frozenset(token for token, ids in zip(special_tokens, encoded, strict=True) if token not in ids)
        observed = {
            "prefix": prefix,
            "prefix.chat": ChatPrefix(adds=prefix, strips=prefix or await self._stripped_anyway(resolved)),
            "suffix": suffix,
            "stop": AppliedStops(await self._stops(resolved) if resolved.generates else ()),
            "special_tokens": SplitTokens(by_type=split.__contains__),
        }
        applied = resolved.view(profile, self.launch.overrides if self.launch else ()).applied.updated(observed)
        pools, can_skip_normalization = await self._vectors(resolved)
        number = re.match(r"b(\d{2,})", str(props.get("build_info")))
        return EngineInfo(
            name=f"llama.cpp {number[0]}" if number else "llama.cpp",
            model=model_entry["id"],
            context=props["default_generation_settings"]["n_ctx"],
            applied=applied,
            profile=profile,
            slots=props.get("total_slots"),
            max_choices=props["total_slots"] if resolved.generates and await self._gives_several_answers() else 1,
            model_entry={"meta": model_entry["meta"]} if model_entry.get("meta") else {},
            pools=pools,
            can_skip_normalization=can_skip_normalization,
            props=props,
        )

    async def _gives_several_answers(self) -> bool:
        with suppress(EngineError):
            return isinstance(await self.client.call("/completion", {"prompt": [0], "n_predict": 1, "n_cmpl": 2}), list)
        return False

    async def _stops(self, resolved: ResolvedModel) -> tuple[int, ...]:
        """Finds the engine's stop tokens, by forcing each id that any build stops on or that `ignore_eos` bans in this
        one.
        """
        banned, start = set(), {"prompt": [0], "n_predict": 1, "temperature": 0}
        with suppress(EngineError):
            reply = await self.client.call("/completion", start | {"ignore_eos": True})
            banned = {entry["token"] for entry in reply["generation_settings"]["logit_bias"]}
        possible = (resolved.view(profile).applied.stop for profile in self.profiles)
        stops = []
        for token in sorted(
            banned.union(resolved.needed.stop, *resolved.needed.stops.alternatives.values(), *possible)
        ):
            with suppress(EngineError):  # An incomplete UTF-8 character can fail the request; it is not a stop token.
                body = start | {"ignore_eos": False, "logit_bias": [[token, 1000]]}
                stops += [token] if (await self.client.call("/completion", body))["stop_type"] == "eos" else []
        return tuple(stops)

    async def _nearest_profile(self, resolved: ResolvedModel) -> str:
        """Finds the build's profile from the token count of a reranker's pair. All else is observed directly."""
        if resolved.kind == "reranker":
            with suppress(EngineError):
                (letter,) = await self.tokenize(["a"], parse_special=False)
                reply = await self.client.call("/v1/rerank", {"query": "a", "documents": ["a"]})
                length = reply["usage"]["total_tokens"] - 2 * len(letter) + 2
                for profile in self.profiles:
                    pair = resolved.view(profile, self.launch.overrides if self.launch else ()).applied.pair
                    if pair and len(pair) == length:
                        return profile
        return self.profiles[0]

    async def _stripped_anyway(self, resolved: ResolvedModel) -> tuple[int, ...]:
        """Returns the BOS if the engine strips it from a rendered chat without adding one, as old builds do."""
        bos = resolved.metadata.token(keys.BOS)
        if bos is not None and resolved.turns.opening[:1] == (bos,):
            with suppress(EngineError):
                rendered = await self.client.call("/apply-template", {"messages": [{"role": "user", "content": "a"}]})
                return () if rendered["prompt"].startswith(resolved.vocabulary.text(bos)) else (bos,)
        return ()

    async def _vectors(self, resolved: ResolvedModel) -> tuple[bool, bool]:
        """Returns whether the engine pools, and whether it can return vectors that are not normalized."""
        if self.launch or resolved.kind != "embedding":
            return not self.launch or self.launch.pooling != "none", True
        try:
            (entry,) = await self.client.call("/embedding", {"input": [[0, 0]], **self.raw_vector_fields})
        except EngineError as error:
            raise UsageError(f"--upstream does not return embeddings: {error}") from error
        pools = len(entry["embedding"]) == 1
        return pools, not pools or abs(sum(value * value for value in entry["embedding"][0]) - 1) > 2e-4
