"""Generation that does not stop where it must, or stops where it must not."""

from collections.abc import Iterator
from functools import partial

from endmark.advice import Advice, Command
from endmark.checks.eos import overlooked_eos
from endmark.checks.findings import Problem, Rule, choose_token, set_key, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.needed import markup_before_answer, why_harmful
from endmark.checks.stop.turns import EndOfTurn
from endmark.contract.aspects import Difference
from endmark.contract.compare import Comparison
from endmark.contract.values import Edit, Known, NeededStops, Origin
from endmark.engines.chat_templates import not_rendered
from endmark.engines.registry import PROFILES
from endmark.formats.gguf import keys
from endmark.models.families import TURN_FORMATS
from endmark.models.names import ModelNames
from endmark.text import excerpt, listed

STOP_MISSING = Rule("""stop-missing: A token that must stop generation does not.
    The chat template, a source file or a list key such as `eos_token_ids` names a stop token that the engine generates
    past, or `suppress_tokens` bans it. The repair writes it to a free EOT or EOM key, or else to a fill-in-the-middle
    key that the model does not use. transformers reads only the EOS key, so for it the end-of-turn token becomes the
    EOS, unless the chat template writes the old EOS. No edit to a GGUF reaches vLLM. In a Hugging Face folder, the
    repair adds the token to `eos_token_id` in `generation_config.json`.""")
STOP_ON_TEXT = Rule("""stop-on-text: Ordinary text stops generation.
    A stop key, or a stale id in the source, names a token such as a comma. The repair corrects or removes the key.
    llama.cpp also stops on some tokens by their text, such as `</s>`, which is an HTML tag in Gemma 3 and Qwen. No key
    changes that, so it is a warning.""")
STOP_MID_TURN = Rule("""stop-mid-turn: Generation stops between the reasoning and the answer.
    The engine stops on a token that the chat template writes in the middle of a turn, such as gpt-oss's `<|end|>`. If
    a key causes it, the repair corrects or removes the key. If an Ollama `stop` parameter does, the repair writes a
    Modelfile without that parameter.""")


def needed(model: ResolvedModel) -> dict[str, object]:
    reasons, ids = model.stops.reasons, tuple(sorted(model.stops.reasons))
    before_answer = markup_before_answer(model, model.stops)
    stops = NeededStops(ids, model.stops.alternatives, partial(why_harmful, model, model.turns), before_answer)
    known = Known(stops, tuple(reason for token in ids for reason in reasons[token]))
    rendering = model.rendering if model.kind == "chat" else None
    return {"stop": not_rendered(rendering, known) if rendering and rendering.failure else known}


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    for difference in comparison.of("stop.strings"):
        yield _early_stop_strings(model, comparison, difference)
    for difference in comparison.of("stop", "mid-turn", "text", "tag"):
        yield from _early_stop(model, comparison, difference)
    missing = [token for token in comparison.tokens("stop", "missing") if token != overlooked_eos(model, comparison)]
    # Stopping on a token that the model cannot write would only hide that.
    if model.untrained and model.untrained.is_certain:
        missing = [token for token in missing if token != model.untrained.token]
    if missing:
        missing.sort(key=lambda token: token != model.stops.end_of_answer)
        yield _uncertain_stop(model, comparison, missing) or _missing_stop(model, comparison, missing)


def answers_never_stop(model: ResolvedModel, comparison: Comparison) -> bool:
    if model.turns.answer:
        return _runs_past(model.turns.answer, comparison)
    return (
        model.needed.eos in comparison.tokens("stop", "missing")
        and overlooked_eos(model, comparison) != model.needed.eos
    )


def _runs_past(end: EndOfTurn | None, comparison: Comparison) -> bool:
    return end is not None and end.sufficient.isdisjoint(comparison.applied.stops.certain)


def _missing_stop(model: ResolvedModel, comparison: Comparison, missing: list[int]) -> Problem:
    describe, stops, origin = model.vocabulary.describe_all, comparison.applied.stops, comparison.applied.origin
    every_answer, tool_calls = answers_never_stop(model, comparison), _runs_past(model.turns.call, comparison)
    actual = f"stops only on {describe(stops.ids)}" if stops.ids else "never stops"
    if banned := sorted(stops.suppressed.intersection(missing)):
        actual += f", because {keys.SUPPRESS} bans {describe(banned)}"
    # An engine that can hold one stop token misses the others with every model. In Hugging Face's files, a further
    # stop token that ends neither answers nor tool calls was left out by the model's authors.
    is_usual = not every_answer and (stops.reads_only_eos_key or (origin is Origin.HF_FILES and not tool_calls))
    is_minor = is_usual or (not every_answer and origin is Origin.CONVERTED_GGUF)
    return Problem(
        STOP_MISSING,
        f"{'answers' if every_answer else 'tool calls' if tool_calls else 'some answers'} will not stop",
        f"{'; '.join(_reason(model, token) for token in missing[:4])}, but {comparison.engine} {actual}",
        "" if model.is_hf_folder else PROFILES[comparison.engine].stop_advice(list(model.needed.stop)),
        edit=Edit("stop", tuple(missing), "add"),
        severity="warning" if is_minor else "error",
        only_if_chosen=is_usual,
    )


