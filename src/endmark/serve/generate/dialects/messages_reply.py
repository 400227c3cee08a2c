"""The replies and errors of Anthropic's Messages API."""

from collections.abc import Iterator

from endmark.backends.client import Json
from endmark.backends.errors import EngineError, error_document
from endmark.serve.generate.dialects.dialect import Block, Dialect, arguments_of

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def messages_error(error: EngineError) -> Json:
    fields = error_document(error)["error"]
    if fields["type"] == "server_error":
        fields["type"] = "api_error"
    if error.exceeds_context:
        # Claude Code compacts its history only after these words.
        tokens, context = fields.get("n_prompt_tokens"), fields.get("n_ctx")
        sizes = f"{tokens} tokens > {context} maximum; " if tokens and context else ""
        fields["message"] = f"prompt is too long: {sizes}{error}"
    return {"type": "error", "error": fields}


class MessagesReply(Dialect):
    names_stop_string = True
    needs_early_usage = True

    def document(self) -> Json:
        return self._message([_content(block) for block in self.blocks]) | self._ending()

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([]) | {"stop_reason": None, "stop_sequence": None}}

    def block_opening(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def block_delta(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def block_closing(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: EngineError) -> Iterator[Json]:
        yield messages_error(error)

    def _message(self, content: list[Json]) -> Json:
        identity = {"id": f"msg_{self.serial}", "type": "message", "role": "assistant", "model": self.model}
        return {**identity, "content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        if self.hit_token_limit:
            reason = "max_tokens"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.stop_string}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": self.generated_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments_of(block)}
