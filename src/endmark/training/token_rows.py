"""Makes rows of ids and labels, from a file or from a batch."""

from collections.abc import Iterator
from itertools import takewhile

from endmark.checks.training.rows import IGNORED_LABEL, Row, RowSource, sequences
from endmark.checks.training.serving import Serving
from endmark.formats.data.examples import TokenizedExample


def rows_of(
    name: str, example: TokenizedExample, serving: Serving, max_length: int | None, truncates: bool = True
) -> Iterator[Row]:
    """One for each example that was packed into it. Without `truncates`, the trainer has applied `max_length`."""
    ids, labels = example.ids, example.labels
    if labels is None:
        marked = zip(ids, *example.loss_masks, strict=True)
        labels = [token if all(bits) else IGNORED_LABEL for token, *bits in marked] if example.loss_masks else ids
    mask = example.attention_mask or _without_left_padding(ids, labels, serving)
    for part in sequences(ids, mask, example.position_ids, serving.pad):
        # The model learns to write the token after the last that it attends to, if that is in the loss.
        if example.labels and mask and mask[part.stop : part.stop + 1] == [0] and labels[part.stop] != IGNORED_LABEL:
            part = slice(part.start, part.stop + 1)
        length = part.stop - part.start
        is_truncated = None if max_length is None else length == max_length or (truncates and length > max_length)
        kept = slice(part.start, part.start + max_length) if max_length and is_truncated else part
        # A row that padding has filled up to the limit is not truncated.
        if is_truncated and ids[kept][-2:] == [serving.pad] * 2:
            is_truncated = False
        yield serving.spellings.row(name, RowSource.IDS, ids[kept], labels[kept], is_truncated)


def _without_left_padding(ids: list[int], labels: list[int], serving: Serving) -> list[int] | None:
    """An attention mask for a row that has none."""
    if ids[0] != serving.pad:
        return None
    count = len(list(takewhile((serving.pad, IGNORED_LABEL).__eq__, zip(ids, labels, strict=True))))
    count -= count > 0 and serving.pad in serving.model.needed.prefix
    return [0] * count + [1] * (len(ids) - count)
