"""Reads a Hugging Face folder as a model of its own, with the base model that it was fine-tuned from."""

from dataclasses import replace

from endmark.errors import EndmarkError, NotAModel, RepairInterrupted, SourceError
from endmark.formats.gguf.overrides import Overrides, parse_overrides
from endmark.formats.hf.adapter import Adapter, read_adapter_of
from endmark.formats.hf.conversion import predict_metadata
from endmark.formats.hf.converter import pre_tokenizer_hashes
from endmark.formats.hf.files import TOKENIZER_FILES, Files, Folder
from endmark.formats.hf.matching import MatchedSource, why_not_its_base
from endmark.formats.hf.overlay import WithTokenizerOf
from endmark.formats.hf.source import Source, read_source
from endmark.formats.hf.tasks import not_handled
from endmark.formats.loaded_model import LoadedModel, OutputTable
from endmark.formats.template.probes import ANSWER, FOLLOW_UP
from endmark.formats.template.render import render_probes
from endmark.locate.hub import Repository
from endmark.locate.location import has_repair_file
from endmark.locate.names import find_source, is_hub_name
from endmark.locate.output_table import read_output_table
from endmark.locate.tensors import Safetensors
from endmark.text import excerpt


class FolderLoader:
    """A repair reads a folder again with some files changed, and never its weights or its base. Those are read once."""

    def __init__(self, named_base: Source | None, overrides: Overrides) -> None:
        self._named_base, self._overrides = named_base, overrides
        self._bases: dict[str, Source | str] = {}
        self._rows: dict[str, int | None] = {}
        self._tables: dict[str, OutputTable] = {}

    def load(self, files: Files) -> LoadedModel:
        if isinstance(files, Folder) and has_repair_file(files.root, "journal"):
            raise RepairInterrupted(files.name)
        adapter = read_adapter_of(files)
        if files.name not in self._bases:
            self._bases[files.name] = self._named_base or (self._base_of(adapter, files) if adapter else "")
        found = self._bases[files.name]
        base, why_unread = (None, found) if isinstance(found, str) else (found, "")
        borrows_tokenizer = adapter is not None and not any(map(files.has, TOKENIZER_FILES))
        if borrows_tokenizer and base is None:
            raise SourceError(f"{files.name}: the adapter has no tokenizer, and {why_unread}")
        source = read_source(WithTokenizerOf(files, base.files) if base and borrows_tokenizer else files)
        if source.other_task and not source.tokens.texts:
            raise NotAModel(files.name, not_handled(source.other_task))
        metadata = predict_metadata(source)
        if base and (mismatch := why_not_its_base(base, source)):
            if self._named_base:
                raise SourceError(f"{base.name}: not the base model of {files.name}: {mismatch}")
            base, why_unread = None, f"its base model has another vocabulary: {mismatch}"
        if base and adapter:
            source = replace(source, base_eos_ids=base.loaded_eos_ids.usual)
        weights = Safetensors(files, source.folder)
        if files.name not in self._rows:
            self._rows[files.name] = weights.embedding_rows()
        if files.name not in self._tables and source.templates and not (source.declared or source.other_task):
            self._tables[files.name] = read_output_table(source, weights, base, _possible_ends(source))
        return LoadedModel(
            metadata=metadata,
            matched_source=MatchedSource(source, metadata.vocabulary, named=True),
            overrides=parse_overrides(self._overrides, metadata),
            source_rows=self._rows[files.name],
            is_hf_folder=True,
            output_table=self._tables.get(files.name),
            base=base,
            why_base_unread=why_unread,
            borrows_tokenizer=borrows_tokenizer,
            pre_tokenizer_hashes=pre_tokenizer_hashes(source),
        )

    def _base_of(self, adapter: Adapter, files: Files) -> Source | str:
        """The base model, or why it cannot be read."""
        # What is on the hub must not choose a folder on this machine.
        if not adapter.base or (isinstance(files, Repository) and not is_hub_name(adapter.base)):
            return "it names no base model that can be found; name one with --source"
        try:
            return read_source(find_source(adapter.base, adapter.revision))
        except EndmarkError as error:
            return f"its base model cannot be read ({excerpt(str(error), 200)}); name it with --source"


def _possible_ends(source: Source) -> list[int]:
    """The added tokens that the chat template writes after an answer, and the EOS."""
    tokens, rendering = source.tokens, render_probes(source.templates)
    outputs = [rendering.outputs.get(probe, "") for probe in ("answer", "dialogue")] if rendering else []
    after_answer = "".join(output.rpartition(ANSWER)[2].partition(FOLLOW_UP)[0][:200] for output in outputs)
    written = [token for token in tokens.added if tokens.texts[token].strip() and tokens.texts[token] in after_answer]
    eos = tokens.ids.get(tokens.text_of("eos") or "")
    return [*([] if eos is None else [eos]), *written, *source.eos_ids.usual]
