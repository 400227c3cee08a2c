"""Carries out the plan for a generation request."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from endmark.backends.errors import EngineError, RequestError
from endmark.backends.stream_assembly import STREAMED
from endmark.serve.encoding import PromptEncoder
from endmark.serve.generate.dialects.dialect import Dialect
from endmark.serve.generate.from_token_ids import Step, TokenGeneration
from endmark.serve.generate.limits import refuse_context_overflow
from endmark.serve.generate.pass_through import PassThroughRequest
from endmark.serve.generate.plan import PassThrough, Sampling, plan_chat, plan_completion, plan_infill
from endmark.serve.generate.replies import NativeReply, OpenAiReply, Reply, Steps
from endmark.serve.generate.tools import ToolSupport
from endmark.serve.requests import Chat, Completion, Generation, Infill
from endmark.serve.served_model import ServedModel

_ANY_CHAT = [{"role": "user", "content": "Hello"}]


class Generator:
    """Each method returns the reply as JSON, or for a streaming request a generator of its events."""

    def __init__(self, served: ServedModel, encoder: PromptEncoder) -> None:
        self._engine = served.engine
        self._served = served
        self._encoder = encoder
        self._tools = ToolSupport(served.engine)

    async def chat(self, request: Chat, names_stop_string: bool = False) -> Any:
        plan = plan_chat(request, self._served, names_stop_string)
        await self._tools.refuse_losses(request)
        if isinstance(plan, PassThrough):
            return await PassThroughRequest(
                self._served, "/v1/chat/completions", plan, self._tools.if_no_call(request)
            ).reply()
        ids = self._within_context(await self._encoder.chat(plan.template_body))
        return await self._from_token_ids(request, self._openai_reply(request, [ids]), plan.sampling, [ids])

    async def chat_in(self, request: Chat, dialect: Dialect) -> Any:
        """Answers a chat that was converted from another API, in that API's format."""
        running_usage = self._engine.running_usage_fields if dialect.needs_early_usage and request.stream else {}
        chunks = await self.chat(Chat(**dict(request) | STREAMED | running_usage), dialect.names_stop_string)
        return dialect.stream(chunks) if request.stream else await dialect.complete_reply(chunks)

    async def takes_effort(self, effort: str | None) -> bool:
        """Some chat templates raise an error on a reasoning effort that they do not know."""
        if effort is None:
            return True
        return await self.accepts(Chat.model_validate({"messages": _ANY_CHAT, "reasoning_effort": effort}))

    async def chat_text(self, request: Chat) -> str:
        """The prompt that `chat` would send."""
        plan = plan_chat(request, self._served)
        if isinstance(plan, PassThrough):
            return await self._engine.chat_text(plan.body)
        return await self._encoder.chat_text(plan.template_body)

    async def chat_length(self, request: Chat, names_stop_string: bool = False) -> int:
        plan = plan_chat(request, self._served, names_stop_string)
        if isinstance(plan, PassThrough):
            return len(await self._engine.chat_ids(plan.body))
        return len(await self._encoder.chat(plan.template_body))

    async def accepts(self, request: Chat) -> bool:
        """Whether the engine can render the chat and fit it in its context.

        The engine itself says so only once a slot is free.
        """
        try:
            return await self.chat_length(request) < self._engine.info.context
        except EngineError:
            return False

    async def complete(self, request: Completion, native: bool) -> Any:
        if native:
            self._engine.require_support("/completion")
        plan = plan_completion(request, self._served)
        prompts = await self._encoded(request)
        if isinstance(plan, PassThrough):
            return await PassThroughRequest(
                self._served, "/v1/completions", PassThrough(plan.body | {"prompt": prompts})
            ).reply()
        reply = self._native_reply(request, prompts) if native else self._openai_reply(request, prompts)
        echoes = [await self._echo(parts) for parts in request.prompts] if request.echo else []
        return await self._from_token_ids(request, reply, plan, prompts, echoes)

    async def infill(self, request: Infill) -> Any:
        self._engine.require_support("/infill")
        sampling = plan_infill(request, self._served)
        prefix, suffix = (
            [side] if isinstance(side, str) else side for side in (request.input_prefix, request.input_suffix)
        )
        sides = {
            "input_prefix": await self._encoder.code([*prefix, request.prompt or ""], "input_prefix"),
            "input_suffix": await self._encoder.code(suffix, "input_suffix"),
        }
        sampling = replace(sampling, options=sampling.options | sides)
        return await self._from_token_ids(request, self._native_reply(request, [[]]), sampling, [[]])

    async def _encoded(self, request: Completion) -> list[list[int]]:
        if request.has_media:
            return [[]]
        adds_prefix = request.extra_fields.get("add_special_tokens") is not False
        prompts = [await self._encoder.completion(parts, adds_prefix) for parts in request.prompts]
        return (
            prompts if self._engine.truncates_prompt(request.extra_fields) else list(map(self._within_context, prompts))
        )

    def _within_context(self, ids: list[int]) -> list[int]:
        context = self._engine.info.context
        if not ids:
            raise RequestError(f"the prompt has 0 tokens, and must have 1 to {context - 1}", "prompt")
        refuse_context_overflow(len(ids), context)
        return ids

    def _openai_reply(self, request: Generation, prompts: list[list[int]]) -> OpenAiReply:
        timings_per_token = bool(request.extra_fields.get("timings_per_token"))
        return OpenAiReply(isinstance(request, Chat), self._served.name, sum(map(len, prompts)), timings_per_token)

    def _native_reply(self, request: Generation, prompts: list[list[int]]) -> NativeReply:
        lengths = [len(ids) for ids in prompts for _ in range(request.n or 1)]
        return NativeReply(self._served.name, lengths, request.extra_fields)

    async def _echo(self, parts: Sequence[int | str]) -> str:
        if all(isinstance(part, int) for part in parts):
            return await self._engine.detokenize(list(map(int, parts)))
        return "".join([p if isinstance(p, str) else await self._engine.detokenize([p]) for p in parts])

    async def _from_token_ids(
        self,
        request: Generation,
        reply: Reply,
        sampling: Sampling,
        prompts: list[list[int]],
        echoes: Sequence[str] = (),
    ) -> Any:
        for token in set(request.stop_token_ids or ()) - self._served.all_stop_ids:
            if "\ufffd" in await self._engine.detokenize([token]):
                raise RequestError(
                    f"stop_token_ids has {token}, an incomplete UTF-8 character, which the engine does not report"
                )
        steps = self._steps(sampling, prompts, request.n or 1, echoes)
        if not request.stream:
            return await reply.complete_reply(steps)
        return reply.stream(steps, bool(request.stream_options and request.stream_options.include_usage))

    async def _steps(self, sampling: Sampling, prompts: list[list[int]], each: int, echoes: Sequence[str]) -> Steps:
        seed = sampling.options.get("seed", -1)
        for index in range(len(prompts) * each):
            # With one seed, the answers to one prompt would all be the same.
            own = replace(sampling, options=sampling.options | {"seed": seed + index % each}) if seed >= 0 else sampling
            if echoes:
                yield index, Step(echoes[index // each])
            answer = TokenGeneration(self._encoder, self._served, own, prompts[index // each])
            async with aclosing(answer.steps()) as steps:
                async for step in steps:
                    yield index, step
