"""The findings about training rows. Each is an error where it touches most rows, and otherwise a warning."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from endmark.checks.findings import Finding, MarkedText, Problem, Rule, Severity
from endmark.checks.training.faults import Cause, RowFault
from endmark.checks.training.rows import IGNORED_LABEL, Row, RowSource
from endmark.checks.training.serving import Serving
from endmark.checks.training.survey import OF_THE_ENDING, Survey, Tally
from endmark.formats.template.skeleton import REASONING, TOOL_CALLS
from endmark.text import excerpt, listed

EOS_MASKED = Rule("""training-eos-masked: The token that ends an answer is masked out of the loss.
    The model never learns to write it. Either `pad_token` is the same token and the collator masks by id, as
    `DataCollatorForLanguageModeling` does, or the loss mask ends one token early.""")
EOS_TRUNCATED = Rule("""training-eos-truncated: `max_length` truncates answers, and their EOS with them.
    It is an error if most rows are left with no complete answer. A long chat whose earlier answers are complete still
    teaches the model to stop, and counts only towards a warning.""")
EOS_SPLIT = Rule("""training-eos-split: The end-of-turn token is split into several tokens.
    The tokenizer that made the ids does not have it as a special token. The model learns to spell it, and no engine
    stops on the pieces.""")
EOS_MISSING = Rule("""training-eos-missing: Answers do not end on a token that the engine stops on.
    Nothing follows them, or a token that is not among the engine's stop tokens does. It is only a warning for
    plain documents, for a `text` column that is no chat, and for a template that has no end-of-turn token.""")
BOS_DOUBLED = Rule("""training-bos-doubled: Rows start with two BOS tokens, and the engine will send one.
    Usually the chat template wrote one into a `text` column, and the tokenizer added another.""")
BOS_MISSING = Rule("""training-bos-missing: Rows lack the BOS that the engine will send.
    Usually the text was tokenized with `add_special_tokens=False`, or was truncated from the left.""")
BOS_UNWANTED = Rule("""training-bos-unwanted: Rows start with a BOS that the engine will not send.
    The tokenizer adds it to a `text` column, and the chat template does not write it. This is a warning.""")
FORMAT = Rule("""training-format: The rows are in another format than the chat template that will be served.
    A model that is trained on Alpaca's `### Response:` answers well only when it is prompted that way. Plain text for a
    chat model is a warning, and plain text for a base model is no finding.""")
NO_LOSS = Rule("""training-no-loss: Nothing in a row is in the loss, or none of its answers is.
    Usually `max_length` ends the row within the prompt, or the collator's response template does not occur in it.""")
EMPTY_ANSWER = Rule("""training-empty-answer: An empty answer is in the loss.
    The model learns to stop before it has said anything. Usually the text was rendered with
    `add_generation_prompt=True`, and the trainer appended an EOS. This is a warning.""")
LABELS_SHIFTED = Rule("""training-labels-shifted: Each label is the next token.
    Models in transformers shift the labels themselves, so such a model learns to predict the token after the next. This
    is a warning, because a loss function of your own may expect it.""")
ROLE_DROPPED = Rule("""training-role-dropped: The chat template leaves out messages that the data has.
    They are of a role that it does not know, or are tool calls. The model is trained on answers to what it never saw.
    If it leaves out the reasoning of the last answer, that is a warning.""")
BAD_ROW = Rule("""training-bad-row: A row cannot be used.
    It is not JSON, has none of the known columns or a value of the wrong type, or makes the chat template raise an
    error. The other rows are still checked.""")

_NEVER_STOPS = "the model will not learn to stop"
_BEFORE, _MARKED, _AFTER = 44, 40, 24


class _Words(NamedTuple):
    rule: Rule
    summary: str
    label: str
    """For the marked place."""
    advice: str
    may_be_error: bool = True
    engines: tuple[str, ...] = ()
    """Those that it concerns, if not all."""


