"""Surveys a file of training data, as a trainer would turn it into rows."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from endmark.checks.findings import Finding, Skipped
from endmark.checks.training.rows import Row, RowSource
from endmark.checks.training.rules import training_findings, without_template
from endmark.checks.training.serving import Serving
from endmark.checks.training.survey import Survey
from endmark.errors import DataError
from endmark.formats.data.examples import (
    AlpacaExample,
    ChatExample,
    Example,
    TextExample,
    TokenizedExample,
    UnusableRow,
    example_of,
    unwrapped,
)
from endmark.formats.data.records import Record, read_records
from endmark.text import counted, excerpt, listed
from endmark.training.chats import ChatRenderer
from endmark.training.token_rows import rows_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 4096
_TEXTS_PER_CALL = 512
_NO_TOKENIZER = "could not verify --max-length, because this kind of vocabulary needs its source; name it with --source"


def check_data(path: Path, serving: Serving, max_length: int | None) -> tuple[list[Finding], list[Skipped]]:
    check = _DataCheck(serving, max_length)
    batches = map(check.rows_of, _batches(chain.from_iterable(map(unwrapped, read_records(path)))))
    # Tokenizing takes longest, and leaves the interpreter free to read and render the next batch.
    for rows in batches if max_length is None else _one_behind(check.truncated, batches):
        for row in rows:
            check.survey.add(row)
    survey, unrendered = check.survey, check.chats_without_template
    if not check.kinds:
        causes = (
            f"it has no usable row of JSONL, JSON or Parquet; {name}: {why}" for name, why in survey.first_bad_rows
        )
        raise DataError(f"{path}: {next(causes, 'it has no rows')}")
    findings = training_findings(survey)
    if unrendered:
        problem = without_template(unrendered, survey.rows + unrendered, check.first_chat)
        findings.append(problem.finding(serving.engines))
    return findings, [Skipped("training", reason) for reason in check.not_verified()]


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        if (size := size + record.size) > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    yield batch


def _one_behind(work: Callable[[list[Row]], list[Row]], batches: Iterable[list[Row]]) -> Iterator[list[Row]]:
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(work, [])
        for batch in batches:
            done, pending = pending, thread.submit(work, batch)
            yield done.result()
        yield pending.result()


class _DataCheck:
    def __init__(self, serving: Serving, max_length: int | None) -> None:
        self.survey = Survey(serving)
        self.chats_without_template, self.first_chat = 0, ""
        self._serving, self._max_length = serving, max_length
        self._renderer = ChatRenderer(serving)
        self.kinds: set[type] = set()
        self._conversions: dict[str, None] = {}
        self._lacks_tokenizer = False
        needed, spell = serving.model.needed, serving.spellings.__getitem__
        self._prefix, self._suffix = (b"".join(map(spell, tokens)) for tokens in (needed.prefix, needed.suffix))
        self._eos = serving.variables.get("eos_token", "")

    def rows_of(self, records: list[Record]) -> list[Row]:
        examples = [(record.name, self._example(record)) for record in records]
        chats = [(name, each) for name, each in examples if isinstance(each, ChatExample)]
        rendered = self._renderer.render(chats) if self._renderer.templates else None
        rows: list[Row] = []
        for name, example in examples:
            try:
                if isinstance(example, UnusableRow):
                    raise example
                if isinstance(example, TokenizedExample):
                    rows += self._tokenized_rows(name, example)
                elif isinstance(example, TextExample):
                    rows.append(self._text_row(name, example))
                elif rendered is None:
                    self.chats_without_template += 1
                    self.first_chat = self.first_chat or name
                elif (chat := next(rendered)).failure:
                    raise UnusableRow(chat.failure)
                else:
                    rows.append(self._chat_row(name, example, chat.text, chat.dropped))
            except UnusableRow as error:
                self.survey.add_bad_row(name, str(error))
            except UnicodeEncodeError:
                self.survey.add_bad_row(name, "it is not UTF-8, or has half of a surrogate pair")
        return rows

    def not_verified(self) -> Iterator[str]:
        if self.survey.rows and self.kinds - {TokenizedExample}:
            yield (
                f"checked the text of {counted(self.survey.rows, 'row')}, but could not verify the labels, because the "
                "trainer makes them; endmark.check_training(trainer) reads its real batches"
            )
            if self._max_length is None:
                yield "could not verify that no row is truncated; pass the trainer's limit with --max-length"
        for conversion in filter(None, self._conversions):
            yield f"assumed that your code {conversion}; TRL's SFTTrainer does not"
        if AlpacaExample in self.kinds:
            yield "could not verify the format of Alpaca's fields, because the trainer's prompt decides it"
        if self._lacks_tokenizer:
            yield _NO_TOKENIZER

    def _example(self, record: Record) -> ChatExample | TextExample | TokenizedExample | UnusableRow:
        try:
            if record.failure:
                raise UnusableRow(record.failure)
            example: Example = example_of(record.value)
        except UnusableRow as error:
            return error.with_traceback(None)
        self.kinds.add(type(example))
        if not isinstance(example, AlpacaExample):
            return example
        if self._renderer.templates:
            return example.as_chat()
        return TextExample(f"{example.prompt}\n\n{example.answer}", is_prompt_and_completion=True)

    def _chat_row(self, name: str, example: ChatExample, text: str, dropped: tuple[str, ...]) -> Row:
        row = Row(name, RowSource.MESSAGES, text.encode())
        roles = dict.fromkeys(message["role"] for message in example.variables["messages"])
        if not ("assistant" in roles or dropped or self._serving.answer_header.search(row.text)):
            raise UnusableRow(
                f'no message has the role "assistant", only {listed(excerpt(each, 20) for each in roles)}'
            )
        self._conversions[example.conversion] = None
        self.survey.add_chat(name, dropped)
        return row

    def _text_row(self, name: str, example: TextExample) -> Row:
        """As in TRL, the tokenizer adds its special tokens, and a completion gets an EOS."""
        text, source = example.text, RowSource.TEXT
        if example.is_prompt_and_completion:
            text, source = text.removesuffix(self._eos) + self._eos, RowSource.PROMPT_AND_COMPLETION
        return Row(name, source, self._prefix + text.encode() + self._suffix)

    def _tokenized_rows(self, name: str, example: TokenizedExample) -> list[Row]:
        if (highest := max(example.ids)) not in self._serving.model.vocabulary:
            raise UnusableRow(f"input_ids has the id {highest}, which the model's tokenizer lacks")
        if not (rows := list(rows_of(name, example, self._serving, self._max_length))):
            raise UnusableRow("it is only padding")
        return rows

    def truncated(self, rows: list[Row]) -> list[Row]:
        """A token has at least one byte, so a short text need not be tokenized."""
        limit, spell = self._max_length or 0, self._serving.spellings.__getitem__
        long = [row for row in rows if not row.ids and len(row.text) >= limit]
        if not long or self._tokenizer is None:
            self._lacks_tokenizer |= bool(long)
            return rows
        for start in range(0, len(long), _TEXTS_PER_CALL):
            some = long[start : start + _TEXTS_PER_CALL]
            encodings = self._tokenizer.encode_batch_fast([row.text.decode() for row in some], add_special_tokens=False)
            for row, encoding in zip(some, encodings, strict=True):
                if len(encoding) > limit:
                    row.text, row.is_truncated = b"".join(map(spell, encoding.ids[:limit])), True
        return rows

    @cached_property
    def _tokenizer(self) -> "Tokenizer | None":
        from endmark.training.tokenizer import counting_tokenizer

        return counting_tokenizer(self._serving.model)
