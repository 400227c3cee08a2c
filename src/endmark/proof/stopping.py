"""`verify`'s checks of generation: whether the engine stops, and which token the model ends its answers with."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from endmark.advice import Advice, Command
from endmark.backends.engine import Engine
from endmark.checks.model import ResolvedModel
from endmark.checks.token_keys import add_stops
from endmark.contract.compare import Comparison
from endmark.contract.vocabulary import TokenType
from endmark.formats.gguf import keys
from endmark.models.special_tokens import CHATML_TURN_START, REASONING_END, occurs_inside_an_answer
from endmark.proof.end_token import EndToken
from endmark.proof.outcome import Answer, Outcome, Result
from endmark.text import excerpt, listed

QUESTIONS = ("What is the capital of France?", "Say hello.", "What is two plus two? Answer in one word.")
_TOKENS = 96
_TOKENS_IF_WORDY = 384
_TOKENS_WITH_REASONING = 1024
# Under a lower limit, even a healthy model may end none of the answers.
_TOKENS_TO_JUDGE = 24
# A role's name at the start of a line, or straight after whatever the model wrote in place of a special token.
_NEW_TURN = re.compile(
    r"^\W*(?:user|human)\s*(?::|$)|\n\W*assistant\s*(?::|$)|[^\s-]assistant\n|\n### (?:Instruction|Response):",
    re.IGNORECASE | re.MULTILINE,
)

Ask = Callable[[str, int], Awaitable[Answer]]
"""Gives the model's greedy answer to a question, in at most so many tokens."""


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


async def answers_end(
    resolved: ResolvedModel, ask: Ask, end_token: EndToken, so_far: list[Outcome], max_tokens: int | None
) -> list[Outcome]:
    # Without a template the engine falls back on ChatML, which is worth a try if the model has its special tokens.
    if resolved.kind != "chat" and resolved.vocabulary.find(CHATML_TURN_START) is None:
        return [Outcome("answers-end", "skip", "the model has no chat template")]
    limit = max_tokens or (_TOKENS_WITH_REASONING if _has_reasoning(resolved) else _TOKENS)
    answers = [await ask(question, limit) for question in QUESTIONS]
    failure = next(_failures(resolved, answers, end_token), None)
    if not (failure or max_tokens or _has_reasoning(resolved) or _mostly_end(answers)):
        limit = _TOKENS_IF_WORDY
        answers = [await ask(question, limit) for question in QUESTIONS]
        failure = next(_failures(resolved, answers, end_token), None)
    result: Result = ("fail", failure) if failure else _whether_they_end(resolved, answers, limit, so_far)
    return [*end_token.outcomes(result[0] == "pass"), Outcome("answers-end", *result, tuple(answers))]


def asking(engine: Engine) -> Ask:
    return partial(_ask, engine)


async def _ask(engine: Engine, question: str, limit: int) -> Answer:
    chat = {"messages": [{"role": "user", "content": question}], "chat_template_kwargs": {"enable_thinking": False}}
    body = {"prompt": await engine.chat_text(chat), "n_predict": limit, "temperature": 0, "return_tokens": True}
    reply = await engine.client.call("/completion", body)
    return Answer(question, reply["content"], tuple(reply["tokens"]), has_ended=reply["stop_type"] == "eos")


def _has_reasoning(resolved: ResolvedModel) -> bool:
    return bool(resolved.turns.mid_turn) or resolved.vocabulary.find(REASONING_END) is not None


def _mostly_end(answers: list[Answer]) -> bool:
    return 2 * sum(answer.has_ended for answer in answers) > len(answers)


def _failures(resolved: ResolvedModel, answers: list[Answer], end_token: EndToken) -> Iterator[str]:
    """What is wrong with the answers, even with those that end later. The deepest cause comes first."""
    vocabulary, turns = resolved.vocabulary, resolved.turns
    junk = end_token.junk_among(token for answer in answers for token in answer.tokens)
    if spoiled := [answer for answer in answers if junk.intersection(answer.tokens)]:
        first = next(token for token in spoiled[0].tokens if token in junk)
        yield (
            f"{len(spoiled)} of {len(answers)} answers have junk in place of an end, such as "
            f"{vocabulary.describe(first)}: the weights need training, and no metadata will help"
        )
    chosen = Counter(token for answer in answers if (token := _missed_stop_token(resolved, answer)) is not None)
    headers = {*turns.opening, *turns.answer_opening, vocabulary.find(CHATML_TURN_START)} - {*resolved.needed.stop}
    for token, _ in chosen.most_common():
        named = vocabulary.describe(token)
        # Stopping there would cut the invented turn off, and leave a model that cannot end its own.
        if token in headers or (end_token.untrained and end_token.untrained.is_certain):
            yield f"the model does not end its answer, but goes on with {named} and an invented turn: it needs training"
        else:
            slot = next((patch.key for patch in add_stops(resolved, [token]) or ()), keys.EOT)
            cause = f"the model ends its answer with {named}, but the engine does not stop"
            yield Advice(f"{cause}; repair it with: ", Command("fix", "--set", f"{slot}={token}"))
    special = [vocabulary.text(token) for token in (*resolved.needed.stop, *turns.delimiters)]
    for text in (answer.text for answer in answers if answer.has_ended or resolved.kind == "chat"):
        leaked = [each for each in special if each in text and not occurs_inside_an_answer(each)]
        if (leaked and not turns.mid_turn.intersection(turns.delimiters)) or _NEW_TURN.search(text):
            yield f'an answer contains a special token or an invented turn: "{excerpt(text, 200)}"'


def _whether_they_end(resolved: ResolvedModel, answers: list[Answer], limit: int, so_far: list[Outcome]) -> Result:
    ended, count = sum(answer.has_ended for answer in answers), len(answers)
    if _mostly_end(answers):
        return "pass", f"{ended} of {count} answers end by themselves in {limit} tokens"
    never = f"the model generated no stop token in {count - ended} of {count} answers of {limit} tokens"
    if resolved.kind != "chat" or _has_reasoning(resolved):
        return "skip", f"{never}, which is normal for a {'reasoning' if _has_reasoning(resolved) else 'base'} model"
    if limit < (_TOKENS_IF_WORDY if ended else _TOKENS_TO_JUDGE):
        return "skip", f"{never}, which may be too few; raise --max-tokens"
    if failed := [outcome.name for outcome in so_far if outcome.status == "fail"]:
        return "fail", f"{never}; fix what {listed(failed)} found before you suspect the weights"
    if limit < _TOKENS_IF_WORDY:
        return "fail", f"{never}: the weights need training, unless the model is wordy and --max-tokens too low"
    if not resolved.is_hf_folder and not {"ids", "chats"} <= {each.name for each in so_far if each.status == "pass"}:
        advice = "pass --source to rule out the tokenizer and the chat template"
        return "fail", f"{never}: the weights may need training; {advice}"
    return "fail", f"{never}: the weights need training, and no metadata will help"


def _missed_stop_token(resolved: ResolvedModel, answer: Answer) -> int | None:
    """Returns the first special token after the answer's text that the engine did not stop on."""
    vocabulary, turns, tokens = resolved.vocabulary, resolved.turns, answer.tokens
    last = tokens[-1:] if answer.has_ended else ()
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
