"""Emulates segment ids (token type ids) in llama.cpp, which does not accept them.

llama.cpp adds the embedding of segment 0 to every token. In a copy of the model whose vocabulary is doubled, row
V + i is `E[i] + type[1] - type[0]`, so the id V + i is token i in segment 1.
"""

import hashlib
import logging
from array import array
from pathlib import Path

import numpy as np

from endmark.contract.vocabulary import TokenType
from endmark.errors import ModelError, WriteError, reason
from endmark.formats.gguf import keys
from endmark.formats.gguf.arrays import as_array
from endmark.formats.gguf.header import F32, TensorData
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.values import Value, ValueType, int32_array, uint32
from endmark.locate.loader import LocatedModel
from endmark.repair.cache import cache_folder
from endmark.repair.copy import staged
from endmark.repair.gguf.tensors import write_with_tensors

_log = logging.getLogger("endmark")


def segmented_copy(model: LocatedModel) -> Path:
    """Returns the path of the copy with a doubled vocabulary. It is cached by the hash of the file's content."""
    assert model.location is not None and model.header is not None
    if len(model.location.parts) > 1:
        raise ModelError(f"{model.name}: segment ids need a model in one file; merge it with llama-gguf-split")
    part, content = model.location.parts[0].fetched(), hashlib.sha256()
    with part.open() as (stream, _):
        while chunk := stream.read(1 << 20):
            content.update(chunk)
    target = cache_folder() / f"segments-1-{content.hexdigest()}.gguf"
    if target.is_file():
        return target
    _log.info("building a copy with segment ids, once: %s", target)
    table, segments = (as_array(model.read_tensor(name)) for name in (keys.EMBEDDINGS, keys.SEGMENT_EMBEDDINGS))
    doubled = np.concatenate([table, table + segments[1] - segments[0]]).astype("<f4")
    tensors = {keys.EMBEDDINGS: TensorData(doubled.shape[::-1], F32, doubled.tobytes())}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"{target.parent}: {reason(error)}; set ENDMARK_CACHE to another folder") from error
    with staged(target, model.header.file_size + doubled.nbytes, force=True) as partial, part.open() as (stream, _):  # noqa: SIM117
        with partial.open("xb") as output:
            write_with_tensors(stream, model.header, _doubled_vocabulary(model), tensors, output, None)
    return target


def _doubled_vocabulary(model: LocatedModel) -> list[Patch]:
    metadata = model.loaded.metadata
    vocabulary, size = metadata.vocabulary, len(metadata.vocabulary)
    # A space keeps the tokenizer from ever producing one of the new tokens.
    texts = [*vocabulary.tokens, *(b"[ %d]" % token for token in range(size))]
    values = {
        keys.TOKENS: Value(ValueType.ARRAY, texts, ValueType.STRING),
        keys.TOKEN_TYPES: int32_array([*map(vocabulary.type, range(size)), *[TokenType.UNUSED] * size]),
    }
    if scores := metadata.values.get(keys.SCORES):
        values[keys.SCORES] = Value(ValueType.ARRAY, array("f", scores.data[:size]) * 2, ValueType.FLOAT32)
    if (size_key := f"{metadata.architecture}.vocab_size") in metadata.values:
        values[size_key] = uint32(2 * size)
    return [Patch(key, value, "") for key, value in values.items()]
