"""Rejects requests that would cost the engine a disproportionate amount of memory or time. No I/O."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from endmark.backends.errors import ContextLengthExceeded, RequestError
from endmark.backends.stream_assembly import MAX_PROBABILITIES
from endmark.serve.generate.regex_cost import MOST_REPEATS, ways_to_match
from endmark.serve.requests import Generation
from endmark.text import excerpt

# Token counts for which the engine allocates memory before it compares them with its context size.
_WINDOWS = (
    *("repeat_last_n", "dry_penalty_last_n", "dry_allowed_length", "min_keep", "n_probs"),
    *("n_keep", "n_discard", "n_cache_reuse"),
)
_LEAST_WINDOW = 1 << 20
_MOST_DRAFTED = 1024
_USUAL_PROBABILITIES = 1000
# Each item costs a buffer, or a pass over the vocabulary while all other requests wait.
_LISTS = {
    "samplers": 32,
    "dry_sequence_breakers": 64,
    "grammar_triggers": 64,
    "preserved_tokens": 256,
    "response_fields": 256,
    "lora": 256,
}
_MOST_OF_A_SAMPLER = 2
_REPEATING = ("minItems", "maxItems", "minLength")
_MOST_IN_A_SCHEMA = 100_000
# At this many, llama.cpp b9222 takes a few tenths of a second for each token.
_MOST_WAYS_TO_MATCH = 1500
_LONGEST_PATTERNS = 1 << 16
_LONGEST_EXPANSION = 1 << 22
# A GBNF string literal or character class, and the {m,n} after it.
_REPEATED = re.compile(
    r"""("(?:[^"\\]|\\.)*+"?|\[(?:[^\]\\]|\\.)*+\]?)(?:\s*+\{\s*+([0-9]{1,12})\s*+,?\s*+([0-9]{0,12}))?"""
)
_LONGEST_ITEM = 1024
_TEXTS = {"grammar": 1 << 20, "reasoning_budget_message": 1 << 16}
# Real text has about four characters per token. Tokenizing costs the engine many times the text's size in memory.
_CHARACTERS_PER_TOKEN = 32
_LEAST_TEXT = 1 << 20
_MEDIA = ("image_url", "input_audio", "input_video", "audio_url", "video_url")
_MOST_PARTS = 4096


def refuse_excess(request: Generation, context: int) -> None:
    extra_fields = request.extra_fields
    for name, value in extra_fields.items():
        if name in _WINDOWS:
            _require_within(name, value, max(context, _LEAST_WINDOW))
        elif name.startswith("speculative."):
            _require_within(name, value, _MOST_DRAFTED)
        elif name in _LISTS and isinstance(value, list | str):
            if len(value) > _LISTS[name] or any(len(text) > _LONGEST_ITEM for text in texts_in(value)):
                raise RequestError(f"{name} may have at most {_LISTS[name]} items of {_LONGEST_ITEM} characters", name)
        elif name in _TEXTS and isinstance(value, str) and len(value) > _TEXTS[name]:
            raise RequestError(f"{name} is longer than the limit of {_TEXTS[name]:,} characters", name)
    each = extra_fields.get("n_probs")
    if isinstance(each, int | float) and each > _USUAL_PROBABILITIES:
        most = max(_USUAL_PROBABILITIES, MAX_PROBABILITIES // (request.limit or context))
        _require_within("n_probs", each, most)
    samplers = extra_fields.get("samplers")
    if isinstance(samplers, list | str) and max(Counter(map(str, samplers)).values(), default=0) > _MOST_OF_A_SAMPLER:
        raise RequestError(f"samplers may name each at most {_MOST_OF_A_SAMPLER} times", "samplers")
    for name in "json_schema", "response_format", "logit_bias":
        if sum(map(len, texts_in(getattr(request, name, None)))) > _LEAST_TEXT:
            raise RequestError(f"{name} is longer than the limit of {_LEAST_TEXT:,} characters", name)
    for name in "json_schema", "response_format", "tools":
        _refuse_costly_schema(name, list(_keywords(extra_fields.get(name))))
    if isinstance(grammar := extra_fields.get("grammar"), str):
        _refuse_long_expansion(grammar)


def _refuse_costly_schema(name: str, keywords: list[tuple[str, Any]]) -> None:
    counts = (value for key, value in keywords if key in _REPEATING and isinstance(value, int | float))
    if sum(min(abs(count), sys.maxsize) for count in counts) > _MOST_IN_A_SCHEMA:
        raise RequestError(f"{name}'s {', '.join(_REPEATING)} add up to more than {_MOST_IN_A_SCHEMA:,}", name)
    patterns = {value for key, value in keywords if key == "pattern" and isinstance(value, str)}
    if sum(map(len, patterns)) > _LONGEST_PATTERNS:
        raise RequestError(
            f"{name}'s patterns are longer than the limit of {_LONGEST_PATTERNS:,} characters in all", name
        )
    for pattern in patterns:
        if ways_to_match(pattern) > _MOST_WAYS_TO_MATCH:
            cause = f"can match one text in more than {_MOST_WAYS_TO_MATCH:,} ways, which would stall the engine"
            advice = "lower its counts, or give each repeated group a separator that is not optional"
            raise RequestError(f'the pattern "{excerpt(pattern)}" in {name} {cause}; {advice}', name)


def _keywords(schema: Any) -> Iterator[tuple[str, Any]]:
    """Yields the schema keywords, at any depth, that determine the size of its grammar, with their values."""
    if isinstance(schema, list):
        for item in schema:
            if isinstance(item, dict | list):
                yield from _keywords(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in (*_REPEATING, "pattern"):
                yield key, value
            yield from _keywords(value)


def _refuse_long_expansion(grammar: str) -> None:
    """The engine writes a repeated literal out in full."""
    length = 0
    for literal, least, most in _REPEATED.findall(grammar):
        length += len(literal) * max(int(least or 1), min(int(most or 1), MOST_REPEATS))
    if length > _LONGEST_EXPANSION:
        raise RequestError(f"grammar repeats more than the limit of {_LONGEST_EXPANSION:,} characters", "grammar")


def refuse_overlong(prompt: Any, context: int) -> None:
    """Rejects text that cannot fit in the context, before it is tokenized. `prompt` is any part of a request."""
    length, limit = sum(map(len, texts_in(prompt))), max(_LEAST_TEXT, _CHARACTERS_PER_TOKEN * context)
    if length > limit:
        message = f"the prompt has {length:,} characters, which exceeds the available context size ({context} tokens)"
        raise ContextLengthExceeded(message, math.ceil(length / _CHARACTERS_PER_TOKEN), context)


def refuse_context_overflow(tokens: int, context: int) -> None:
    if tokens >= context:
        message = f"request ({tokens} tokens) exceeds the available context size ({context} tokens)"
        raise ContextLengthExceeded(message, tokens, context)


def refuse_many_parts(parts: list[int | str], most_ids: int) -> None:
    texts = list(map(type, parts)).count(str)
    refuse_context_overflow(len(parts) - texts, most_ids)
    if texts > _MOST_PARTS:  # Each is a call to the engine.
        raise RequestError(f"a prompt may have at most {_MOST_PARTS:,} text parts", "prompt", 413)


def _require_within(name: str, value: Any, most: int) -> None:
    # A number far below zero would wrap around in the engine.
    if isinstance(value, int | float) and not -most <= value <= most:
        raise RequestError(f"{name} exceeds the limit of {most:,}", name)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int):
                yield from texts_in(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            if key not in _MEDIA or key != value.get("type"):
                yield from texts_in(item)
