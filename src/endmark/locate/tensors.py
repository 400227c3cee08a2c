"""Reads single tensors, or single rows, from a GGUF or from a source's safetensors, without fetching the rest."""

import json
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

from endmark.errors import EndmarkError, ModelError, SourceError
from endmark.formats.gguf.header import F32, Tensor, TensorData
from endmark.formats.gguf.reader import read_header
from endmark.formats.hf.files import Files, read_json
from endmark.locate.hub import Repository
from endmark.locate.hub_models import HubPart, RepositoryWithoutVocabulary
from endmark.locate.location import LocalPart, Location, ModelPart, Stream
from endmark.models.hf_classes import EMBEDDING_TENSOR
from endmark.text import excerpt

_GGML_TYPES = {"F32": F32, "F16": 1, "BF16": 30}
_EMBEDDING_TABLE = re.compile(EMBEDDING_TENSOR)
_MAX_INDEX_BYTES = 100 << 20
_MAX_TENSOR_BYTES = 2 << 30


def _read(stream: Stream, start: int, tensor: Tensor, rows: Sequence[int] | None) -> TensorData:
    size, count = tensor.size or 0, prod(tensor.shape[1:])
    spans = [(0, size)] if rows is None else [(row * (size // max(count, 1)), size // max(count, 1)) for row in rows]
    if not size or any(at + length > size for at, length in spans) or sum(n for _, n in spans) > _MAX_TENSOR_BYTES:
        raise ModelError(f"the tensor {excerpt(tensor.name)} has an unknown type or an unexpected shape")
    pieces = []
    for at, length in spans:
        stream.seek(start + tensor.offset + at)
        pieces.append(stream.read(length))
        if len(pieces[-1]) != length:
            raise ModelError(f"the tensor {excerpt(tensor.name)} is truncated")
    return TensorData(tensor.shape if rows is None else (tensor.shape[0], len(rows)), tensor.type, b"".join(pieces))


def read_gguf_tensor(location: Location, name: str, rows: Sequence[int] | None = None) -> TensorData:
    for part in location.parts:
        with part.open() as (stream, size):
            header = read_header(stream, size, part.name)
            if tensor := next((tensor for tensor in header.tensors if tensor.name == name), None):
                return _read(stream, header.data_start, tensor, rows)
    raise ModelError(f"{location.name}: the tensor {name} is absent")


class Safetensors:
    """The weights in one folder of a source, in one file or in shards."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files = files.repository if isinstance(files, RepositoryWithoutVocabulary) else files
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def read(self, name: str, rows: Sequence[int] | None = None) -> TensorData:
        part = self._part(self._shards[name]) if name in self else None
        if part is None:
            raise SourceError(f"{self._files.name}: {self._folder}model.safetensors is absent or has no tensor {name}")
        with part.open() as (stream, _):
            start, index = _index(stream, part)
            try:
                entry = index[name]
                shape = tuple(map(int, reversed(entry["shape"])))
                tensor = Tensor(name, shape, _GGML_TYPES[entry["dtype"]], int(entry["data_offsets"][0]))
            except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
                raise SourceError(f"{part.name}: {name} is not a tensor of F32, F16 or BF16") from error
            return _read(stream, start, tensor, rows)

    def embedding_rows(self) -> int | None:
        """The number of rows in the input embeddings.

        None if the file's header is unreadable, as in a Git LFS pointer.
        """
        with suppress(EndmarkError, LookupError, TypeError, ValueError, OverflowError):
            name = min(
                filter(_EMBEDDING_TABLE.search, self._shards), key=lambda name: ("language" not in name, len(name))
            )
            if part := self._part(self._shards[name]):
                with part.open() as (stream, _):
                    return int(_index(stream, part)[1][name]["shape"][0])
        return None

    @cached_property
    def _shards(self) -> dict[str, str]:
        """The file of each tensor."""
        if part := self._part(single := self._folder + "model.safetensors"):
            with part.open() as (stream, _):
                return dict.fromkeys(_index(stream, part)[1], single)
        shards = read_json(self._files, f"{single}.index.json")["weight_map"]
        return {name: self._folder + shards[name].relative_path().rstrip("/") for name in shards.get(dict, {})}

    def _part(self, file: str) -> ModelPart | None:
        files = self._files
        if isinstance(files, Repository):
            return HubPart(f"{files.name}/{file}", files, file) if file in files.files else None
        path = files.path(file)
        return LocalPart(path) if path else None


def _index(stream: Stream, part: ModelPart) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the file's table of tensors."""
    try:
        (length,) = struct.unpack("<Q", stream.read(8))
        index = json.loads(stream.read(length)) if length <= _MAX_INDEX_BYTES else None
    except (struct.error, ValueError, RecursionError):
        index = None
    if not isinstance(index, dict):
        raise SourceError(f"{part.name}: not a safetensors file; it may be a Git LFS pointer")
    return 8 + length, index
