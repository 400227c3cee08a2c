"""The request planner: decides how a generation request is carried out, or rejects it. No I/O.

A request is either passed through to the engine's own OpenAI route, or generated from token ids. The planner works out
what the request needs, and the backend chooses the path that provides it.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from endmark.backends.client import Json
from endmark.backends.engine import Biases, ChatNeeds, StopControls
from endmark.backends.errors import RequestError
from endmark.models.special_tokens import REASONING_END
from endmark.serve.escaping import ZERO_WIDTH_SPACE, Escape
from endmark.serve.generate.limits import refuse_excess, refuse_many_parts, refuse_overlong, texts_in
from endmark.serve.generate.tools import narrowed_tools, refuse_unusable_tools
from endmark.serve.requests import MAX_CHOICES, Chat, Completion, Generation, Infill
from endmark.serve.served_model import ServedModel

_PROMPT_FIELDS = ("messages", "tools", "documents", "chat_template_kwargs")
_TEMPLATE_FIELDS = (
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("reasoning_effort", "reasoning_format", "tools", "tool_choice"),
)
# When generating from token ids, endmark builds the prompt and the reply itself.
_REPLY_FIELDS = ("response_fields", "prompt")
# /infill truncates the code to fit, so its input may exceed the context.
_MOST_CODE_IDS = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to generate from a list of ids."""

    options: Json
    biases: Biases
    bans: frozenset[int]
    stop_ids: frozenset[int]
    stop_strings: list[str]
    limit: int | None
    min_tokens: int
    can_resume: bool
    """False under a grammar, whose state a second request would lose."""
    route: str = "/completion"
    escape: Escape | None = None
    """The escape that was inserted into the prompt, and must be removed from the answer."""


@dataclass(frozen=True)
class PassThrough:
    body: Json
    escape: Escape | None = None
    """The escape that was inserted into the prompt, and must be removed from the answer."""
    answer_stops: Sequence[str] = ()
    """The stop strings that endmark matches itself, because the engine would match them in the reasoning too."""


@dataclass(frozen=True)
class FromTokenIds:
    template_body: Json
    sampling: Sampling


def plan_chat(request: Chat, served: ServedModel, names_stop_string: bool = False) -> PassThrough | FromTokenIds:
    """With `names_stop_string` the reply should name the stop string that matched, which a chat route may not do."""
    refuse_unusable_tools(request)
    request = _with_defaults(request, served)
    fields = {"messages": request.messages, **request.extra_fields}
    prompt = {name: fields[name] for name in _PROMPT_FIELDS if name in fields}
    refuse_excess(request, served.engine.info.context)
    refuse_overlong(prompt, served.engine.info.context)
    escaped, escape = _escaped(prompt, served.escape_request, fields, served)
    logprobs = request.model_dump(include={"logprobs", "top_logprobs"}, exclude_none=True)
    prefers_ids = (
        escape
        or served.harmful_stops
        or served.chat_lacks_prefix
        or request.limit == 0
        or (names_stop_string and request.stop_strings)
        or _hidden_from_the_engine(_stop_strings(request, served), served)
    )
    needs = ChatNeeds(
        requires_ids=_why_token_ids(request, served),
        prefers_ids=bool(prefers_ids),
        requires_chat_route=_why_pass_through(request, served),
    )
    if served.engine.chat_path(needs) == "pass-through":
        ours = _answer_stops(request, served)
        rest = request.model_copy(update={"stop": [text for text in request.stop_strings if text not in ours]})
        return PassThrough(passed_body(rest, served, served.chat_lacks_prefix) | escaped | logprobs, escape, ours)
    template_body = {name: value for name, value in fields.items() if name in ("messages", *_TEMPLATE_FIELDS)}
    probabilities = {"n_probs": max(1, request.top_logprobs or 0)} if request.logprobs else {}
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs", "top_logprobs")
    return FromTokenIds(template_body, _sampling(request, served, probabilities))


def _escaped(
    prompt: Any, escape_with: Callable[[Any, str], Any], fields: Json, served: ServedModel
) -> tuple[Any, Escape | None]:
    """Returns the prompt with its special tokens escaped, and the escape used, if any.

    `fields` is all that the client sent.
    """
    if (escaped := escape_with(prompt, ZERO_WIDTH_SPACE)) == prompt:
        return prompt, None
    escape = Escape.unused_in(texts_in(fields), served.all_special_tokens.ids)
    return escaped if escape.character == ZERO_WIDTH_SPACE else escape_with(prompt, escape.character), escape


