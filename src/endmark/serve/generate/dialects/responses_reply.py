"""The replies and errors of OpenAI's Responses API."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from endmark.backends.client import Json
from endmark.backends.errors import EngineError, error_document
from endmark.serve.generate.dialects.dialect import Block, Dialect, arguments_of
from endmark.serve.generate.dialects.responses import Responses
from endmark.serve.generate.dialects.responses_tools import CUSTOM_INPUT

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_CONTEXT_CODE = "context_length_exceeded"


def responses_error(error: EngineError) -> Json:
    document = error_document(error)
    document["error"] |= {"code": _CONTEXT_CODE} if error.exceeds_context else {}
    return document


class ResponsesReply(Dialect):
    def __init__(self, model: str, request: Responses) -> None:
        super().__init__(model)
        self._functions = request.functions
        self._settings = {
            "parallel_tool_calls": request.extra_fields.get("parallel_tool_calls") is not False,
            "tool_choice": request.tool_choice or "auto",
            "tools": request.functions.given,
        }
        self._has_begun = False
        self._created = int(time.time())
        self._numbers = count()

    def document(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": min(self.reasoning_tokens, self.generated_tokens)},
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
        return self._response("incomplete" if self.hit_token_limit else "completed") | {
            "completed_at": int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if self.hit_token_limit else None,
            "output": [self._item(block, is_done=True) for block in self.blocks],
            "usage": usage,
        }

    def opening(self) -> Iterator[Json]:
        self._has_begun = True
        for kind in "response.created", "response.in_progress":
            yield self._event(kind, response=self._response("in_progress"))

    def block_opening(self, block: Block) -> Iterator[Json]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if block.kind == "text":
            yield self._about(block, "response.content_part.added", part=_part(block))

    def block_delta(self, block: Block, text: str) -> Iterator[Json]:
        # A custom tool's input is known only once the arguments that hold it can be parsed.
        if not self._is_custom(block):
            yield self._about(block, f"{_EVENTS[block.kind]}.delta", delta=text, **_logprobs(block))

    def block_closing(self, block: Block) -> Iterator[Json]:
        if self._is_custom(block):
            yield self._about(block, "response.custom_tool_call_input.delta", delta=_custom_input(block))
            yield self._about(block, "response.custom_tool_call_input.done", input=_custom_input(block))
        elif block.kind == "call":
            name = self._functions.declared(block.name).name
            yield self._about(block, f"{_EVENTS[block.kind]}.done", name=name, arguments=block.text)
        else:
            yield self._about(block, f"{_EVENTS[block.kind]}.done", text=block.text, **_logprobs(block))
        if block.kind == "text":
            yield self._about(block, "response.content_part.done", part=_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block, is_done=True))

    def closing(self) -> Iterator[Json]:
        # llama-server's clients wait for this event even where the status is incomplete.
        yield self._event("response.completed", response=self.document(), timings=self.timings)

    def refuses_in_a_stream(self, error: EngineError) -> bool:
        return error.exceeds_context  # Codex compacts its history only then.

    def failure(self, error: EngineError) -> Iterator[Json]:
        if not self._has_begun:
            yield from self.opening()
        code = (
            "rate_limit_exceeded" if error.status == 429 else "invalid_prompt" if error.status < 500 else "server_error"
        )
        fields = error_document(error)["error"] | {"code": _CONTEXT_CODE if error.exceeds_context else code}
        if not error.exceeds_context:
            # The API's types have these fields in the event itself, and its SDKs raise only for a nested `error`.
            yield self._event("error", **{name: fields[name] for name in ("code", "message", "param")}, error=fields)
        yield self._event("response.failed", response=self._response("failed") | {"error": fields})

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._functions.declared(block.name).is_custom

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._id(block), output_index=block.index, **place, **fields)

    def _response(self, status: str) -> Json:
        identity = {"id": f"resp_{self.serial}", "object": "response", "created_at": self._created}
        return {**identity, "model": self.model, "status": status, "output": [], **self._settings}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.serial}{block.index}"

    def _item(self, block: Block, is_done: bool) -> Json:
        status = "incomplete" if self.hit_token_limit and block is self.blocks[-1] else "completed"
        item = {"id": self._id(block), "status": status if is_done else "in_progress"}
        content = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content, "encrypted_content": ""}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": content}
        tool = self._functions.declared(block.name)
        item |= {"call_id": block.call_id, "name": tool.name} | (
            {"namespace": tool.namespace} if tool.namespace else {}
        )
        if tool.is_custom:
            return {**item, "type": "custom_tool_call", "input": _custom_input(block)}
        return {**item, "type": "function_call", "arguments": block.text}


def _custom_input(block: Block) -> str:
    """If the model wrote other arguments, the tool gets those, and can say what is wrong with them."""
    text = arguments_of(block).get(CUSTOM_INPUT)
    return text if isinstance(text, str) else block.text


def _logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
