"""vLLM, which endmark uses only as an upstream.

vLLM takes its tokenizer, pooling and head from Hugging Face files, not from the GGUF's keys. Its OpenAI routes support
`min_tokens` and `stop_token_ids`, so every request is passed through.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from endmark.backends.backend import EngineInfo
from endmark.backends.client import Json
from endmark.backends.engine import ChatNeeds, Engine, Feature, GenerationPath, RerankRoute, StopControls
from endmark.backends.errors import EngineError
from endmark.backends.retrieval import Layer
from endmark.checks.model import ResolvedModel
from endmark.contract.values import AppliedStops, ChatPrefix, Known, Unknown
from endmark.engines import vllm
from endmark.engines.llama_cpp import profiles

_BAN = -100
_CHAT_FIELDS = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)


class Vllm(Engine):
    unsupported: ClassVar[Mapping[Feature, tuple[str, str | None, int]]] = {
        "/completion": ("/completion is llama-server's route; with this engine use /v1/completions", None, 400),
        "/infill": ("/infill is llama-server's route, which this engine lacks", None, 501),
        "multimodal_data": (
            "multimodal_data needs llama-server; with this engine, send media in a chat",
            "prompt",
            400,
        ),
        "verify": ("the engine does not read the GGUF's metadata; use `probe`", None, 501),
    }
    running_usage_fields: ClassVar[Json] = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    raw_score_fields: ClassVar[Json] = {"use_activation": False}

    @staticmethod
    def is_listed_by(entry: Json) -> bool:
        return entry.get("owned_by") == "vllm"

    async def inspect(self, resolved: ResolvedModel, model_entry: Json) -> EngineInfo:
        view = resolved.view(vllm.PROFILE.name)
        # vLLM does not report its stop tokens, so any token that another engine stops on may be one.
        possible = {token for other in profiles.PROFILES for token in resolved.view(other.name).applied.stop}
        stops = AppliedStops(
            ids=tuple(sorted(possible.union(view.applied.stop))),
            by_chance=frozenset(possible.difference(view.applied.stop)),
        )
        # It adds nothing to what the chat template writes, and pools a prompt's tokens with the rest.
        applied = view.applied.updated({"stop": stops, "prefix.chat": ChatPrefix(), "pooling.prompt": True})
        if resolved.source is None:
            # Without the source, assume that it adds no BOS or EOS, so that the server sees to them.
            assumed = Unknown("there is no source model", assumed=Known(()))
            applied = applied.updated(dict.fromkeys(("prefix", "suffix"), assumed))
        context = model_entry["max_model_len"]
        return EngineInfo(
            name=view.name,
            model=model_entry["id"],
            context=context,
            applied=applied,
            profile=view.name,
            model_entry={"max_model_len": context},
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

    def chat_path(self, needs: ChatNeeds) -> GenerationPath:
        return "pass-through"

    def completion_path(self, fields: Json) -> GenerationPath:
        return "pass-through"

    def can_stream_whole_reply(self, body: Json) -> bool:
        return not any(map(body.get, ("return_token_ids", "prompt_logprobs")))

    def truncates_prompt(self, fields: Json) -> bool:
        return bool(fields.get("truncate_prompt_tokens"))

    def layers_left_to_apply(self, layers: list[Layer]) -> list[Layer]:
        return []

    def rerank_route(self, resolved: ResolvedModel) -> RerankRoute:
        return RerankRoute(output="final score", parses_special_tokens=True)

    def control_fields(self, controls: StopControls) -> Json:
        if any(isinstance(key, str) for key, _ in controls.biases):
            raise EngineError(400, "logit_bias accepts only token ids when the engine is vLLM", "logit_bias")
        # A stop string that is exactly one special token is sent as its id.
        special = controls.special_token_ids
        named = {special[text] for text in controls.stop_strings if text in special}
        strings = [text for text in controls.stop_strings if text not in special]
        fields = {
            "model": self.info.model,
            "ignore_eos": bool(controls.banned_ids),
            "min_tokens": controls.min_tokens,
            "logit_bias": {str(key): _BAN if bias is False else bias for key, bias in controls.biases},
            "stop": strings,
            "stop_token_ids": sorted((controls.stop_ids | named) - controls.banned_ids),
        }
        fields |= {"skip_special_tokens": False} if any(map(controls.contains_special_token, strings)) else {}
        return fields | ({"add_special_tokens": True} if controls.adds_prefix else {})