def plan_completion(request: Completion, served: ServedModel) -> PassThrough | Sampling:
    """The plan does not include the prompts; the caller adds them as token ids."""
    prompts, context = request.prompts, served.engine.info.context
    if len(prompts) * (request.n or 1) > MAX_CHOICES:
        raise RequestError(f"a request may ask for at most {MAX_CHOICES} answers", "prompt", 413)
    refuse_excess(request, context)
    for parts in prompts:
        refuse_many_parts(parts, sys.maxsize if served.engine.truncates_prompt(request.extra_fields) else context)
        refuse_overlong(parts, context)
    if request.has_media:
        served.engine.require_support("multimodal_data")
    own = request.model_dump(include={"logprobs", "echo"}, exclude_none=True)
    if served.engine.completion_path(request.extra_fields | own | {"n": request.n}) == "pass-through":
        return PassThrough(passed_body(request, served) | own)
    sampling = _sampling(request, served, _continuation_options(request))
    return _without_ids(sampling, "multimodal_data", {"prompt": request.prompt}) if request.has_media else sampling


def plan_infill(request: Infill, served: ServedModel) -> Sampling:
    context = served.engine.info.context
    refuse_excess(request, context)
    refuse_overlong([request.input_prefix, request.input_suffix, request.input_extra, request.prompt], context)
    for side in request.input_prefix, request.input_suffix:
        if isinstance(side, list):
            refuse_many_parts(side, max(context, _MOST_CODE_IDS))
    files, escape = request.input_extra or [], None
    if not served.policy.parse_special:
        # The extra files can only be sent as text. There the engine parses USER_DEFINED tags, but no CONTROL tokens.
        files, escape = _escaped(files, served.parsed_tags.escape_each, dict(request), served)
    sampling = replace(_sampling(request, served, _continuation_options(request)), route="/infill", escape=escape)
    return _without_ids(sampling, "/infill", {"input_extra": files})


def _without_ids(sampling: Sampling, cause: str, prompt_fields: Json) -> Sampling:
    """If the engine builds the prompt and does not reveal its ids, generation cannot resume in a second request."""
    if sampling.min_tokens:
        raise RequestError(
            f"min_tokens cannot be combined with {cause}, because the engine builds that prompt", "min_tokens"
        )
    return replace(sampling, options=sampling.options | prompt_fields, can_resume=False)


def _with_defaults(request: Chat, served: ServedModel) -> Chat:
    changes = narrowed_tools(request, served.engine)
    if served.system_message and request.messages[0].get("role") not in ("system", "developer"):
        changes["messages"] = [{"role": "system", "content": served.system_message}, *request.messages]
    template_options = request.extra_fields.get("chat_template_kwargs", {})
    # Only the newest builds understand this field, so it is also passed to the chat template.
    if isinstance(effort := request.extra_fields.get("reasoning_effort"), str) and isinstance(template_options, dict):
        implied = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        changes["chat_template_kwargs"] = implied | template_options
    return request.model_copy(update=changes) if changes else request


def _continuation_options(request: Completion | Infill) -> Json:
    options: Json = {} if request.logprobs is None else {"n_probs": max(1, request.logprobs)}
    if schema := _response_schema(request):
        options["json_schema"] = schema
    return options


def _response_schema(request: Generation) -> Any:
    wanted = request.extra_fields.get("response_format", {})
    if not isinstance(wanted, dict) or wanted.get("type") not in ("json_object", "json_schema"):
        return None  # The backend rejects a type that its engine does not support.
    inner = wanted["json_schema"] if isinstance(wanted.get("json_schema"), dict) else wanted
    return inner.get("schema") or {"type": "object"}


def _stop_strings(request: Generation, served: ServedModel) -> list[str]:
    """The request's stop strings, plus those packaged with the model unless `ignore_eos` applies."""
    return [*request.stop_strings, *(() if _ignores_eos(request, served) else served.stop_strings)]


def _answer_stops(request: Chat, served: ServedModel) -> list[str]:
    """A stop string with a special token or a tag such as `</think>` is about the reply's structure, not its answer."""
    needs_the_engine = request.min_tokens or request.extra_fields.get("include_stop_str_in_output")
    if needs_the_engine or not served.has_reasoning:
        return []
    strings = (text for text in request.stop_strings if REASONING_END not in text)
    return [text for text in strings if not served.all_special_tokens.occur_in(text)]


def _hidden_from_the_engine(stop_strings: list[str], served: ServedModel) -> bool:
    """Whether a stop string contains a special token, which the engine does not print and so cannot match."""
    # Clients often list the model's own stop token, which the engine handles anyway.
    stop_texts = tuple(map(served.vocabulary.text, served.applied.stops.certain & served.all_stop_ids))
    others = [text for text in stop_strings if not text.startswith(stop_texts)]
    return not served.prints_special and any(map(served.special_tokens.occur_in, others))


def _grammar_field(request: Generation) -> str | None:
    """The field that makes the engine use a grammar."""
    extra_fields = request.extra_fields
    uses = {
        "tools": extra_fields.get("tools") and extra_fields.get("tool_choice") != "none",
        "response_format": _response_schema(request),
        "grammar": extra_fields.get("grammar"),
        "json_schema": "json_schema" in extra_fields,
    }
    return next((name for name, used in uses.items() if used), None)


