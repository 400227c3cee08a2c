"""Decides how a generation request is carried out, or refuses it. No I/O."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from endmark.backends.client import Json
from endmark.backends.engine import Biases, Controls
from endmark.serve.errors import Refusal
from endmark.serve.escaping import ZERO_WIDTH_SPACE, Escape
from endmark.serve.generate.limits import refuse_excess, refuse_many_parts, refuse_overlong, texts_in
from endmark.serve.generate.tools import narrowed_tools, refuse_unusable_tools
from endmark.serve.requests import MAX_CHOICES, Chat, Completion, Generation, Infill
from endmark.serve.served_model import Served

_PROMPT_FIELDS = ("messages", "tools", "documents", "chat_template_kwargs")
_TEMPLATE_FIELDS = (
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("reasoning_effort", "reasoning_format", "tools", "tool_choice"),
)
# By ids, it is we who shape the prompt and the reply.
_REPLY_FIELDS = ("response_fields", "prompt")
# /infill cuts the code to fit, so more than the context is no fault.
_MOST_CODE_IDS = 1 << 18
_STRONGEST_BIAS = -1000.0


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
    """What was put into the prompt, and must not come back in the answer."""


@dataclass(frozen=True)
class PassThrough:
    body: Json
    escape: Escape | None = None
    """What was put into the prompt, and must not come back in the answer."""


@dataclass(frozen=True)
class ByIds:
    template_body: Json
    sampling: Sampling


def plan_chat(request: Chat, served: Served, names_stop_string: bool = False) -> PassThrough | ByIds:
    """With `names_stop_string` the reply should say which one ended it, as llama-server's chat route does not."""
    refuse_unusable_tools(request)
    request = _with_defaults(request, served)
    fields = {"messages": request.messages, **request.further}
    prompt = {name: fields[name] for name in _PROMPT_FIELDS if name in fields}
    refuse_excess(request, served.engine.survey.context)
    refuse_overlong(prompt, served.engine.survey.context)
    escaped, escape = _escaped(prompt, served.defused, fields, served)
    logprobs = request.model_dump(include={"logprobs", "top_logprobs"}, exclude_none=True)
    if served.engine.takes_stop_controls:
        return PassThrough(passed_body(request, served, served.chat_lacks_prefix) | escaped | logprobs, escape)
    needs_ids, needs_route = _why_by_ids(request, served), _why_pass_through(request, served)
    if needs_ids and needs_route:
        raise Refusal(f"{needs_ids} cannot be combined with {needs_route}, as llama-server's chat route takes no ids")
    prefers_ids = (
        escape
        or served.passable
        or served.chat_lacks_prefix
        or request.limit == 0
        or (names_stop_string and request.stop_strings)
        or _hidden_from_the_engine(_stop_strings(request, served), served)
    )
    if needs_route or not (needs_ids or prefers_ids):
        return PassThrough(passed_body(request, served) | escaped | logprobs, escape)
    template_body = {name: value for name, value in fields.items() if name in ("messages", *_TEMPLATE_FIELDS)}
    probabilities = {"n_probs": max(1, request.top_logprobs or 0)} if request.logprobs else {}
    if request.top_logprobs and not request.logprobs:
        raise Refusal("top_logprobs needs logprobs", "top_logprobs")
    return ByIds(template_body, _sampling(request, served, probabilities))


def _escaped(
    prompt: Any, defused: Callable[[Any, str], Any], fields: Json, served: Served
) -> tuple[Any, Escape | None]:
    """A prompt for the engine to tokenize, and its escape if it has one. `fields` is all that the client wrote."""
    if (escaped := defused(prompt, ZERO_WIDTH_SPACE)) == prompt:
        return prompt, None
    escape = Escape.unused_in(texts_in(fields), served.all_markers.ids)
    return escaped if escape.character == ZERO_WIDTH_SPACE else defused(prompt, escape.character), escape


def plan_completion(request: Completion, served: Served) -> PassThrough | Sampling:
    """Either way, the prompts are yet to be added as ids."""
    prompts, context = request.prompts, served.engine.survey.context
    if len(prompts) * (request.n or 1) > MAX_CHOICES:
        raise Refusal(f"a request may ask for at most {MAX_CHOICES} answers", "prompt", 413)
    refuse_excess(request, context)
    for parts in prompts:
        refuse_many_parts(parts, sys.maxsize if is_cut_by_the_engine(request, served) else context)
        refuse_overlong(parts, context)
    if request.has_media and not served.engine.has_native_routes:
        raise Refusal("multimodal_data is llama-server's; with this engine, send media in a chat", "prompt")
    if served.engine.takes_stop_controls:
        own = request.model_dump(include={"logprobs", "echo"}, exclude_none=True)
        return PassThrough(passed_body(request, served) | own)
    if request.echo and request.logprobs is not None:
        raise Refusal("echo cannot be combined with logprobs, as the engine gives none for a prompt", "echo")
    if request.further.get("best_of", 1) not in (1, request.n):
        raise Refusal("best_of is not supported by llama-server", "best_of")
    if request.further.get("suffix"):
        raise Refusal("suffix is not supported by llama-server; /infill takes one", "suffix")
    sampling = _sampling(request, served, _continuation_options(request))
    return _without_ids(sampling, "multimodal_data", {"prompt": request.prompt}) if request.has_media else sampling