def training_findings(survey: Survey) -> list[Finding]:
    tallies, engines = survey.tallies(), survey.serving.engines
    of_ending = {cause: tally.rows_without_a_stop for cause, tally in tallies.items() if cause in OF_THE_ENDING}
    findings = []
    for cause, tally in tallies.items():
        words, touched = _words(cause, tally, survey.serving), of_ending.get(cause, tally.rows)
        # Several causes may share the rows that teach no stop. The commonest one answers for them all.
        if cause in of_ending and touched == max(of_ending.values()):
            touched = sum(of_ending.values())
        severity = severity_by_share(touched if words.may_be_error else 0, survey.rows)
        summary = f"{words.summary} in {_share(tally.rows, survey.rows)}"
        if cause in OF_THE_ENDING:
            summary = f"{_NEVER_STOPS if severity == 'error' else 'some answers may not stop'}: {summary}"
        evidence = _quoted(tally.row, tally.fault, words.label)
        problem = Problem(words.rule, summary, evidence, words.advice, severity=severity)
        findings.append(problem.finding(words.engines or engines))
    return [*findings, *(problem.finding(engines) for problem in (*_dropped(survey), *_bad_rows(survey)))]


def without_template(chats: int, rows: int, first: str) -> Problem:
    return Problem(
        FORMAT,
        f"the model has no chat template, and there are messages in {_share(chats, rows)}",
        f"{first} is the first; an engine will refuse such chats, or guess a format",
        "give the tokenizer a chat_template, as SFTConfig(chat_template_path=...) does, save it, and check with that",
        severity=severity_by_share(chats, rows),
    )


def dropped_by_trainer(dropped: int, rows: int, max_length: int) -> Problem:
    return Problem(
        NO_LOSS,
        f"the trainer has dropped {_share(dropped, rows)}, which have nothing in the loss",
        f"max_length is {max_length:,}, and ends them within the prompt",
        "raise max_length",
        severity=severity_by_share(dropped, rows),
    )


def severity_by_share(touched: int, rows: int) -> Severity:
    return "error" if 2 * touched > rows else "warning"


def _share(count: int, rows: int) -> str:
    return f"{count:,} of {rows:,} {'row' if rows == 1 else 'rows'}"


def _quoted(row: Row, fault: RowFault, label: str) -> MarkedText:
    def text(start: int, end: int) -> str:
        return row.text[max(0, start) : end].decode(errors="ignore")

    start, end = fault.start, min(fault.end, fault.start + _MARKED)
    reach = end + _AFTER + (0 if start else _BEFORE)
    before = f"{row.name}: {'…' if start > _BEFORE else ''}{text(start - _BEFORE, start)}"
    return MarkedText(before, text(start, end), text(end, reach) + ("…" if reach < len(row.text) else ""), label)


