"""What is wrong with one training row."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from operator import eq
from typing import NamedTuple

from endmark.checks.training.rows import IGNORED_LABEL, Row, RowSource
from endmark.checks.training.serving import Serving

# How the usual prompt formats introduce an answer: Alpaca's, Vicuna's, Llama 2's, and those with special tokens.
_ANSWER_MARKER = re.compile(
    rb"\n[ #*]{0,6}(?:Response|Assistant|Answer|Output|Bot|AI|GPT|A)\**:|ASSISTANT:|### (?:Response|Assistant)"
    rb"|\[/INST\]|(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|turn>|<\|start\|>) ?(?:assistant|model)"
    rb"|<[^<>\s]{0,4}(?:[Aa]ssistant|bot|im_assistant)[^<>\s]{0,4}>"
)


class Cause(Enum):
    MASKED = auto()
    TRUNCATED = auto()
    SPLIT = auto()
    NOT_A_STOP = auto()
    ABSENT = auto()
    ABSENT_AFTER_DOCUMENT = auto()
    BOS_DOUBLED = auto()
    BOS_MISSING = auto()
    BOS_UNWANTED = auto()
    OTHER_FORMAT = auto()
    NOT_A_CHAT = auto()
    EMPTY_ANSWER = auto()
    NO_LOSS = auto()
    NO_ANSWER_IN_LOSS = auto()
    SHIFTED_LABELS = auto()


class RowFault(NamedTuple):
    cause: Cause
    start: int
    end: int
    """The place in the row's text."""
    token: int | None = None


class Verdict(NamedTuple):
    faults: list[RowFault]
    taught: list[int]
    """The stop tokens that are in the loss."""
    is_document: bool = False
    """Whether the row is plain text, with no prompt and answer."""


def judge(row: Row, serving: Serving) -> Verdict:
    if not row.has_loss(0, len(row.text) + 1):
        return Verdict([RowFault(Cause.NO_LOSS, 0, 0)], [])
    shifted = list(_realigned(row))
    headers = list(serving.answer_header.finditer(row.text))
    verdict = _judge_chat(row, headers, serving) if headers else _judge_other(row, serving)
    verdict.faults.extend([*shifted, *_bos_faults(row, serving, is_chat=bool(headers))])
    return verdict


def _realigned(row: Row) -> Iterator[RowFault]:
    """If each label is the next token, move the labels to their own tokens, so that the row can be judged."""
    ids, labels = row.ids, row.labels
    if labels == ids:
        return
    in_loss, own = len(labels) - labels.count(IGNORED_LABEL), sum(map(eq, ids, labels))
    if 2 * own < in_loss and 2 * sum(map(eq, ids[1:], labels)) > in_loss:
        first = next(index for index, label in enumerate(labels) if label != IGNORED_LABEL)
        row.labels = [IGNORED_LABEL, *labels[:-1]]
        yield RowFault(Cause.SHIFTED_LABELS, row.starts[first], row.starts[first + 1], labels[first])


def _judge_chat(row: Row, headers: list[re.Match[bytes]], serving: Serving) -> Verdict:
    text, verdict, has_answer = row.text, Verdict([], []), False
    for index, header in enumerate(headers, 1):
        start, limit = header.end(), headers[index].end() if index < len(headers) else len(text)
        if next_turn := serving.user_header.search(text, start, limit):
            limit = next_turn.end()
        is_last = index == len(headers) and not next_turn
        if is_last and not text[start:].strip():
            continue  # A generation prompt.
        if _judge_ending(row, start, limit, serving, verdict):
            has_answer = True
            if (end := serving.ends.search(text, start, limit)) and not text[start : end.start()].strip():
                verdict.faults.append(RowFault(Cause.EMPTY_ANSWER, *end.span()))
        elif row.has_loss(start, limit):
            has_answer = True
            # Some templates end an earlier answer otherwise than the last, and the model writes only the last.
            if is_last or not (verdict.taught or verdict.faults or index < len(headers)):
                verdict.faults.extend(_unended(row, limit))
    if not has_answer and not row.is_chunk:
        is_answer_masked = not row.is_truncated and text[headers[0].end() :].strip()
        masked = RowFault(Cause.NO_ANSWER_IN_LOSS, headers[0].end(), headers[0].end() + 1)
        verdict.faults.extend([masked] if is_answer_masked else _unended(row, len(text)))
    return verdict


