"""All the reading that comes before resolving: the header, the source's files and the template's output."""

from dataclasses import dataclass, replace
from pathlib import Path

from endmark.contract import GENERATORS
from endmark.errors import ModelError, SourceError, UsageError, reason
from endmark.gguf import keys
from endmark.gguf.header import Header
from endmark.gguf.metadata import Metadata
from endmark.gguf.reader import read_header
from endmark.locate.names import locate_model, locate_source
from endmark.resolve.facts import Facts
from endmark.resolve.kind import resolve_kind
from endmark.resolve.overrides import Overrides, parse_overrides
from endmark.source.conversion import predict_metadata
from endmark.source.files import Files, Folder
from endmark.source.matching import MatchedSource, vocabulary_mismatch
from endmark.source.reader import has_source_files, read_source
from endmark.template.render import render_probes


@dataclass(frozen=True)
class Model:
    name: str
    facts: Facts
    path: Path | None = None
    header: Header | None = None
    """None for a source model by itself."""


def load(name: str, source: str | None, overrides: Overrides, revision: str | None) -> Model:
    found = locate_model(name, revision)
    if not isinstance(found, Path):
        if source is not None:
            raise UsageError(f"{name} is a source model already, so --source has nothing to add")
        return Model(name, _completed(_source_alone(found), overrides))
    header = _read_header(found)
    metadata = Metadata.from_header(header)
    if not len(metadata.vocabulary):
        raise ModelError(f"{name}: no vocabulary: {keys.TOKENS} is absent or empty")
    if source is None:
        facts = _with_neighbours(Facts(metadata, overrides=parse_overrides(overrides, metadata)), found.parent)
    else:
        facts = Facts(metadata, _named_source(locate_source(source, revision), metadata))
    return Model(name, _completed(facts, overrides), found, header)


def _read_header(path: Path) -> Header:
    try:
        with path.open("rb", buffering=0) as stream:
            return read_header(stream, path.stat().st_size, str(path))
    except OSError as error:
        raise ModelError(f"{path}: {reason(error)}") from error


def _source_alone(files: Files) -> Facts:
    source = read_source(files)
    metadata = predict_metadata(source)
    return Facts(metadata, MatchedSource(source, metadata.vocabulary, named=True), predicted=True)


def _named_source(files: Files, metadata: Metadata) -> MatchedSource:
    source = read_source(files)
    if mismatch := vocabulary_mismatch(source, metadata.vocabulary):
        raise SourceError(f"{source.name}: another model's source, with a different vocabulary: {mismatch}")
    return MatchedSource(source, metadata.vocabulary, named=True)


def _with_neighbours(facts: Facts, folder: Path) -> Facts:
    """Use the source files that lie beside the GGUF, unless anything suggests that they are not its own."""
    if not has_source_files(Folder(folder)):
        return facts
    metadata = facts.metadata
    try:
        source = read_source(Folder(folder))
    except SourceError as error:
        return replace(facts, ignored_source=str(error))
    kind = resolve_kind(facts)[0]
    width = metadata.integer(f"{metadata.architecture}.embedding_length")
    if mismatch := vocabulary_mismatch(source, metadata.vocabulary):
        return replace(facts, ignored_source=f"their vocabulary is another model's: {mismatch}")
    if width and source.sizes.get("hidden_size", width) != width:
        return replace(facts, ignored_source=f"their hidden_size is not the GGUF's {width}")
    if source.declared and source.declared[0] != kind:
        cause = f"they describe a model of the kind {source.declared[0]}, and the GGUF is of the kind {kind}"
        return replace(facts, ignored_source=f"{cause}; name them with --source if they are its own")
    if not source.tokens.texts and not source.end_ids and not source.modules:
        return facts  # Some other program's config.json.
    return replace(facts, source=MatchedSource(source, metadata.vocabulary, named=False))


def _completed(facts: Facts, overrides: Overrides) -> Facts:
    facts = replace(facts, overrides=parse_overrides(overrides, facts.metadata))
    templates = facts.metadata.chat_templates or (facts.source.source.templates if facts.source else {})
    if templates and resolve_kind(facts)[0] in GENERATORS:
        return replace(facts, rendering=render_probes(templates))
    return facts