def _words(cause: Cause, tally: Tally, serving: Serving) -> _Words:
    row, token, describe = tally.row, tally.fault.token, serving.model.vocabulary.describe_all
    named = describe([] if token is None else [token])
    match cause:
        case Cause.MASKED:
            return _masked(row, tally.fault, serving)
        case Cause.TRUNCATED:
            label = f"the row is truncated here, at {len(row.ids):,} tokens" if row.ids else "max_length ends it here"
            advice = "raise max_length, or leave out the rows that are longer"
            return _Words(EOS_TRUNCATED, "max_length truncates an answer and its EOS", label, advice)
        case Cause.SPLIT:
            return _split(row, tally.fault, serving)
        case Cause.NOT_A_STOP:
            deaf = {engine: stops for engine, stops in serving.stops.items() if token not in stops}
            label = f"{listed(deaf)} will stop only on {describe(sorted(frozenset().union(*deaf.values())))}"
            advice = (
                f"set the tokenizer's eos_token to {excerpt(serving.model.vocabulary.text(token or 0))}, as "
                f"SFTConfig(eos_token=...) does, and add {token} to generation_config.eos_token_id"
            )
            return _Words(
                EOS_MISSING, f"answers end on {named}, which is no stop token,", label, advice, True, (*deaf,)
            )
        case Cause.ABSENT | Cause.ABSENT_AFTER_DOCUMENT:
            return _absent(row, serving, is_document=cause is Cause.ABSENT_AFTER_DOCUMENT)
        case Cause.BOS_DOUBLED:
            advice = (
                "give the trainer messages and not a rendered text, or take the BOS out of the text, or tokenize it "
                "with add_special_tokens=False"
            )
            if row.source in (RowSource.TEXT, RowSource.PROMPT_AND_COMPLETION):
                advice += ", as TRL's SFTTrainer does for such a text from release 1.21"
            return _Words(BOS_DOUBLED, "BOS is doubled", "the engine will not send both", advice)
        case Cause.BOS_MISSING:
            advice = "start each row with bos_token: tokenize with add_special_tokens=True, and truncate on the right"
            advice = "start the chat template with {{ bos_token }}" if row.source is RowSource.MESSAGES else advice
            return _Words(BOS_MISSING, "BOS is missing", f"the engine will send {named} first", advice)
        case Cause.BOS_UNWANTED:
            advice = "tokenize with add_special_tokens=False, or start the chat template with {{ bos_token }}"
            return _Words(BOS_UNWANTED, "there is a BOS", "the engine will not send this", advice, False)
        case Cause.OTHER_FORMAT | Cause.NOT_A_CHAT:
            return _other_format(serving, has_answers=cause is Cause.OTHER_FORMAT)
        case Cause.NO_LOSS | Cause.NO_ANSWER_IN_LOSS:
            advice = "make the collator's response template the chat template's own role header, as it is tokenized"
            advice = "raise max_length, which ends the row within the prompt" if row.is_truncated else advice
            if cause is Cause.NO_LOSS:
                return _Words(NO_LOSS, "nothing is in the loss", f"every label is {IGNORED_LABEL}", advice)
            return _Words(NO_LOSS, "no answer is in the loss", f"the answer's labels are {IGNORED_LABEL}", advice)
        case Cause.EMPTY_ANSWER:
            advice = "render training text with add_generation_prompt=False, and remove rows that have no answer"
            return _Words(EMPTY_ANSWER, "an answer is empty", "the answer ends at once", advice, False)
        case Cause.SHIFTED_LABELS:
            label, advice = f"its label is the next token, {named}", "make labels a copy of input_ids; the model shifts"
            return _Words(LABELS_SHIFTED, "the labels are already shifted", label, advice, False)


def _masked(row: Row, fault: RowFault, serving: Serving) -> _Words:
    index = row.index_at(fault.start)
    words = _Words(
        EOS_MASKED,
        "EOS is masked out of the loss",
        f"label {row.labels[index]}, though the answer before it is in the loss",
        "extend the loss mask over the end-of-turn token; for assistant_only_loss, put it inside the chat template's "
        "{% generation %} block",
    )
    if fault.token is None or fault.token != serving.pad:
        return words
    by_id = "give the tokenizer another pad_token, or use a collator that masks by position"
    masked = {token for token, label in zip(row.ids[1:], row.labels[1:], strict=True) if label == IGNORED_LABEL}
    if masked == {fault.token} or row.has_loss(fault.end, fault.end + 1):
        named = serving.model.vocabulary.describe(fault.token)
        return words._replace(label=f"label {row.labels[index]}, because pad_token is also {named}", advice=by_id)
    return words._replace(advice=f"{words.advice}. It is also the pad_token, so if the collator masks by id, {by_id}")


