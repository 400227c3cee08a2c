"""Writes a GGUF with tensors added or replaced. The other tensors are copied byte for byte."""

import struct
from collections.abc import Iterable, Mapping
from typing import BinaryIO

from endmark.errors import ModelError
from endmark.formats.gguf import keys
from endmark.formats.gguf.header import Header, Tensor, TensorData, aligned
from endmark.formats.gguf.metadata import NewTensor, Patch
from endmark.formats.gguf.values import encode_string
from endmark.formats.gguf.writer import encode_header
from endmark.locate.loader import LocatedModel
from endmark.locate.location import Stream
from endmark.locate.tensors import Safetensors
from endmark.models.hf_classes import LM_HEAD_TENSOR, TIED_EMBEDDING_TENSORS
from endmark.repair.copy import Progress, copy_bytes


def fetch_tensors(model: LocatedModel, patches: Iterable[Patch]) -> dict[str, TensorData]:
    return {patch.key: _fetch(model, patch) for patch in patches if isinstance(patch, NewTensor)}


def _fetch(model: LocatedModel, patch: NewTensor) -> TensorData:
    matched = model.loaded.matched_source
    if patch.rows is None:
        assert matched is not None
        tensor = Safetensors(matched.source.files, patch.origin).read("linear.weight")
    else:
        # Prefer the source's rows, which are not quantized, but only if the user named the source. A relative has other
        # rows, and files that merely lie beside the GGUF may come from another training run.
        is_own = matched is not None and matched.named and not model.loaded.source_is_relative
        weights = Safetensors(matched.source.files, matched.source.folder) if matched and is_own else None
        names = [LM_HEAD_TENSOR] if patch.origin == keys.OUTPUT else [LM_HEAD_TENSOR, *TIED_EMBEDDING_TENSORS]
        if weights and (name := next((name for name in names if name in weights), None)):
            tensor = weights.read(name, patch.rows)
        else:
            tensor = model.read_tensor(patch.origin, patch.rows)
    if tensor.shape != patch.shape:
        raise ModelError(
            f"{model.name}: {patch.key} needs the shape {patch.shape}, but the tensor to copy has {tensor.shape}"
        )
    return tensor


def write_with_tensors(
    stream: Stream,
    header: Header,
    patches: Iterable[Patch],
    tensors: Mapping[str, TensorData],
    output: BinaryIO,
    progress: Progress | None,
) -> None:
    """llama.cpp demands that the data lie in the order of the table, with no gaps but padding."""
    kept = sorted(header.tensors, key=lambda tensor: tensor.offset)
    ends = [*(tensor.offset for tensor in kept[1:]), header.file_size - header.data_start]
    spans = [(old, end - old.offset) for old, end in zip(kept, ends, strict=True) if old.name not in tensors]
    sizes = [size for _, size in spans] + [len(new.data) for new in tensors.values()]
    entries = [old for old, _ in spans] + [Tensor(name, new.shape, new.type, 0) for name, new in tensors.items()]
    table, offset = [], 0
    for entry, size in zip(entries, sizes, strict=True):
        layout = f"{header.order}I{len(entry.shape)}QIQ"
        described = struct.pack(layout, len(entry.shape), *entry.shape, entry.type, offset)
        table.append(encode_string(entry.name.encode(), header.order) + described)
        offset += aligned(size, header.alignment)
    output.writelines(encode_header(header._replace(tensors=tuple(entries), tensor_table=b"".join(table)), patches))
    start = output.tell()
    for old, size in spans:
        end = output.tell() + aligned(size, header.alignment)
        copy_bytes(stream, header.data_start + old.offset, size, output, None)
        output.seek(end)
        if progress:
            progress(end - start, offset)
    for new in tensors.values():
        output.writelines([new.data, bytes(-len(new.data) % header.alignment)])