def is_cut_by_the_engine(request: Completion, served: Served) -> bool:
    return served.engine.takes_stop_controls and bool(request.further.get("truncate_prompt_tokens"))


def plan_infill(request: Infill, served: Served) -> Sampling:
    context = served.engine.survey.context
    refuse_excess(request, context)
    refuse_overlong([request.input_prefix, request.input_suffix, request.input_extra, request.prompt], context)
    for side in request.input_prefix, request.input_suffix:
        if isinstance(side, list):
            refuse_many_parts(side, max(context, _MOST_CODE_IDS))
    files, escape = request.input_extra or [], None
    if not served.policy.parse_special:
        # These can only go as text, in which the engine parses no other markers.
        files, escape = _escaped(files, served.visible_markers.each_defused, dict(request), served)
    sampling = replace(_sampling(request, served, _continuation_options(request)), route="/infill", escape=escape)
    return _without_ids(sampling, "/infill", {"input_extra": files})


def _without_ids(sampling: Sampling, cause: str, prompt_fields: Json) -> Sampling:
    """Where the engine makes the prompt and does not show it, an answer cannot be taken up again."""
    if sampling.min_tokens:
        raise Refusal(f"min_tokens cannot be combined with {cause}, as the engine makes that prompt", "min_tokens")
    return replace(sampling, options=sampling.options | prompt_fields, can_resume=False)


def _with_defaults(request: Chat, served: Served) -> Chat:
    changes: Json = narrowed_tools(request) if served.engine.has_native_routes else {}
    if served.system_message and request.messages[0].get("role") not in ("system", "developer"):
        changes["messages"] = [{"role": "system", "content": served.system_message}, *request.messages]
    template_options = request.further.get("chat_template_kwargs", {})
    # Only the newest builds know this spelling.
    if request.further.get("reasoning_effort") == "none" and isinstance(template_options, dict):
        changes["chat_template_kwargs"] = {"enable_thinking": False} | template_options
    return request.model_copy(update=changes) if changes else request


def _continuation_options(request: Completion | Infill) -> Json:
    options: Json = {} if request.logprobs is None else {"n_probs": max(1, request.logprobs)}
    if schema := _response_schema(request):
        options["json_schema"] = schema
    return options


def _response_schema(request: Generation) -> Any:
    wanted = request.further.get("response_format", {})
    kind = (wanted.get("type") or "text") if isinstance(wanted, dict) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise Refusal("response_format needs the type text, json_object or json_schema", "response_format")
    inner = wanted["json_schema"] if isinstance(wanted.get("json_schema"), dict) else wanted
    return None if kind == "text" else inner.get("schema") or {"type": "object"}


def _stop_strings(request: Generation, served: Served) -> list[str]:
    """The request's, and those that come with the model, which count among its ends."""
    return [*request.stop_strings, *(() if _ignores_eos(request, served) else served.stop_strings)]


def _hidden_from_the_engine(stop_strings: list[str], served: Served) -> bool:
    """Whether one holds a token that the engine prints as nothing."""
    # Clients often name the model's own end, which needs no help.
    ends = tuple(map(served.vocabulary.text, served.applied.sure_stops & served.bans))
    others = [text for text in stop_strings if not text.startswith(ends)]
    return not served.prints_special and any(map(served.markers.occur_in, others))


def _grammar_field(request: Generation) -> str | None:
    """The field that makes the engine use a grammar."""
    further = request.further
    uses = {
        "tools": further.get("tools") and further.get("tool_choice") != "none",
        "response_format": _response_schema(request),
        "grammar": further.get("grammar"),
        "json_schema": "json_schema" in further,
    }
    return next((name for name, used in uses.items() if used), None)


