"""Counts the faults of any number of rows, and keeps the first row that shows each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from endmark.checks.training.faults import Cause, RowFault, judge
from endmark.checks.training.rows import Row
from endmark.checks.training.serving import Serving

OF_THE_ENDING = frozenset({Cause.MASKED, Cause.TRUNCATED, Cause.SPLIT, Cause.NOT_A_STOP, Cause.ABSENT})
_MAX_NAMED_BAD_ROWS = 20


@dataclass
class Tally:
    row: Row
    fault: RowFault
    rows: int = 0
    rows_without_a_stop: int = 0
    """Those in which no other answer teaches the model to stop."""

    def absorb(self, other: "Tally") -> None:
        self.rows += other.rows
        self.rows_without_a_stop += other.rows_without_a_stop


@dataclass
class Survey:
    serving: Serving
    rows: int = 0
    chats: int = 0
    """The rows that were given as messages."""
    has_chat_rows: bool = False
    """Whether any row has a prompt and an answer."""
    bad_rows: int = 0
    first_bad_rows: list[tuple[str, str]] = field(default_factory=list)
    """The name of each, and why it cannot be used."""
    dropped: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each part of a chat that the template leaves out: the first row that has it, and how many do."""
    ends_in_loss: Counter[int] = field(default_factory=Counter)
    """For each token that ends an answer, the rows that have it in the loss."""
    longest: int = 0
    """In tokens, of the rows that were tokenized."""
    _tallies: dict[Cause, Tally] = field(default_factory=dict)
    _unended_and_longest: Tally | None = None
    _has_document_with_bos: bool = False
    _has_chunk_of_a_chat: bool = False

    def add(self, row: Row) -> None:
        self.rows += 1
        verdict = judge(row, self.serving)
        for token in {*verdict.taught, *(each.token for each in verdict.faults if each.cause is Cause.NOT_A_STOP)}:
            self.ends_in_loss[token or 0] += 1
        self.has_chat_rows |= not verdict.is_document
        if verdict.is_document and not self._has_document_with_bos:
            self._has_document_with_bos = self.serving.bos.search(row.text) is not None
        if row.is_chunk and not self._has_chunk_of_a_chat:
            self._has_chunk_of_a_chat = self.serving.answer_header.search(row.text) is not None
        if len(row.ids) > self.longest:
            self.longest = len(row.ids)
            self._settle_longest(Cause.ABSENT)
        for cause, fault in {fault.cause: fault for fault in reversed(verdict.faults)}.items():
            if cause is Cause.ABSENT and row.is_truncated is None and len(row.ids) == self.longest:
                tally = self._unended_and_longest = self._unended_and_longest or Tally(row, fault)
            else:
                tally = self._tallies.get(cause) or self._tallies.setdefault(cause, Tally(row, fault))
            tally.rows += 1
            tally.rows_without_a_stop += not verdict.taught

    def add_bad_row(self, name: str, why: str) -> None:
        self.bad_rows += 1
        if len(self.first_bad_rows) < _MAX_NAMED_BAD_ROWS:
            self.first_bad_rows.append((name, why))

    def add_chat(self, name: str, dropped: Iterable[str]) -> None:
        self.chats += 1
        for part in dropped:
            first, count = self.dropped.get(part, (name, 0))
            self.dropped[part] = first, count + 1

    def tallies(self) -> dict[Cause, Tally]:
        """Call this after the last row."""
        # With no limit given, unended rows of the greatest length were truncated, if that length is a round number.
        longest, is_round = self._unended_and_longest, self.longest % 8 == 0 or self.longest % 10 == 0
        shorter = self._tallies[Cause.ABSENT].rows if Cause.ABSENT in self._tallies else 0
        self._settle_longest(Cause.TRUNCATED if longest and is_round and longest.rows > shorter else Cause.ABSENT)
        # Documents are usually joined and then cut into blocks, so only some rows show a BOS or an EOS.
        unneeded = {
            Cause.ABSENT_AFTER_DOCUMENT: bool(self.ends_in_loss),
            Cause.BOS_MISSING: self._has_document_with_bos,
        }
        # A chunk from the middle of a message has no role header, and may have nothing in the loss.
        unneeded |= dict.fromkeys((Cause.NOT_A_CHAT, Cause.OTHER_FORMAT), self._has_chunk_of_a_chat)
        no_loss = self._tallies.get(Cause.NO_LOSS)
        unneeded[Cause.NO_LOSS] = bool(no_loss and no_loss.row.is_chunk and self.ends_in_loss)
        return {cause: self._tallies[cause] for cause in Cause if cause in self._tallies and not unneeded.get(cause)}

    def _settle_longest(self, cause: Cause) -> None:
        tally, self._unended_and_longest = self._unended_and_longest, None
        if tally and self._tallies.setdefault(cause, tally) is not tally:
            self._tallies[cause].absorb(tally)