def _reason(model: ResolvedModel, token: int) -> str:
    evidence = model.stops.reasons[token][-1]
    return f"the {evidence.file} {evidence.said}" if token in model.stops.alternatives else str(evidence)


def _uncertain_stop(model: ResolvedModel, comparison: Comparison, missing: list[int]) -> Problem | None:
    end, source, describe = model.turns.answer, model.source, model.vocabulary.describe_all
    if source is None:
        return None
    # A role header that all roles share is the only sign of the turn's end, and the authors do not stop on it.
    is_header = end and end.is_role_header and missing == [end.token] and end.token in model.turns.answer_opening
    if is_header and source.eos_ids.usual and missing[0] not in model.stops.declared:
        evidence = (
            f"the chat template has no end-of-turn token, and {comparison.engine} generates past the next turn's role "
            f"header, {describe(missing)}, which the source's eos_token_id leaves out too"
        )
        return warning(
            STOP_MISSING, "answers may not stop", evidence, Advice("if they do not: ", set_key(f"eot={missing[0]}"))
        )
    if comparison.applied.stops.are_of_base_model:
        stops = describe(comparison.applied.stop)
        evidence = f"the adapter needs {describe(missing)}, but {comparison.engine} takes its base model's {stops}"
        ids = sorted({*model.needed.stop, *comparison.applied.stop})
        advice = f"pass eos_token_id={ids} to generate(), or merge the adapter and check the result"
        return warning(STOP_MISSING, "answers will not stop by default", evidence, advice)
    # A chat model's own generation config, which an adapter's folder lacks, will list its usual end-of-turn token.
    base = source.adapter.base if source.adapter and model.is_hf_folder and model.base is None else None
    if base and ModelNames(base).suggest_chat_model and all(model.vocabulary.text(t) in TURN_FORMATS for t in missing):
        evidence = f"the adapter's own files do not stop on {describe(missing)}, but its base model's may"
        advice = Advice("check the base or the merged model; or to be sure: ", set_key(f"eos={missing[0]}"))
        return warning(STOP_MISSING, "answers may not stop", evidence, advice)
    return None


def _early_stop(model: ResolvedModel, comparison: Comparison, difference: Difference) -> Iterator[Problem]:
    (token,), stops = difference.tokens, comparison.applied.stops
    if token in stops.by_string:
        return  # The user chose that stop string.
    named, by_keys = model.vocabulary.describe(token), [key for key, held in stops.by_key.items() if held == token]
    is_from_hf_files, edit = comparison.applied.origin is Origin.HF_FILES, Edit("stop", token, "remove")
    if is_from_hf_files:
        advice = Advice(f"take {token} out of the source's eos_token and eos_token_id")
    elif by_keys == [keys.EOS]:
        advice = choose_token(keys.EOS)
    else:
        advice = Advice("no GGUF key turns that off, but ", Command("serve"), " generates past the token")
    if difference.how == "mid-turn":
        summary = "replies will end after the reasoning, before the answer"
        evidence = f"the chat template writes {named} between reasoning and answer, but {comparison.engine} stops on it"
        yield Problem(STOP_MID_TURN, summary, evidence, advice, edit=edit, topic=token)
    elif difference.how == "text" and (by_keys or is_from_hf_files):
        evidence = (
            f"{by_keys[0] if by_keys else 'the eos_token_id of the source'} is {named}, which is not a special token"
        )
        yield Problem(STOP_ON_TEXT, "answers will end on ordinary text", evidence, advice, edit=edit, topic=token)
    elif difference.how == "tag" and token in stops.by_name and not by_keys:
        summary = f"generation stops early if the model writes {excerpt(model.vocabulary.text(token))}"
        evidence = f"{named} is ordinary text in this model, but {comparison.engine} takes that text for a stop token"
        yield warning(STOP_ON_TEXT, summary, evidence, advice, token)


def _early_stop_strings(model: ResolvedModel, comparison: Comparison, difference: Difference) -> Problem:
    early = difference.applied
    # A model that writes part of its own role header also writes the headers of its later messages.
    headers = set(map(model.vocabulary.text, set(model.turns.answer_opening) - set(model.needed.stop)))
    harmful = [text for text in comparison.applied.stops.strings if text in early or text in headers]
    evidence = f"the model writes {listed(map(excerpt, early))} before its answer, but that is a stop parameter"
    edit = Edit("stop.strings", harmful, "remove")
    return Problem(STOP_MID_TURN, "answers will be empty", evidence, edit=edit, topic=early)
