"""Reads the GGUF headers of all parts of a model, and checks that the parts belong together."""

from dataclasses import replace

from endmark.errors import FileChanged, ModelError, NotAModel, RepairInterrupted
from endmark.formats.gguf import keys
from endmark.formats.gguf.header import Header
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.gguf.reader import read_header
from endmark.locate.location import Location, ModelPart, has_repair_file
from endmark.locate.tensors import GgufWeights
from endmark.models.gguf_conversion import COMPANION_TYPES
from endmark.text import excerpt

_MAX_READS = 3


class HeaderReader:
    """Keeps the last header that it read, so that quantizations of one model share one parsed vocabulary."""

    def __init__(self) -> None:
        self._header: Header | None = None
        self._metadata: Metadata | None = None

    def read(self, location: Location) -> tuple[Header, GgufWeights]:
        """The first part's header, and the metadata and tensors of all parts."""
        if not location.parts:
            raise NotAModel(location.name, "it has no GGUF layer")
        if location.path and has_repair_file(location.path, "journal"):
            raise RepairInterrupted(location.name)
        if location.missing:
            raise ModelError(f"{location.name}: a part of this split model is missing: {location.missing}")
        header = self._read_part(location.parts[0])
        metadata = Metadata.from_header(header, like=self._metadata)
        _require_model(location, metadata)
        self._header, self._metadata = header, metadata
        tensors = dict(metadata.tensors)
        places = dict.fromkeys(tensors, (location.parts[0], header.data_start))
        for number, part in enumerate(location.parts[1:], start=1):
            later = Metadata.from_header(of_part := self._read_part(part))
            if later.integer(keys.SPLIT_NUMBER) not in (number, None):
                raise ModelError(f"{part.name}: its header says that it is not part {number + 1} of this model")
            tensors |= later.tensors
            places |= dict.fromkeys(later.tensors, (part, of_part.data_start))
        return header, GgufWeights(replace(metadata, tensors=tensors), places)

    def _read_part(self, part: ModelPart) -> Header:
        for reads_left in reversed(range(_MAX_READS)):
            try:
                with part.open() as (stream, size):
                    return read_header(stream, size, part.name, like=self._header)
            except FileChanged:
                if not reads_left:
                    raise
        raise AssertionError


def _require_model(location: Location, metadata: Metadata) -> None:
    role = COMPANION_TYPES.get(metadata.text(keys.TYPE)) or COMPANION_TYPES.get(metadata.architecture)
    number, count = metadata.integer(keys.SPLIT_NUMBER) or 0, metadata.integer(keys.SPLIT_COUNT) or 1
    if role:
        raise NotAModel(location.name, f"it is {role}, which has no tokens of its own")
    if number:
        raise NotAModel(location.name, f"it is part {number + 1} of a split model, whose keys are all in part 1")
    has_tokenizer_keys = any(key.startswith("tokenizer.") for key in metadata.values)
    means_to_have_tokens = has_tokenizer_keys and metadata.text(keys.TOKENIZER_MODEL) not in ("none", "no_vocab")
    if not len(metadata.vocabulary) and not means_to_have_tokens:
        raise NotAModel(location.name, f"this {excerpt(metadata.architecture) or 'GGUF'} file has no vocabulary")
    if count > len(location.parts):
        raise ModelError(
            f"{location.name}: it is part 1 of {count}, and the others are missing; "
            f"the parts must be named NAME-00001-of-{count:05}.gguf and so on"
        )
