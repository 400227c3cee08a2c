"""`/tokenize` and `/detokenize`, in both llama-server's format and vLLM's."""

from collections.abc import Sequence
from typing import Any

from endmark.backends.client import Json
from endmark.backends.engine import ChatNeeds
from endmark.backends.errors import RequestError
from endmark.contract.values import with_prefix
from endmark.serve.retrieve.inputs import InputEncoder
from endmark.serve.retrieve.requests import Detokenize, Tokenize, check_batch

# These limits are raised for a model whose context is longer still.
_MAX_IDS = 1 << 18
_BYTES_PER_ID = 4


async def tokenize(inputs: InputEncoder, request: Tokenize) -> Json:
    contract = inputs.served.contract
    by_prompt = request.content is None and (request.prompt is not None or request.messages is not None)
    if by_prompt and request.messages:
        ids = await _chat(inputs, request)
    elif (given := request.prompt if by_prompt else request.content) is not None:
        parts = [given] if isinstance(given, str) else given
        ids = await joined_parts(inputs, parts, request.parse_special, "prompt" if by_prompt else "content")
        # The two formats differ in whether they add special tokens by default.
        if (by_prompt if request.add_special is None else request.add_special) and parts and isinstance(parts[0], str):
            ids = with_prefix(with_prefix(ids, contract.prefix)[::-1], contract.suffix[::-1])[::-1]
    else:
        ids = []
    if by_prompt:
        texts = list(map(inputs.token_text, ids)) if request.return_token_strs else None
        return {"count": len(ids), "max_model_len": inputs.limit, "tokens": ids, "token_strs": texts}
    if not request.with_pieces:
        return {"tokens": ids}
    return {"tokens": await inputs.served.backend.token_pieces(ids)}


async def detokenize(inputs: InputEncoder, request: Detokenize) -> Json:
    _check_ids(inputs, request.tokens, "tokens")
    text = await inputs.served.backend.detokenize(request.tokens)
    # Both servers take the same request, and each has its own name for the result.
    return {"content": text, "prompt": text}


async def joined_parts(inputs: InputEncoder, parts: Sequence[int | str], parse_special: bool, field: str) -> list[int]:
    """Tokenizes a list that mixes token ids and texts."""
    texts = [part for part in parts if isinstance(part, str)]
    check_batch(len(texts), field)
    _check_ids(inputs, [part for part in parts if isinstance(part, int)], field)
    _check_bytes(inputs, sum(len(text.encode(errors="replace")) for text in texts), field)
    ids = []
    for part in parts:
        ids += await inputs.tokenize(part, parse_special) if isinstance(part, str) else [part]
    return ids


async def _chat(inputs: InputEncoder, request: Tokenize) -> list[int]:
    fields = {"messages", "tools", "add_generation_prompt", "chat_template_kwargs"}
    body: dict[str, Any] = {name: value for name in fields if (value := getattr(request, name)) is not None}
    _check_bytes(inputs, len(repr(body)), "messages")
    engine = inputs.served.engine
    if engine.chat_path(ChatNeeds(prefers_ids=True)) == "token-ids":
        return await inputs.encoder.chat(body)
    return await engine.chat_ids(body)


def _most_ids(inputs: InputEncoder) -> int:
    return max(_MAX_IDS, 2 * inputs.limit)


def _check_ids(inputs: InputEncoder, ids: Sequence[int], field: str) -> None:
    if len(ids) > (most := _most_ids(inputs)):
        raise RequestError(f"{field} has {len(ids)} ids, over the limit of {most}", field, 413)
    inputs.encoder.checked(ids, field)


def _check_bytes(inputs: InputEncoder, size: int, field: str) -> None:
    if size > (most := _BYTES_PER_ID * _most_ids(inputs)):
        raise RequestError(f"{field} has {size} bytes of text, over the limit of {most}", field, 413)
