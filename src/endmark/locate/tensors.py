"""Reads single tensors, or single rows, from a GGUF or from a source's safetensors, without fetching the rest."""

import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from math import prod
from typing import Any, NamedTuple, Protocol

from endmark.errors import EndmarkError, ModelError, SourceError
from endmark.formats.gguf.header import BF16, F16, F32, Tensor, TensorData
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.files import Files, read_json
from endmark.locate.hub import Repository
from endmark.locate.hub_models import HubPart, RepositoryWithoutVocabulary
from endmark.locate.location import LocalPart, ModelPart, Stream
from endmark.locate.ranges import read_exactly
from endmark.models.hf_classes import EMBEDDING_TENSOR
from endmark.text import excerpt

_GGML_TYPES = {"F32": F32, "F16": F16, "BF16": BF16}
_SHARD = re.compile(r"(?:^|/)model[^/]*-of-[0-9]+\.safetensors$")
_MAX_INDEX_BYTES = 100 << 20
_MAX_TENSOR_BYTES = 2 << 30


class Weights(Protocol):
    @property
    def names(self) -> Iterable[str]: ...

    def shape(self, name: str) -> tuple[int, ...]:
        """The length of a row comes first, as in a GGUF."""

    def type(self, name: str) -> int:
        """Its ggml type, or -1 if it has none."""

    def read(self, name: str, rows: Sequence[int] | None = None) -> TensorData: ...


def _read(part: ModelPart, start: int, tensor: Tensor, rows: Sequence[int] | None) -> TensorData:
    size, start = tensor.size or 0, start + tensor.offset
    width = size // max(prod(tensor.shape[1:]), 1)
    spans = [(0, size)] if rows is None else [(first * width, count * width) for first, count in _runs(rows)]
    if not size or any(at + length > size for at, length in spans) or sum(n for _, n in spans) > _MAX_TENSOR_BYTES:
        raise ModelError(f"the tensor {excerpt(tensor.name)} has an unknown type or an unexpected shape")
    pieces, truncated = [], ModelError(f"the tensor {excerpt(tensor.name)} is truncated")
    with part.open(range(start + spans[0][0], start + sum(spans[0])) if spans else None) as (stream, file_size):
        for at, length in spans:
            if tensor.offset < 0 or start + at + length > file_size:
                raise truncated
            pieces.append(read_exactly(stream, start + at, length))
            if len(pieces[-1]) != length:
                raise truncated
    return TensorData(tensor.shape if rows is None else (tensor.shape[0], len(rows)), tensor.type, b"".join(pieces))


