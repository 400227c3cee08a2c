"""Whether a generator stops, and where it would like to."""

import re
from collections import Counter

from endmark.backends.client import Json
from endmark.backends.engine import Engine
from endmark.checks.model import ResolvedModel
from endmark.checks.token_keys import add_stops
from endmark.contract.compare import Differences
from endmark.contract.vocabulary import TokenType
from endmark.formats.gguf import keys
from endmark.proof.outcome import Outcome, Result
from endmark.text import excerpt, listed

QUESTIONS = ("What is the capital of France?", "Say hello.", "What is two plus two? Answer in one word.")
_TOKENS = 96
_TOKENS_IF_WORDY = 384
_TOKENS_WITH_REASONING = 1024
_INSIDE_AN_ANSWER = re.compile(r"think|thought|reason|channel|message\|>|answer|response|tool", re.IGNORECASE)
_NEW_TURN = re.compile(r"^\W*(?:user|human)\s*(?::|$)", re.IGNORECASE | re.MULTILINE)


def stop_set(resolved: ResolvedModel, differences: Differences) -> Result:
    """`differences` are those to an engine in which the model was made to choose each id."""
    describe = resolved.vocabulary.describe_all
    if passed := differences.tokens("stop", "missing"):
        return "fail", f"the engine runs past {describe(passed)}"
    if early := differences.tokens("stop", "mid-turn", "text"):
        return "fail", f"the engine stops on {describe(early)}, where an answer must go on"
    if not resolved.needed.stop:
        return "skip", "nothing names an end for this model"
    return "pass", f"the engine stops on {describe(resolved.needed.stop)}"


async def answers_end(resolved: ResolvedModel, engine: Engine, so_far: list[Outcome]) -> Result:
    # Without a template the engine falls back on ChatML, which is worth a try if the model knows its markers.
    if resolved.kind != "chat" and resolved.vocabulary.find("<|im_start|>") is None:
        return "skip", "the model has no chat template"
    reasons = bool(resolved.turns.mid_turn) or resolved.vocabulary.find("</think>") is not None
    limit = _TOKENS_WITH_REASONING if reasons else _TOKENS
    replies = [await _ask(engine, question, limit) for question in QUESTIONS]
    is_wordy = not any(
        reply["stop_type"] != "eos" and _end_that_was_passed(resolved, reply) is not None for reply in replies
    )
    if is_wordy and not (reasons or _mostly_end(replies)):
        limit = _TOKENS_IF_WORDY
        replies = [await _ask(engine, question, limit) for question in QUESTIONS]
    chosen = Counter(token for reply in replies if (token := _end_that_was_passed(resolved, reply)) is not None)
    if chosen:
        token = chosen.most_common(1)[0][0]
        slot = next((edit.key for edit in add_stops(resolved, [token]) or ()), keys.EOT)
        cause = f"the model ends its answer with {resolved.vocabulary.describe(token)}, and the engine goes on"
        return "fail", f"{cause}; repair it with: `endmark fix --set {slot}={token}`"
    ended = [reply for reply in replies if reply["stop_type"] == "eos"]
    markers = [resolved.vocabulary.text(token) for token in (*resolved.needed.stop, *resolved.turns.delimiters)]
    for text in (reply["content"] for reply in (replies if resolved.kind == "chat" else ended)):
        leaked = [marker for marker in markers if marker in text and not _INSIDE_AN_ANSWER.search(marker)]
        if (leaked and not resolved.turns.mid_turn.intersection(resolved.turns.delimiters)) or _NEW_TURN.search(text):
            return "fail", f'an answer holds a marker or a turn of its own: "{excerpt(text, 200)}"'
    if _mostly_end(replies):
        return "pass", f"{len(ended)} of {len(replies)} answers end by themselves in {limit} tokens"
    never = f"the model chose no end token in {len(replies) - len(ended)} of {len(replies)} answers of {limit} tokens"
    if resolved.kind != "chat" or reasons:
        return "skip", f"{never}, as a {'reasoning' if reasons else 'base'} model may not"
    if failed := [outcome.name for outcome in so_far if outcome.status == "fail"]:
        return "fail", f"{never}; mend what {listed(failed)} found before you doubt the weights"
    if not {"ids", "chats"} <= {outcome.name for outcome in so_far if outcome.status == "pass"}:
        return "fail", f"{never}: the weights may need training, if --source finds its tokenizer and template right"
    return "fail", f"{never}: the weights need training, and no metadata will help"


def _mostly_end(replies: list[Json]) -> bool:
    return 2 * sum(reply["stop_type"] == "eos" for reply in replies) > len(replies)


async def _ask(engine: Engine, question: str, limit: int) -> Json:
    chat = {"messages": [{"role": "user", "content": question}], "chat_template_kwargs": {"enable_thinking": False}}
    prompt = await engine.chat_text(chat)
    body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "return_tokens": True}
    reply: Json = await engine.client.call("/completion", body)
    return reply


def _end_that_was_passed(resolved: ResolvedModel, reply: Json) -> int | None:
    """The first special token after the answer's text that the engine did not stop on."""
    vocabulary, turns, tokens = resolved.vocabulary, resolved.turns, reply["tokens"]
    last = tokens[-1:] if reply["stop_type"] == "eos" else []
    inner = turns.answer.enough if turns.answer and turns.answer.enough.intersection(last) else frozenset()
    has_text = False
    for token in tokens[: len(tokens) - len(last)]:
        if token in resolved.needed.stop and token not in inner:
            return int(token)
        if token not in vocabulary or token in turns.mid_turn or token in inner:
            continue
        is_marker = vocabulary.type(token) == TokenType.CONTROL or vocabulary.text(token).startswith("<|")
        if is_marker and has_text and not _INSIDE_AN_ANSWER.search(vocabulary.text(token)):
            return int(token)
        has_text = has_text or not is_marker
    return None
