"""Reads a few rows of a Hugging Face model's output table: its own, its adapter's or its base model's."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from endmark.errors import EndmarkError, SourceError
from endmark.formats.loaded_model import OutputTable
from endmark.formats.token_rows import TokenRows, sample_rows
from endmark.locate.tensors import Safetensors, as_floats
from endmark.models.hf_classes import EMBEDDING_TENSOR, OUTPUT_TENSOR
from endmark.text import excerpt

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source

_MAX_WIDTH = 1 << 16


def read_output_table(
    source: "Source", weights: Safetensors, base: "Source | None", tokens: Collection[int]
) -> OutputTable:
    """`tokens` may end an answer. Weights that cannot be read keep nothing else from being checked."""
    try:
        if source.adapter is None:
            return OutputTable(_rows(weights, "", source, tokens))
        return _of_adapter(source, base, tokens)
    except EndmarkError as error:
        return OutputTable(why_unread=excerpt(str(error), 300))


def _of_adapter(source: "Source", base: "Source | None", tokens: Collection[int]) -> OutputTable:
    adapter, own = source.adapter, Safetensors(source.files, "", "adapter_model")
    assert adapter is not None
    if adapter.adapts_head or own.find(r"lm_head\.lora_B"):
        return OutputTable(trained_tokens=frozenset(tokens))
    weights = Safetensors(base.files, base.folder) if base else None
    is_tied = base is None or base.ties_embeddings or not (weights and weights.find(OUTPUT_TENSOR))
    trained = adapter.trained_tokens(is_tied)
    if adapter.saves_head or (adapter.ties_saved_tables and is_tied):
        return OutputTable(trained_tokens=frozenset(tokens))
    # PEFT saves the tables that were resized, though it does not train them.
    if own.find(OUTPUT_TENSOR):
        return OutputTable(_rows(own, "the adapter's ", source, tokens), trained)
    if weights is None:
        return OutputTable(trained_tokens=trained, why_unread="the adapter's base model could not be read")
    return OutputTable(_rows(weights, "the base model's ", source, tokens), trained)


def _rows(weights: Safetensors, whose: str, source: "Source", tokens: Collection[int]) -> TokenRows:
    # A model with tied weights chooses from its input embeddings, and saves no other table.
    if not (name := weights.find(OUTPUT_TENSOR) or weights.find(EMBEDDING_TENSOR)):
        raise SourceError(f"{whose or 'its '}weights are absent, or are not in safetensors files")
    if len(shape := weights.shape(name)) != 2 or not 0 < shape[0] <= _MAX_WIDTH:
        raise SourceError(f"{whose}{name} is not a table with rows of up to {_MAX_WIDTH:,} numbers")
    table = whose + excerpt(name.removeprefix("base_model.model."))
    return sample_rows(table, shape[1], lambda rows: as_floats(weights.read(name, rows)), tokens, source.tokens.added)