def _why_token_ids(request: Chat, served: ServedModel) -> str | None:
    # A grammar that applies from the first token ends on one of the engine's own stop tokens.
    ends_anyway = (
        served.prints_special or _ignores_eos(request, served) or _grammar_field(request) not in (None, "tools")
    )
    lacking = served.vocabulary.describe_all(served.missing_stops)
    reasons = {
        "min_tokens": request.min_tokens and (request.stop_token_ids or not _ignores_eos(request, served)),
        "stop_token_ids": set(request.stop_token_ids or ()) - served.applied.stops.certain,
        "a special token in stop": _hidden_from_the_engine(request.stop_strings, served),
        f"this model's stop token {lacking}, which the engine lacks until `fix` repairs the file,": (
            served.missing_stops and not ends_anyway
        ),
        f"the correction of this file ({served.prompt_fault}; `fix` repairs it)": served.prompt_fault,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _why_pass_through(request: Chat, served: ServedModel) -> str | None:
    extra_fields = request.extra_fields
    contents = (message.get("content") for message in request.messages)
    parts = [part for content in contents if isinstance(content, list) for part in content]
    if any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
        return "image or audio content in messages"
    template_options = extra_fields.get("chat_template_kwargs")
    thinking_is_off = isinstance(template_options, dict) and template_options.get("enable_thinking") is False
    if served.has_reasoning and extra_fields.get("reasoning_format") != "none" and not thinking_is_off:
        return _grammar_field(request) or 'reasoning content (reasoning_format "none" leaves it in the text)'
    return _grammar_field(request)


def _ignores_eos(request: Generation, served: ServedModel) -> bool:
    return served.policy.ignore_eos if request.ignore_eos is None else request.ignore_eos


def _biases(request: Generation, served: ServedModel) -> tuple[Biases, frozenset[int]]:
    """Returns the request's `logit_bias` as pairs, and the ids that `ignore_eos` bans."""
    biases: Biases = list(request.logit_bias or ())
    for field, ids in ("logit_bias", [key for key, _ in biases]), ("stop_token_ids", request.stop_token_ids or []):
        if outside := [token for token in ids if isinstance(token, int) and token not in served.vocabulary]:
            raise RequestError(f"{field} has the id {outside[0]}, which is outside the vocabulary", field)
    if request.limit is not None and (request.min_tokens or 0) > request.limit:
        raise RequestError("min_tokens is greater than max_tokens", "min_tokens")
    ignores = _ignores_eos(request, served)
    bans_stops = {
        "ignore_eos": ignores,
        "min_tokens": request.min_tokens,
        "a logit_bias that bans a stop token": any(
            bias is False and key in served.all_stop_ids for key, bias in biases
        ),
    }
    if grammar := _grammar_field(request):
        bans_stops_by = next((name for name, applies in bans_stops.items() if applies), None)
        biases = served.engine.biases_under_grammar(biases, grammar, bans_stops_by)
    return biases, served.all_stop_ids - set(request.stop_token_ids or ()) if ignores else frozenset()


def with_bans(biases: Biases, bans: frozenset[int]) -> Biases:
    return [*((key, bias) for key, bias in biases if key not in bans), *((token, False) for token in sorted(bans))]


def passed_body(request: Generation, served: ServedModel, adds_prefix: bool = False) -> Json:
    """Builds the request body for the engine's own route, without the prompt."""
    biases, bans = _biases(request, served)
    strings = _stop_strings(request, served)
    if served.prints_special:
        strings += map(served.vocabulary.text, served.all_stop_ids - bans)
    controls = StopControls(
        biases=with_bans(biases, bans),
        banned_ids=bans,
        stop_ids=frozenset((*served.contract.stop, *(request.stop_token_ids or ()))),
        stop_strings=strings,
        min_tokens=request.min_tokens or 0,
        special_token_ids=served.special_tokens.ids,
        contains_special_token=served.special_tokens.occur_in,
        adds_prefix=adds_prefix and "add_special_tokens" not in request.extra_fields,
    )
    shared = request.model_dump(include={"stream", "stream_options", "n", "seed"}, exclude_none=True)
    limit = {} if request.limit is None else {"max_tokens": request.limit}
    return (
        served.engine.translate_sampling_fields(request.extra_fields)
        | shared
        | limit
        | served.engine.control_fields(controls)
    )


def _sampling(request: Generation, served: ServedModel, options: Json) -> Sampling:
    biases, bans = _biases(request, served)
    ours = (*_TEMPLATE_FIELDS, *_REPLY_FIELDS)
    extra_fields = {
        name: value
        for name, value in served.engine.translate_sampling_fields(request.extra_fields).items()
        if name not in ours
    }
    return Sampling(
        options=extra_fields | options | ({} if request.seed is None else {"seed": request.seed}),
        biases=biases,
        bans=bans,
        stop_ids=(served.all_stop_ids - served.harmful_stops).union(request.stop_token_ids or ()),
        stop_strings=_stop_strings(request, served),
        limit=request.limit,
        min_tokens=request.min_tokens or 0,
        can_resume=_grammar_field(request) is None,
    )
