"""vLLM, which is only ever an upstream."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from endmark.backends.client import EngineError, Json
from endmark.backends.engine import Controls, Engine, Survey
from endmark.checks.model import ResolvedModel
from endmark.engines import vllm
from endmark.engines.llama_cpp import profiles

_BAN = -100
_CHAT_FIELDS = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)


class Vllm(Engine):
    takes_stop_controls = True
    reads_source = True
    running_usage_fields: ClassVar[Json] = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    raw_score_fields: ClassVar[Json] = {"use_activation": False}

    @staticmethod
    def is_listed_by(entry: Json) -> bool:
        return entry.get("owned_by") == "vllm"

    async def surveyed(self, resolved: ResolvedModel, listed: Json) -> Survey:
        view = resolved.view(vllm.PROFILE.name)
        # It does not say where it stops, so whatever any engine takes for an end may be one.
        possible = {token for other in profiles.PROFILES for token in resolved.view(other.name).applied.stop}
        applied = replace(
            view.applied,
            stop=tuple(sorted(possible.union(view.applied.stop))),
            by_chance=frozenset(possible.difference(view.applied.stop)),
            unknown={"pooling": view.unknown} if view.unknown else view.applied.unknown,
        )
        context = listed["max_model_len"]
        return Survey(
            name=view.name,
            model=listed["id"],
            context=context,
            applied=applied,
            profile=view.name,
            listed={"max_model_len": context},
        )

    async def tokenize(self, texts: Sequence[str], parse_special: bool, add_special: bool = False) -> list[list[int]]:
        bodies = ({"prompt": text, "add_special_tokens": add_special} for text in texts)
        return [(await self.client.call("/tokenize", body))["tokens"] for body in bodies]

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.client.call("/detokenize", {"tokens": list(tokens)}))["prompt"])

    async def chat_text(self, body: Json) -> str:
        return await self.detokenize(await self.chat_ids(body))

    async def chat_ids(self, body: Json) -> list[int]:
        reply = await self.client.call("/tokenize", {name: body[name] for name in _CHAT_FIELDS if name in body})
        return list(reply["tokens"])

    def control_fields(self, controls: Controls) -> Json:
        if any(isinstance(key, str) for key, _ in controls.biases):
            raise EngineError(400, "logit_bias takes only token ids in front of vLLM", "logit_bias")
        fields = {
            "model": self.survey.model,
            "ignore_eos": controls.bans_ends,
            "min_tokens": controls.min_tokens,
            "logit_bias": {str(key): _BAN if bias is False else bias for key, bias in controls.biases},
            "stop": controls.stop_strings,
            "stop_token_ids": sorted(controls.stop_ids),
        }
        fields |= {"skip_special_tokens": False} if controls.stops_on_special_text else {}
        return fields | ({"add_special_tokens": True} if controls.adds_prefix else {})
