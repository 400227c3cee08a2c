"""`verify`'s look at the weights: whether the model can choose its end-of-turn token, and what it writes instead."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gguf import GGMLQuantizationType

from endmark.checks.model import ResolvedModel
from endmark.checks.untrained.rows import UntrainedToken, can_judge, find_untrained, written_in_place_of
from endmark.checks.untrained.rules import TOKEN_UNTRAINED, how_to_train, untrained_evidence
from endmark.errors import EndmarkError
from endmark.formats.gguf import keys
from endmark.formats.gguf.arrays import as_array
from endmark.formats.token_rows import Vector, sample_rows
from endmark.locate.loader import LocatedModel
from endmark.proof.outcome import Outcome

# With fewer bits, rounding moves a row further than the near copies lie apart.
_PRECISE_TYPES = ("F32", "F16", "BF16", "Q8_0")


class WeightTable(NamedTuple):
    """The table from which a model chooses its next token."""

    name: str
    size: int
    read: Callable[[list[int]], Iterable[Vector]]
    coarse_type: str = ""
    """Its quantization, if that can hide an untrained row."""


def table_of_gguf(model: LocatedModel) -> WeightTable | None:
    metadata = model.loaded.metadata
    name = next((each for each in (keys.OUTPUT, keys.EMBEDDINGS) if each in metadata.tensors), None)
    if model.weights is None or name is None:
        return None

    def read(rows: list[int]) -> list[Vector]:
        return list(as_array(model.read_tensor(name, rows)).reshape(len(rows), -1).tolist())

    try:
        as_array(first_row := model.read_tensor(name, [0]))
    except EndmarkError:
        return None
    kind = GGMLQuantizationType(first_row.type).name
    size = min(len(metadata.vocabulary), metadata.embedding_rows or len(metadata.vocabulary))
    return WeightTable(name, size, read, "" if kind in _PRECISE_TYPES else kind)


class EndToken:
    def __init__(self, model: ResolvedModel, table: WeightTable | None) -> None:
        self._model, self._table, self._token = model, table, model.stops.end_of_answer
        self._rows = None
        self.untrained: UntrainedToken | None = None
        if table and self._token is not None and model.kind == "chat":
            added = set(model.vocabulary.matched_whole.values())
            self._rows = sample_rows(table.name, table.size, table.read, [self._token], added)
            self.untrained = find_untrained(self._rows, self._token, model.stops.declared)

    def junk_among(self, written: Iterable[int]) -> set[int]:
        """The tokens that the model wrote when it meant to end its answer."""
        if not (self._table and self._rows and self._token is not None):
            return set()
        # Special tokens, such as <think>, may lie near it and still be written on purpose.
        special = {*self._model.needed.stop, *self._model.vocabulary.matched_whole.values()}
        tokens = sorted(token for token in {*written} - special if token < self._table.size)
        rows = dict(zip(tokens, self._table.read(tokens), strict=True)) if tokens else {}
        return written_in_place_of(self._rows, self._token, rows)

    def outcomes(self, do_answers_end: bool) -> list[Outcome]:
        if self._token is None or self._model.kind != "chat":
            return []
        name, named, untrained = "token-trained", self._model.vocabulary.describe(self._token), self.untrained
        if self._table is None or self._rows is None or not (untrained or can_judge(self._rows)):
            return [Outcome(name, "skip", f"the row of {named} could not be read, or compared with enough others")]
        if untrained and (untrained.is_certain or not do_answers_end):
            evidence = untrained_evidence(untrained, self._table.name, self._model.vocabulary)
            advice = f"no metadata repairs this, so train it {how_to_train(self._model, self._token)}"
            return [Outcome(name, "fail", f"{TOKEN_UNTRAINED.id}: {evidence}; {advice}")]
        if untrained:
            return [Outcome(name, "pass", f"the row of {named} has hardly moved, but the model chooses it")]
        if coarse := self._table.coarse_type:
            return [Outcome(name, "skip", f"{coarse} is too coarse to show that {named} was trained; check the source")]
        return [Outcome(name, "pass", f"the row of {named} in {self._table.name} is unlike the untrained ones")]
