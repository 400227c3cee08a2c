"""llama-server: one on PATH that we start, or an upstream. Some builds misstate their number, so it is never used."""

import asyncio
import re
import shutil
import subprocess
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from endmark.backends.client import EngineError, Json
from endmark.backends.engine import Controls, Engine, Survey
from endmark.backends.flags import server_flags
from endmark.backends.merging import whole_reply
from endmark.backends.settings import EngineOptions, Launch
from endmark.checks.model import ResolvedModel
from endmark.engines.llama_cpp import profiles
from endmark.errors import UsageError
from endmark.formats.gguf import keys

_PROGRAM = "llama-server"
_LONG_TEXT = 1 << 17


class LlamaServer(Engine):
    has_native_routes = True
    raw_vector_fields: ClassVar[Json] = {"embd_normalize": -1}
    running_usage_fields: ClassVar[Json] = {"timings_per_token": True}
    profiles: ClassVar[tuple[str, ...]] = tuple(profile.name for profile in profiles.PROFILES)
    """The builds that it may be, the newest first."""
    short_inputs_at_once: ClassVar[int] = 16
    """A build with BLAS converts all its weights for each batch, so it is slow on a few sentences at a time."""

    @staticmethod
    def is_installed() -> bool:
        return shutil.which(_PROGRAM) is not None

    @staticmethod
    def always_normalizes() -> bool:
        with suppress(OSError, subprocess.TimeoutExpired):
            usage = subprocess.run([_PROGRAM, "--help"], capture_output=True, timeout=60).stdout
            return b"--embd-normalize" not in usage
        return True

    @staticmethod
    def takes_flags() -> bool:
        """Whether it can be given `Launch.overrides` and the operator's own flags."""
        return True

    @staticmethod
    def job(launch: Launch, options: EngineOptions, scratch: Path, port: int, key: str) -> Json:
        """What `child.py` needs to start it."""
        command = [shutil.which(_PROGRAM) or _PROGRAM, *server_flags(launch, options, port, scratch)]
        return {"command": command, "environment": {"LLAMA_API_KEY": key}}

    @cached_property
    def _tokenizing_a_long_text(self) -> asyncio.Lock:
        """It takes over a hundred bytes for each character, on as many threads as it gets requests."""
        return asyncio.Lock()

    async def tokenize(self, texts: Sequence[str], parse_special: bool, add_special: bool = False) -> list[list[int]]:
        # It passes ids in a mixed list through, so one call serves for many texts.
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

    def control_fields(self, controls: Controls) -> Json:
        # Both are always sent, as builds differ in which of them lifts an engine's own --ignore-eos.
        return {"ignore_eos": False, "logit_bias": controls.biases, "stop": controls.stop_strings}

    def respelled(self, fields: Json) -> Json:
        penalty = fields.get("repetition_penalty", 1)
        if penalty == 1 or "repeat_penalty" in fields:
            return fields
        # In transformers and vLLM the penalty covers the whole context.
        return {"repeat_penalty": penalty, "repeat_last_n": self.survey.context} | fields

    def _rounds(self, body: Json) -> Iterator[tuple[int, Json]]:
        """Requests for as many answers as it gives at once, each with the number of its first answer."""
        wanted, at_once = body.get("n", 1), self.survey.answers_at_once
        if wanted <= at_once:
            yield 0, body
            return
        for first in range(0, wanted, at_once):
            seed = {"seed": body["seed"] + first} if body.get("seed", -1) >= 0 else {}
            yield first, body | seed | {"n": min(at_once, wanted - first)}

    async def stream(self, path: str, body: Json) -> AsyncGenerator[Json, None]:
        generated, identity = 0, None
        for first, request in self._rounds(body):
            async with aclosing(super().stream(path, request)) as events:
                async for event in events:
                    event["id"] = identity = identity or event.get("id")
                    for choice in event.get("choices") or ():
                        choice["index"] += first
                    if usage := event.get("usage"):  # It counts each of several answers by itself.
                        usage["completion_tokens"] = generated = generated + usage["completion_tokens"]
                        usage["total_tokens"] = usage["prompt_tokens"] + generated
                    yield event

    async def whole(self, path: str, body: Json, tidied: Callable[[Json], Json]) -> Json:
        if not (body.get("logprobs") and body.get("tools")):
            # When busy, it notices a hang-up only as it next writes, so a whole reply is streamed too.
            streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
            return await whole_reply(self.stream(path, streamed), tidied)
        # It refuses to stream these.
        reply, *others = [await self.client.call(path, request) for _, request in self._rounds(body)]
        for other in others:
            first = len(reply["choices"])
            reply["choices"] += [choice | {"index": first + choice["index"]} for choice in other["choices"]]
            for count in "completion_tokens", "total_tokens":
                reply["usage"][count] += other["usage"]["completion_tokens"]
        return tidied(reply)

    async def task_count(self) -> int:
        """The tasks that it is working on or has queued. The answer comes from the loop that does that work."""
        counts = re.findall(r"^llamacpp:requests_(?:processing|deferred) (\d+)", await self.client.metrics(), re.M)
        return sum(map(int, counts))

    async def seconds_for_a_token(self) -> float:
        started = time.monotonic()
        with suppress(EngineError):  # A token that is no whole character can fail the reply.
            await self.client.call("/completion", {"prompt": [0], "n_predict": 1})
        return time.monotonic() - started

    async def surveyed(self, resolved: ResolvedModel, listed: Json) -> Survey:
        props, markers = await self.client.call("/props"), resolved.needed.markers
        profile = await self._nearest_profile(resolved)
        prefix, suffix = await self.wrapping()
        encoded = await self.tokenize(list(map(resolved.vocabulary.text, markers)), parse_special=True)
        split = frozenset(token for token, ids in zip(markers, encoded, strict=True) if token not in ids)
        applied = replace(
            resolved.view(profile, self.launch.overrides if self.launch else ()).applied,
            prefix=prefix,
            suffix=suffix,
            stop=await self._stops(resolved) if resolved.generates else (),
            by_chance=frozenset(),
            chat_adds=prefix,
            chat_strips=prefix or await self._stripped_anyway(resolved),
            splits=split.__contains__,
        )
        pools, keeps_lengths = await self._vectors(resolved)
        number = re.match(r"b(\d{2,})", str(props.get("build_info")))
        return Survey(
            name=f"llama.cpp {number[0]}" if number else "llama.cpp",
            model=listed["id"],
            context=props["default_generation_settings"]["n_ctx"],
            applied=applied,
            profile=profile,
            slots=props.get("total_slots"),
            answers_at_once=props["total_slots"] if resolved.generates and await self._gives_several_answers() else 1,
            listed={"meta": listed["meta"]} if listed.get("meta") else {},
            pools=pools,
            keeps_lengths=keeps_lengths,
            props=props,
        )

    async def _gives_several_answers(self) -> bool:
        with suppress(EngineError):
            return isinstance(await self.client.call("/completion", {"prompt": [0], "n_predict": 1, "n_cmpl": 2}), list)
        return False

    async def _stops(self, resolved: ResolvedModel) -> tuple[int, ...]:
        """Makes the model choose each id that any build stops on, or that `ignore_eos` bans in this one."""
        banned, start = set(), {"prompt": [0], "n_predict": 1, "temperature": 0}
        with suppress(EngineError):
            reply = await self.client.call("/completion", start | {"ignore_eos": True})
            banned = {entry["token"] for entry in reply["generation_settings"]["logit_bias"]}
        possible = (resolved.view(profile).applied.stop for profile in self.profiles)
        stops = []
        for token in sorted(banned.union(resolved.needed.stop, *resolved.needed.alternatives.values(), *possible)):
            with suppress(EngineError):  # A token that is no whole character can fail the reply, and is no stop.
                body = start | {"ignore_eos": False, "logit_bias": [[token, 1000]]}
                stops += [token] if (await self.client.call("/completion", body))["stop_type"] == "eos" else []
        return tuple(stops)

    async def _nearest_profile(self, resolved: ResolvedModel) -> str:
        """Builds differ in how they lay out a pair, which shows in its length. All else is observed directly."""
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
        """Old builds take a template's BOS away though they add none."""
        bos = resolved.metadata.token(keys.BOS)
        if bos is not None and resolved.turns.opening[:1] == (bos,):
            with suppress(EngineError):
                rendered = await self.client.call("/apply-template", {"messages": [{"role": "user", "content": "a"}]})
                return () if rendered["prompt"].startswith(resolved.vocabulary.text(bos)) else (bos,)
        return ()

    async def _vectors(self, resolved: ResolvedModel) -> tuple[bool, bool]:
        """Whether it pools, and whether it leaves a vector its own length."""
        if self.launch or resolved.kind != "embedding":
            return not self.launch or self.launch.pooling != "none", True
        try:
            (entry,) = await self.client.call("/embedding", {"input": [[0, 0]], **self.raw_vector_fields})
        except EngineError as error:
            raise UsageError(f"--upstream gives no vectors: {error}") from error
        pools = len(entry["embedding"]) == 1
        return pools, not pools or abs(sum(value * value for value in entry["embedding"][0]) - 1) > 2e-4