def _why_by_ids(request: Chat, served: Served) -> str | None:
    # A grammar that holds from the first token ends on one of the engine's own stops.
    ends_anyway = (
        served.prints_special or _ignores_eos(request, served) or _grammar_field(request) not in (None, "tools")
    )
    lacking = served.vocabulary.describe_all(served.lacking)
    reasons = {
        "min_tokens": request.min_tokens and (request.stop_token_ids or not _ignores_eos(request, served)),
        "stop_token_ids": set(request.stop_token_ids or ()) - served.applied.sure_stops,
        "a special token in stop": _hidden_from_the_engine(request.stop_strings, served),
        f"this model's stop on {lacking}, which the engine lacks until `fix` repairs the file,": (
            served.lacking and not ends_anyway
        ),
        f"the correction of this file ({served.prompt_fault}; `fix` repairs it)": served.prompt_fault,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _why_pass_through(request: Chat, served: Served) -> str | None:
    further = request.further
    contents = (message.get("content") for message in request.messages)
    parts = [part for content in contents if isinstance(content, list) for part in content]
    if any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
        return "image or audio content in messages"
    template_options = further.get("chat_template_kwargs")
    thinking_is_off = isinstance(template_options, dict) and template_options.get("enable_thinking") is False
    if served.reasons and further.get("reasoning_format") != "none" and not thinking_is_off:
        return _grammar_field(request) or 'reasoning content (reasoning_format "none" leaves it in the text)'
    return _grammar_field(request)


def _ignores_eos(request: Generation, served: Served) -> bool:
    return served.policy.ignore_eos if request.ignore_eos is None else request.ignore_eos


def _biases(request: Generation, served: Served) -> tuple[Biases, frozenset[int]]:
    """The request's own biases as pairs, and the ids that are banned throughout."""
    biases: Biases = list(request.logit_bias or ())
    for field, ids in ("logit_bias", [key for key, _ in biases]), ("stop_token_ids", request.stop_token_ids or []):
        if outside := [token for token in ids if isinstance(token, int) and token not in served.vocabulary]:
            raise Refusal(f"{field} has the id {outside[0]}, which is outside the vocabulary", field)
    if request.limit is not None and (request.min_tokens or 0) > request.limit:
        raise Refusal("min_tokens is greater than max_tokens", "min_tokens")
    ignores = _ignores_eos(request, served)
    held_off = {
        "ignore_eos": ignores,
        "min_tokens": request.min_tokens,
        "a logit_bias that bans an end": any(bias is False and key in served.bans for key, bias in biases),
    }
    reason = next((name for name, applies in held_off.items() if applies), None)
    if reason and not served.engine.takes_stop_controls and (grammar := _grammar_field(request)):
        raise Refusal(f"{reason} cannot be combined with {grammar}, whose grammar must be able to end", grammar)
    if not served.engine.takes_stop_controls and _grammar_field(request):
        # An outright ban of all that a grammar allows aborts some builds.
        biases = [(key, _STRONGEST_BIAS if bias is False else max(bias, _STRONGEST_BIAS)) for key, bias in biases]
    return biases, served.bans - set(request.stop_token_ids or ()) if ignores else frozenset()


def with_bans(biases: Biases, bans: frozenset[int]) -> Biases:
    return [*((key, bias) for key, bias in biases if key not in bans), *((token, False) for token in sorted(bans))]


def passed_body(request: Generation, served: Served, adds_prefix: bool = False) -> Json:
    """The request for the engine's own route, without its prompt."""
    biases, bans = _biases(request, served)
    strings, named = _stop_strings(request, served), []
    if served.engine.takes_stop_controls:
        named = [served.markers.ids[text] for text in strings if text in served.markers.ids]
        strings = [text for text in strings if text not in served.markers.ids]
    elif served.prints_special:
        strings += map(served.vocabulary.text, served.bans - bans)
    controls = Controls(
        biases=with_bans(biases, bans),
        bans_ends=bool(bans),
        stop_ids=frozenset((*served.contract.stop, *(request.stop_token_ids or ()), *named)) - bans,
        stop_strings=strings,
        min_tokens=request.min_tokens or 0,
        stops_on_special_text=any(map(served.markers.occur_in, strings)),
        adds_prefix=adds_prefix and "add_special_tokens" not in request.further,
    )
    shared = request.model_dump(include={"stream", "stream_options", "n", "seed"}, exclude_none=True)
    limit = {} if request.limit is None else {"max_tokens": request.limit}
    return served.engine.respelled(request.further) | shared | limit | served.engine.control_fields(controls)


def _sampling(request: Generation, served: Served, options: Json) -> Sampling:
    biases, bans = _biases(request, served)
    ours = (*_TEMPLATE_FIELDS, *_REPLY_FIELDS)
    further = {name: value for name, value in served.engine.respelled(request.further).items() if name not in ours}
    return Sampling(
        options=further | options | ({} if request.seed is None else {"seed": request.seed}),
        biases=biases,
        bans=bans,
        stop_ids=(served.bans - served.passable).union(request.stop_token_ids or ()),
        stop_strings=_stop_strings(request, served),
        limit=request.limit,
        min_tokens=request.min_tokens or 0,
        can_resume=_grammar_field(request) is None,
    )