def _runs(rows: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first row and the length of each run of neighbours."""
    for _, run in groupby(enumerate(rows), key=lambda each: each[1] - each[0]):
        members = list(run)
        yield members[0][1], len(members)


def as_floats(tensor: TensorData) -> list[Sequence[float]]:
    """The rows of a table of F32, F16 or BF16, without numpy."""
    data, width = tensor.data, tensor.shape[0]
    if tensor.type == BF16:
        # BF16 is the upper half of an F32.
        wide = bytearray(2 * len(data))
        wide[2::4], wide[3::4] = data[::2], data[1::2]
        data = bytes(wide)
    return list(struct.iter_unpack(f"<{width}{'e' if tensor.type == F16 else 'f'}", data))


class GgufWeights(NamedTuple):
    """The tensors of a GGUF whose headers have been read."""

    metadata: Metadata
    places: Mapping[str, tuple[ModelPart, int]]
    """For each tensor, its file and where the data of that file starts."""

    @property
    def names(self) -> Iterable[str]:
        return () if self.metadata.big_endian else self.places

    def shape(self, name: str) -> tuple[int, ...]:
        return self.metadata.tensors[name].shape

    def type(self, name: str) -> int:
        return self.metadata.tensors[name].type

    def read(self, name: str, rows: Sequence[int] | None = None) -> TensorData:
        if name not in self.places:
            raise ModelError(f"the tensor {name} is absent")
        return _read(*self.places[name], self.metadata.tensors[name], rows)

    def fetched(self) -> "GgufWeights":
        """The same tensors, downloaded first if they are on the hub."""
        files = {part.name: part for part, _ in self.places.values()}
        files = {name: part.fetched() for name, part in files.items()}
        return self._replace(places={name: (files[part.name], start) for name, (part, start) in self.places.items()})


class Safetensors:
    """The weights in one folder of a source, in one file or in shards."""

    def __init__(self, files: Files, folder: str, stem: str = "model") -> None:
        self._files = files.repository if isinstance(files, RepositoryWithoutVocabulary) else files
        self._folder, self._file = folder, f"{folder}{stem}.safetensors"
        self._indices: dict[str, tuple[int, dict[str, Any]]] = {}

    @property
    def names(self) -> Iterable[str]:
        return self._shards

    @property
    def files(self) -> set[str]:
        return set(self._shards.values())

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def find(self, pattern: str) -> str | None:
        """The tensor whose name matches. Of a model that also takes images or sound, the language model's."""
        names = filter(re.compile(pattern).search, self._shards)
        return min(names, key=lambda name: ("language" not in name, len(name)), default=None)

    def shape(self, name: str) -> tuple[int, ...]:
        part, (_, index) = self._part_and_index(name)
        try:
            return tuple(map(int, reversed(index[name]["shape"])))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise SourceError(f"{part.name}: {excerpt(name)} has no shape") from error

    def type(self, name: str) -> int:
        entry = self._part_and_index(name)[1][1].get(name)
        return _GGML_TYPES.get(str(entry.get("dtype")), -1) if isinstance(entry, dict) else -1

    def read(self, name: str, rows: Sequence[int] | None = None) -> TensorData:
        part, (start, index) = self._part_and_index(name)
        try:
            entry = index[name]
            tensor = Tensor(name, self.shape(name), _GGML_TYPES[entry["dtype"]], int(entry["data_offsets"][0]))
        except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
            raise SourceError(f"{part.name}: {excerpt(name)} is not a tensor of F32, F16 or BF16") from error
        return _read(part, start, tensor, rows)

    def embedding_rows(self) -> int | None:
        """The number of rows in the input embeddings.

        None if the file's header is unreadable, as in a Git LFS pointer.
        """
        with suppress(EndmarkError, IndexError):
            return self.shape(name)[-1] if (name := self.find(EMBEDDING_TENSOR)) else None
        return None

    def _part_and_index(self, name: str) -> tuple[ModelPart, tuple[int, dict[str, Any]]]:
        part = self._part(self._shards[name]) if name in self else None
        if part is None:
            raise SourceError(f"{self._files.name}: {self._file} is absent or has no tensor {excerpt(name)}")
        return part, self._index_of(part)

    def _index_of(self, part: ModelPart) -> tuple[int, dict[str, Any]]:
        if part.name not in self._indices:
            with part.open(range(8)) as (stream, _):
                self._indices[part.name] = _index(stream, part)
        return self._indices[part.name]

    @cached_property
    def _shards(self) -> dict[str, str]:
        """The file of each tensor."""
        if part := self._part(self._file):
            return dict.fromkeys(self._index_of(part)[1], self._file)
        return self._of_shards()

    def _of_shards(self) -> dict[str, str]:
        shards = read_json(self._files, f"{self._file}.index.json")["weight_map"]
        return {name: self._folder + shards[name].relative_path().rstrip("/") for name in shards.get(dict, {})}

    def _part(self, file: str) -> ModelPart | None:
        files = self._files
        if isinstance(files, Repository):
            return HubPart(f"{files.name}/{file}", files, file) if file in files.files else None
        path = files.path(file)
        return LocalPart(path) if path else None


class SampledSafetensors(Safetensors):
    """For comparing a few rows with those of many GGUFs. On the hub it has only the tensors of three shards, because
    the index of a mixture of experts can take megabytes.
    """

    def __init__(self, files: Files, folder: str) -> None:
        super().__init__(files, folder)
        self._samples: dict[tuple[str, tuple[int, ...] | None], TensorData] = {}

    def read(self, name: str, rows: Sequence[int] | None = None) -> TensorData:
        if (key := (name, None if rows is None else tuple(rows))) not in self._samples:
            self._samples[key] = super().read(name, rows)
        return self._samples[key]

    def _of_shards(self) -> dict[str, str]:
        if not isinstance(self._files, Repository):
            return super()._of_shards()
        files = [file for file in self._files.children(self._folder.rstrip("/")) if _SHARD.search(file)]
        parts = {file: self._part(file) for file in (*files[:1], *files[len(files) // 2 :][:1], *files[-1:])}
        return {name: file for file, part in parts.items() if part for name in self._index_of(part)[1]}


def _index(stream: Stream, part: ModelPart) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the file's table of tensors."""
    try:
        (length,) = struct.unpack("<Q", stream.read(8))
        index = json.loads(read_exactly(stream, 8, length)) if length <= _MAX_INDEX_BYTES else None
    except (struct.error, ValueError, RecursionError):
        index = None
    if not isinstance(index, dict):
        raise SourceError(f"{part.name}: not a safetensors file; it may be a Git LFS pointer")
    index.pop("__metadata__", None)
    return 8 + length, index
