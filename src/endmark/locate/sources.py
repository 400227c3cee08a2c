"""Gives a GGUF its source: the one that the user named, the files beside it, or one that is looked up and proved."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from endmark.contract.vocabulary import Vocabulary
from endmark.errors import EndmarkError, SourceError
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.files import Files, read_json
from endmark.formats.hf.matching import MatchedSource, vocabulary_mismatch
from endmark.formats.hf.modules import read_modules, transformer_folder
from endmark.formats.hf.sizes import read_sizes
from endmark.formats.hf.source import Source, read_source
from endmark.formats.kinship import Kinship, Proof
from endmark.formats.loaded_model import LoadedModel
from endmark.locate import source_candidates
from endmark.locate.folders import is_weights_file
from endmark.locate.hub_models import RepositoryWithoutVocabulary
from endmark.locate.location import Location
from endmark.locate.proving import prove_source
from endmark.locate.source_candidates import Candidate
from endmark.locate.tensors import GgufWeights, SampledSafetensors
from endmark.text import excerpt, listed, printable

_NOT_OWN = {Kinship.RELATIVE: "is a relative", Kinship.OTHER: "is another model", Kinship.UNPROVED: "is unproved"}


class SourceMatcher:
    """What the quantizations of one model share is read once."""

    def __init__(self, accepts_relative: bool) -> None:
        self._accepts_relative = accepts_relative
        self._last_read: dict[str, tuple[Files, Source]] = {}
        self._compared: tuple[Source, Vocabulary, str | None] | None = None
        self._weights: dict[str, tuple[Files, SampledSafetensors]] = {}
        self._candidates: dict[tuple[str, str], Files] = {}
        self._failures: dict[str, str] = {}

    def with_named(self, loaded: LoadedModel, weights: GgufWeights, source: Source, name: str) -> LoadedModel:
        proof = self._proof(source, weights)
        if proof.kinship is Kinship.OTHER and not (self._mismatch(source, weights.metadata) or _has_weights(source)):
            # A tokenizer is often kept with the config of any one of the models that share it.
            proof = Proof(Kinship.UNPROVED, f"it has no weights to compare, and {proof.reason}")
        if proof.kinship is Kinship.OTHER:
            raise SourceError(f"{source.name}: another model's source, not {name}'s: {proof.reason}")
        return self._matched(loaded, source, proof, named=True)

    def with_neighbours(self, loaded: LoadedModel, weights: GgufWeights, files: Files) -> LoadedModel:
        """Uses the source files that lie beside the GGUF, unless anything suggests that they are not its own."""
        source = self._read(files, "neighbours")
        if (proof := self._proof(source, weights)).kinship is Kinship.OTHER:
            return replace(loaded, ignored_source=f"they are another model's: {proof.reason}")
        if not (source.tokens.texts or source.tokens.named or source.eos_ids.usual or source.modules):
            return loaded  # Some other program's config.json.
        return self._matched(loaded, source, proof, named=False)

    def with_found(self, loaded: LoadedModel, weights: GgufWeights, location: Location, is_asked: bool) -> LoadedModel:
        """Without `--source auto`, which `is_asked` stands for, only the card of a GGUF on the hub is tried."""
        refused: dict[str, str] = {}
        for candidate in self._distinct(location, loaded.metadata, is_asked):
            try:
                source, proof = self._if_own(candidate.files, weights)
            except (EndmarkError, OSError) as error:
                refused[candidate.name] = excerpt(str(error), 200)
                continue
            if source:
                matched = MatchedSource(source, loaded.metadata.vocabulary, named=True, proof=proof)
                found = printable(f"{candidate.name}, {candidate.origin}")
                _log(f"the source is {found}")
                return replace(loaded, matched_source=matched._replace(found=found), ignored_source=None)
            refused[candidate.name] = f"{excerpt(candidate.name)} {_NOT_OWN[proof.kinship]} ({proof.reason})"
        nothing = "neither the header nor the hub's cache has a model to try" if is_asked else ""
        return replace(loaded, failed_lookup=listed(refused.values(), most=4) or nothing)

    def _distinct(self, location: Location, metadata: Metadata, is_asked: bool) -> Iterator[Candidate]:
        groups = [source_candidates.on_the_card(location)]
        if is_asked:
            groups += [source_candidates.in_the_cache(metadata), source_candidates.in_the_header(metadata)]
        tried = set()
        for candidate in (each for group in groups for each in group):
            key = candidate.files.name.lower(), str(getattr(candidate.files, "revision", ""))
            if key not in tried:
                tried.add(key)
                yield candidate._replace(files=self._candidates.setdefault(key, candidate.files))

    def _if_own(self, files: Files, weights: GgufWeights) -> tuple[Source | None, Proof]:
        """The weights come first, since a tokenizer is a far larger download."""
        if failure := self._failures.get(files.name):
            raise SourceError(failure)
        try:
            folder = transformer_folder(read_modules(files))
            sizes = read_sizes(read_json(files, f"{folder}config.json"))
        except EndmarkError as error:  # A gated repository is not asked again for each quantization.
            self._failures[files.name] = str(error)
            raise
        if (proof := prove_source(weights, sizes, self._weights_of(files, folder))).kinship is not Kinship.OWN:
            return None, proof
        if mismatch := self._mismatch(source := self._read(files, "found"), weights.metadata):
            return None, Proof(Kinship.OTHER, mismatch)
        return source, proof

    def _matched(self, loaded: LoadedModel, source: Source, proof: Proof, named: bool) -> LoadedModel:
        matched = MatchedSource(source, loaded.metadata.vocabulary, named, proof)
        if proof.kinship is Kinship.RELATIVE:
            _log(f"{printable(source.name)} is a relative of the model, and not its own source: {proof.reason}")
            if not (self._accepts_relative and named):
                matched = matched._replace(source=source.as_relative(), withheld=source)
        return replace(loaded, matched_source=matched)

    def _proof(self, source: Source, weights: GgufWeights) -> Proof:
        if mismatch := self._mismatch(source, weights.metadata):
            return Proof(Kinship.OTHER, mismatch)
        return prove_source(weights, source.sizes, self._weights_of(source.files, source.folder))

    def _weights_of(self, files: Files, folder: str) -> SampledSafetensors:
        if files.name not in self._weights or self._weights[files.name][0] != files:
            self._weights[files.name] = files, SampledSafetensors(files, folder)
        return self._weights[files.name][1]

    def _mismatch(self, source: Source, metadata: Metadata) -> str | None:
        vocabulary = metadata.vocabulary
        if not self._compared or self._compared[0] is not source or self._compared[1] is not vocabulary:
            self._compared = source, vocabulary, vocabulary_mismatch(source, vocabulary, metadata.embedding_rows or 0)
        return self._compared[2]

    def _read(self, files: Files, role: str) -> Source:
        if role not in self._last_read or self._last_read[role][0] != files:
            source = read_source(files)
            if isinstance(files, RepositoryWithoutVocabulary) and files.hides_tokenizer:
                # Its post-processor outranks the flags, so without it they say nothing.
                source = replace(source, added_tokens=replace(source.added_tokens, prefix=None, suffix=None, pair=None))
            self._last_read[role] = files, source
        return self._last_read[role][1]


def _has_weights(source: Source) -> bool:
    """In any format."""
    return any(is_weights_file(name.rpartition("/")[2]) for name in source.files.children(source.folder.rstrip("/")))


@cache
def _log(message: str) -> None:
    """Once, though `serve` may load its model twice."""
    logging.getLogger("endmark").info("%s", message)