def _judge_ending(row: Row, start: int, limit: int, serving: Serving, verdict: Verdict) -> bool:
    """Add to `verdict` how the answer at `start` ends. False if nothing ends it, or if it is not in the loss."""
    fault = None
    for end in serving.ends.finditer(row.text, start, limit):
        token, index = serving.end_tokens[end[0]], row.index_at(end.start())
        if not row.has_loss(start, end.end()):
            continue
        if token is None or (row.ids and row.ids[index] != token):
            fault = fault or RowFault(Cause.SPLIT, *end.span(), token)
        elif row.ids and row.labels[index] != token:
            # After the end of a turn, a masked stop token is padding, unless the template writes it there.
            if fault is None or token == serving.model.stops.end_of_answer:
                fault = RowFault(Cause.MASKED, *end.span(), token)
            break
        elif token not in serving.stops_everywhere:
            fault = fault or RowFault(Cause.NOT_A_STOP, *end.span(), token)
        else:
            verdict.taught.append(token)
            return True
    verdict.faults.extend([fault] if fault else [])
    return fault is not None


def _unended(row: Row, at: int) -> Iterator[RowFault]:
    if not row.is_chunk:
        yield RowFault(Cause.TRUNCATED if row.is_truncated and at == len(row.text) else Cause.ABSENT, at, at)


def _judge_other(row: Row, serving: Serving) -> Verdict:
    """A row in which the chat template's answer header does not occur."""
    text, marker = row.text, _ANSWER_MARKER.search(row.text)
    # A BOS may be part of a role header, and yet start a plain text.
    start = _after_bos(row, serving)[0]
    role_tokens = list(serving.role_tokens.finditer(text, start))
    has_ended = text.rstrip().endswith(tuple(serving.end_tokens))
    may_be_truncated = row.is_truncated or (row.is_truncated is None and not has_ended and not marker)
    is_own_format = row.source is RowSource.MESSAGES or (
        serving.answer_header_text and may_be_truncated and _starts_as_a_chat(row, serving)
    )
    marker = marker or (role_tokens[-1] if role_tokens and not is_own_format else None)
    has_masked_prompt = IGNORED_LABEL in row.labels[1:2] and not row.is_chunk
    has_answer = marker or is_own_format or has_masked_prompt or row.source is RowSource.PROMPT_AND_COMPLETION
    verdict = Verdict([], [], is_document=not has_answer)
    if serving.answer_header_text and not is_own_format:
        if marker:
            verdict.faults.append(RowFault(Cause.OTHER_FORMAT, marker.end() - len(marker[0].lstrip()), marker.end()))
        elif has_answer:
            verdict.faults.append(RowFault(Cause.NOT_A_CHAT if serving.is_base_model else Cause.OTHER_FORMAT, 0, 0))
        elif not serving.is_base_model:
            verdict.faults.append(RowFault(Cause.NOT_A_CHAT, 0, 0))
    if is_own_format and row.is_truncated:
        verdict.faults.extend(_unended(row, len(text)))
    elif not _judge_ending(row, marker.end() if marker else start, len(text), serving, verdict):
        if has_answer:
            verdict.faults.extend(_unended(row, len(text)))
        elif row.source is RowSource.IDS and not (row.is_truncated or row.is_chunk):
            verdict.faults.append(RowFault(Cause.ABSENT_AFTER_DOCUMENT, len(text), len(text)))
    return verdict


def _starts_as_a_chat(row: Row, serving: Serving) -> bool:
    return any(each.search(row.text) for each in (serving.role_tokens, serving.user_header, serving.system_header))


def _after_bos(row: Row, serving: Serving) -> tuple[int, int]:
    """Where the BOS tokens at the row's start end, and how many they are."""
    end = count = 0
    while bos := serving.bos.match(row.text, end + row.text.startswith(b" ", end)):
        end, count = bos.end(), count + 1
    return end, count


def _bos_faults(row: Row, serving: Serving, is_chat: bool) -> Iterator[RowFault]:
    end, count = _after_bos(row, serving)
    is_chat = is_chat or row.source is RowSource.MESSAGES
    starts = (serving.chat_starts if is_chat else serving.text_starts).values()
    sent = [serving.leading_bos(start) for start in starts] or [count]
    ids = row.ids
    if count > max(1, *sent):
        yield RowFault(Cause.BOS_DOUBLED, 0, end)
    elif len(ids) > 2 and ids[0] == ids[1] != ids[2] and not count and serving.model.vocabulary.is_control(ids[0]):
        yield RowFault(Cause.BOS_DOUBLED, 0, row.starts[2])
    elif row.is_chunk:
        return
    elif count < max(sent) and (is_chat or not count):
        yield RowFault(Cause.BOS_MISSING, 0, 0, max(starts, key=serving.leading_bos)[0])
    # Where BOS is also EOS, a block of joined documents may start with it by chance.
    elif count > min(sent) and (is_chat or (serving.is_base_model and not serving.ends.match(row.text))):
        yield RowFault(Cause.BOS_UNWANTED, 0, end)