def _split(row: Row, fault: RowFault, serving: Serving) -> _Words:
    summary, text = "the end-of-turn token is split", excerpt(row.text[fault.start : fault.end].decode())
    if fault.token is None:
        advice = f"add {text} with add_special_tokens, make it the eos_token, and call resize_token_embeddings"
        return _Words(EOS_SPLIT, f"{summary} into several tokens", "this is not a token of the model", advice)
    count = row.index_at(fault.end - 1) - row.index_at(fault.start) + 1
    label = f"{count} tokens, where the engine stops on {serving.model.vocabulary.describe(fault.token)}"
    advice = "tokenize with the model's own tokenizer, and without split_special_tokens=True"
    return _Words(EOS_SPLIT, f"{summary} into several tokens", label, advice)


def _absent(row: Row, serving: Serving, is_document: bool) -> _Words:
    model = serving.model
    is_chat = row.source is RowSource.MESSAGES or serving.answer_header.search(row.text)
    end = model.stops.end_of_answer if is_chat else model.needed.eos
    text = "an eos_token" if end is None else excerpt(model.vocabulary.text(end))
    words = _Words(EOS_MISSING, "no stop token ends the answer", f"{text} must follow", f"append {text} to each answer")
    if is_document:
        advice = f"append {text} to each document, if the model is to end its texts"
        return words._replace(summary="no EOS ends the text", advice=advice, may_be_error=False)
    if row.source is RowSource.MESSAGES and model.turns.answer and model.turns.answer.is_role_header:
        advice = f"the chat template writes nothing after the last answer, so have the trainer append {text}"
        return words._replace(advice=advice, may_be_error=False)
    if row.source is RowSource.MESSAGES:
        return words._replace(advice=f"make the chat_template write {text} after each answer, the last one too")
    if row.source is RowSource.TEXT and not is_chat:
        advice = f"{words.advice}, unless the trainer does; TRL's SFTTrainer appends eos_token"
        return words._replace(advice=advice, may_be_error=False)
    if row.source is RowSource.TEXT:
        return words._replace(advice=f"{words.advice}, or let endmark.check_training show that the trainer does")
    return words._replace(advice=f"{words.advice}, and make sure that max_length leaves it there")


def _other_format(serving: Serving, has_answers: bool) -> _Words:
    label = f'the engine will send "{excerpt(serving.answer_header_text)}" before an answer'
    advice = "give the trainer messages with the roles user and assistant, or set chat_template to this format"
    if has_answers:
        return _Words(FORMAT, "prompts will have another format than the trained text", label, advice)
    advice = f"if the model is to answer chats this way, {advice}"
    return _Words(FORMAT, "the model has a chat template, but the text is not a chat", label, advice, False)


def _dropped(survey: Survey) -> Iterator[Problem]:
    for part, (first, count) in survey.dropped.items():
        what = part if part in (REASONING, TOOL_CALLS) else f'messages of the role "{excerpt(part, 40)}"'
        instead = {REASONING: "", TOOL_CALLS: ", or write the calls into the message's content"}
        advice = instead.get(part, ", or move their text into a user or assistant message")
        problem = Problem(
            ROLE_DROPPED,
            f"the chat template leaves out {what} in {_share(count, survey.chats)}",
            f"{first} has {what}, and its rendered text does not",
            f"train with a chat_template that renders {'it' if part == REASONING else 'them'}{advice}",
        )
        yield replace(problem, severity="warning" if part == REASONING else severity_by_share(count, survey.chats))


def _bad_rows(survey: Survey) -> Iterator[Problem]:
    if not survey.bad_rows:
        return
    names: dict[str, list[str]] = {}
    for name, why in survey.first_bad_rows:
        names.setdefault(why, []).append(name)
    evidence = [f"{listed(each, most=len(each))}: {why}" for why, each in names.items()]
    if unnamed := survey.bad_rows - len(survey.first_bad_rows):
        evidence.append(f"and {unnamed:,} more")
    rows = survey.rows + survey.bad_rows
    summary = f"{_share(survey.bad_rows, rows)} cannot be used"
    severity = severity_by_share(survey.bad_rows, rows)
    yield Problem(BAD_ROW, summary, "; ".join(evidence), "correct or remove them", severity=severity)
