"""The model of a trainer, as it will be once it is saved."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from endmark.errors import EndmarkError, SourceError, UsageError
from endmark.formats.hf.files import Folder
from endmark.formats.hf.source import Source, read_source
from endmark.formats.loaded_model import LoadedModel, OutputTable
from endmark.formats.token_rows import sample_rows
from endmark.locate.hub import Repository
from endmark.locate.loader import Loader


def tokenizer_of(trainer: Any) -> Any:
    holders = (getattr(trainer, "processing_class", None), getattr(trainer.data_collator, "tokenizer", None))
    for holder in (*holders, vars(trainer).get("tokenizer")):
        if holder is not None and hasattr(tokenizer := getattr(holder, "tokenizer", holder), "get_vocab"):
            return tokenizer
    raise UsageError("the trainer has no tokenizer; pass it as processing_class")


@contextmanager
def as_saved(trainer: Any, model: Any) -> Iterator[LoadedModel]:
    """Its tokenizer and configs are saved to a temporary folder, and read as any other folder is."""
    tokenizer = tokenizer_of(trainer)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        tokenizer.save_pretrained(folder)
        if not (folder / "tokenizer.json").exists():
            _write(folder / "vocab.json", tokenizer.get_vocab())
        if isinstance(template := getattr(getattr(trainer, "processing_class", None), "chat_template", None), str):
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        _write(folder / "config.json", json.loads(model.config.to_json_string()) | {"architectures": None})
        _write(folder / "generation_config.json", {"eos_token_id": _stop_ids(trainer, model, tokenizer)})
        loaded = Loader([]).load(Folder(folder)).loaded
        rows = getattr(model.get_input_embeddings(), "num_embeddings", None)
        yield replace(loaded, source_rows=rows, base=_original(tokenizer), output_table=None)


def _write(path: Path, document: object) -> None:
    path.write_text(json.dumps(document), encoding="utf-8")


def _stop_ids(trainer: Any, model: Any, tokenizer: Any) -> list[int]:
    """When training starts, the Trainer adds the EOS of its `processing_class` to the generation config."""
    stated = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
    ids = [*stated] if isinstance(stated, list | tuple) else [stated]
    ids += [tokenizer.eos_token_id] if getattr(trainer, "processing_class", None) is not None else []
    return [token for token in dict.fromkeys(ids) if token is not None]


def _original(tokenizer: Any) -> Source | None:
    """The files that the tokenizer was loaded from. They are on this machine, so the hub is not asked."""
    name = str(getattr(tokenizer, "name_or_path", ""))
    try:
        folder = Path(name) if name and Path(name).is_dir() else Repository(name, None, SourceError).cached_snapshot()
        return read_source(Folder(folder)) if folder else None
    except (EndmarkError, OSError, ValueError):
        return None


def output_table(model: Any, tokens: Collection[int], added: Collection[int]) -> OutputTable:
    """The rows of `tokens` and their neighbours, and which of `tokens` training will change."""
    head = model.get_output_embeddings()
    weight = None if head is None else getattr(head, "weight", None)
    if weight is None:
        return OutputTable(why_unread="the model has no output table")
    trained = _trained_tokens(head, tokens)
    if weight.dim() != 2 or not weight.is_floating_point() or weight.is_meta or hasattr(weight, "device_mesh"):
        return OutputTable(None, trained, "the output table is quantized, sharded or not loaded")
    rows = sample_rows(
        "the output table", len(weight), lambda ids: weight.detach()[ids].float().tolist(), tokens, added
    )
    return OutputTable(rows, trained)


def is_tied(model: Any) -> bool:
    return getattr(model.config, "tie_word_embeddings", False) is True


def _trained_tokens(head: Any, tokens: Collection[int]) -> frozenset[int]:
    trained: set[int] = set()
    for module in head.modules():
        # PEFT's layer for `trainable_token_indices`, which has the indices of each adapter.
        if isinstance(indices := vars(module).get("token_indices"), dict):
            trained.update(*indices.values())
    learning = (name for name, parameter in head.named_parameters() if parameter.requires_grad)
    return frozenset(tokens if any("trainable_tokens" not in name for name in learning) else trained)
