"""`verify`'s checks of generation: whether the engine stops, and which token the model ends its answers with."""

import re
from collections import Counter

from endmark.advice import Advice, Command
from endmark.backends.client import Json
from endmark.backends.engine import Engine
from endmark.checks.model import ResolvedModel
from endmark.checks.token_keys import add_stops
from endmark.contract.compare import Comparison
from endmark.contract.vocabulary import TokenType
from endmark.formats.gguf import keys
from endmark.models.special_tokens import CHATML_TURN_START, REASONING_END, occurs_inside_an_answer
from endmark.proof.outcome import Outcome, Result
from endmark.text import excerpt, listed

QUESTIONS = ("What is the capital of France?", "Say hello.", "What is two plus two? Answer in one word.")
_TOKENS = 96
_TOKENS_IF_WORDY = 384
_TOKENS_WITH_REASONING = 1024
_NEW_TURN = re.compile(r"^\W*(?:user|human)\s*(?::|$)", re.IGNORECASE | re.MULTILINE)


def stop_set(resolved: ResolvedModel, differences: Comparison) -> Result:
    """`differences` come from an engine in which the model was forced to generate each candidate stop token."""
    describe = resolved.vocabulary.describe_all
    if passed := differences.tokens("stop", "missing"):
        return "fail", f"the engine does not stop on {describe(passed)}"
    if early := differences.tokens("stop", "mid-turn", "text"):
        return "fail", f"the engine stops on {describe(early)}, where an answer must continue"
    if not resolved.needed.stop:
        return "skip", "no stop token is known for this model"
    return "pass", f"the engine stops on {describe(resolved.needed.stop)}"


async def answers_end(resolved: ResolvedModel, engine: Engine, so_far: list[Outcome]) -> Result:
    # Without a template the engine falls back on ChatML, which is worth a try if the model has its special tokens.
    if resolved.kind != "chat" and resolved.vocabulary.find(CHATML_TURN_START) is None:
        return "skip", "the model has no chat template"
    has_reasoning = bool(resolved.turns.mid_turn) or resolved.vocabulary.find(REASONING_END) is not None
    limit = _TOKENS_WITH_REASONING if has_reasoning else _TOKENS
    replies = [await _ask(engine, question, limit) for question in QUESTIONS]
    is_wordy = not any(
        reply["stop_type"] != "eos" and _missed_stop_token(resolved, reply) is not None for reply in replies
    )
    if is_wordy and not (has_reasoning or _mostly_end(replies)):
        limit = _TOKENS_IF_WORDY
        replies = [await _ask(engine, question, limit) for question in QUESTIONS]
    chosen = Counter(token for reply in replies if (token := _missed_stop_token(resolved, reply)) is not None)
    if chosen:
        token = chosen.most_common(1)[0][0]
        slot = next((patch.key for patch in add_stops(resolved, [token]) or ()), keys.EOT)
        cause = f"the model ends its answer with {resolved.vocabulary.describe(token)}, but the engine does not stop"
        return "fail", Advice(f"{cause}; repair it with: ", Command("fix", "--set", f"{slot}={token}"))
    ended = [reply for reply in replies if reply["stop_type"] == "eos"]
    special = [resolved.vocabulary.text(token) for token in (*resolved.needed.stop, *resolved.turns.delimiters)]
    for text in (reply["content"] for reply in (replies if resolved.kind == "chat" else ended)):
        leaked = [each for each in special if each in text and not occurs_inside_an_answer(each)]
        if (leaked and not resolved.turns.mid_turn.intersection(resolved.turns.delimiters)) or _NEW_TURN.search(text):
            return "fail", f'an answer contains a special token or an invented turn: "{excerpt(text, 200)}"'
    if _mostly_end(replies):
        return "pass", f"{len(ended)} of {len(replies)} answers end by themselves in {limit} tokens"
    never = (
        f"the model generated no stop token in {len(replies) - len(ended)} of {len(replies)} answers of {limit} tokens"
    )
    if resolved.kind != "chat" or has_reasoning:
        return "skip", f"{never}, which is normal for a {'reasoning' if has_reasoning else 'base'} model"
    if failed := [outcome.name for outcome in so_far if outcome.status == "fail"]:
        return "fail", f"{never}; fix what {listed(failed)} found before you suspect the weights"
    if not {"ids", "chats"} <= {outcome.name for outcome in so_far if outcome.status == "pass"}:
        return (
            "fail",
            f"{never}: the weights may need training; pass --source to rule out the tokenizer and the chat template",
        )
    return "fail", f"{never}: the weights need training, and no metadata will help"


def _mostly_end(replies: list[Json]) -> bool:
    return 2 * sum(reply["stop_type"] == "eos" for reply in replies) > len(replies)


async def _ask(engine: Engine, question: str, limit: int) -> Json:
    chat = {"messages": [{"role": "user", "content": question}], "chat_template_kwargs": {"enable_thinking": False}}
    prompt = await engine.chat_text(chat)
    body = {"prompt": prompt, "n_predict": limit, "temperature": 0, "return_tokens": True}
    reply: Json = await engine.client.call("/completion", body)
    return reply


def _missed_stop_token(resolved: ResolvedModel, reply: Json) -> int | None:
    """Returns the first special token after the answer's text that the engine did not stop on."""
    vocabulary, turns, tokens = resolved.vocabulary, resolved.turns, reply["tokens"]
    last = tokens[-1:] if reply["stop_type"] == "eos" else []
    inner = turns.answer.sufficient if turns.answer and turns.answer.sufficient.intersection(last) else frozenset()
    has_text = False
    for token in tokens[: len(tokens) - len(last)]:
        if token in resolved.needed.stop and token not in inner:
            return int(token)
        if token not in vocabulary or token in turns.mid_turn or token in inner:
            continue
        is_special = vocabulary.type(token) == TokenType.CONTROL or vocabulary.text(token).startswith("<|")
        if is_special and has_text and not occurs_inside_an_answer(vocabulary.text(token)):
            return int(token)
        has_text = has_text or not is_special
    return None
