"""Reads all that is known of a model. What several models share is read once."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from endmark.errors import EndmarkError, UsageError
from endmark.formats.gguf.header import Header, TensorData
from endmark.formats.gguf.key_patches import set_templates
from endmark.formats.gguf.overrides import Overrides, parse_overrides
from endmark.formats.hf.files import Files, Folder, has_source_files
from endmark.formats.kinship import Kinship
from endmark.formats.loaded_model import GoTemplate, LoadedModel, ModelfilePatch, OllamaSettings
from endmark.formats.ollama.manifest import OllamaModel
from endmark.formats.template.lenient import with_prelude, without_prelude
from endmark.formats.template.render import render_go_probes, render_probes
from endmark.locate.fix_options import OWN_TEMPLATE, FixOptions, template_patches, with_keys_of_other
from endmark.locate.headers import HeaderReader
from endmark.locate.hub_models import RepositoryWithoutVocabulary
from endmark.locate.location import LocalPart, Location
from endmark.locate.names import Found, find_one, find_source, is_hub_name
from endmark.locate.tensors import GgufWeights

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source
    from endmark.locate.folder_loader import FolderLoader
    from endmark.locate.sources import SourceMatcher

Name: TypeAlias = str | os.PathLike[str]
AUTO = "auto"
"""As the source, it asks for a search, unless a source folder has that name."""
_CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json")


class LocatedModel(NamedTuple):
    name: str
    loaded: LoadedModel
    location: Location | None = None
    header: Header | None = None
    weights: GgufWeights | None = None
    """None, like the location and the header, for a source model by itself."""

    def read_tensor(self, name: str, rows: Sequence[int] | None = None) -> TensorData:
        assert self.weights is not None
        return self.weights.read(name, rows)


def local_path(model: LocatedModel) -> Path:
    """The file for another program to load, downloaded if it is on the hub."""
    parts = [part.fetched() for part in model.location.parts] if model.location else []
    if not parts or not isinstance(parts[0], LocalPart):
        raise UsageError(f"{model.name}: this needs a GGUF file, on this machine or on the hub")
    return parts[0].path


class Loader:
    def __init__(
        self,
        models: Iterable[Name],
        source: Name | None = None,
        overrides: Overrides | None = None,
        revision: str | None = None,
        fix_options: FixOptions | None = None,
    ) -> None:
        """`revision` is for the models if one is on the hub, and otherwise for the source."""
        self._overrides = overrides or {}
        self._fix_options = fix_options or FixOptions()
        self._headers = HeaderReader()
        own_revision = None if any(is_hub_name(os.fspath(model)) for model in models) else revision
        self._own_revision = own_revision
        self._looks_for_source = source == AUTO and not has_source_files(Folder(Path(AUTO)))
        self._named = None
        if source is not None and not self._looks_for_source:
            self._named = _read_source(find_source(os.fspath(source), own_revision))

    def for_source_beside(self) -> "Loader":
        """For a source model that was found among GGUFs. `--source` and `--from` are meant for those."""
        return Loader([], None, self._overrides, None, self._fix_options._replace(other=None))

    def load(self, found: Found) -> LocatedModel:
        if not isinstance(found, Location):
            loaded = self._source_alone(found)
            other = _with_processor_template(loaded)
            return LocatedModel(
                found.name, replace(self._rendered(loaded), by_processor=other and self._rendered(other))
            )
        header, weights = self._headers.read(found)
        metadata = weights.metadata
        can_grow = len(found.parts) == 1 and not metadata.big_endian
        loaded = LoadedModel(
            metadata=metadata,
            overrides=parse_overrides(self._overrides, metadata),
            can_add_tensors=can_grow,
            files_beside=frozenset(name for name in _CONFIGS if found.neighbours and found.neighbours.has(name)),
        )
        loaded = self._with_source(loaded, weights, found)
        loaded = with_keys_of_other(loaded, self._fix_options, weights, self._own_revision)
        return LocatedModel(found.name, self._rendered(loaded, found.ollama), found, header, weights)

    def _with_source(self, loaded: LoadedModel, weights: GgufWeights, found: Location) -> LoadedModel:
        if self._named:
            return self._matcher.with_named(loaded, weights, self._named, found.name)
        try:
            if found.neighbours and has_source_files(found.neighbours):
                loaded = self._matcher.with_neighbours(loaded, weights, found.neighbours)
        except (EndmarkError, OSError) as error:
            loaded = replace(loaded, ignored_source=str(error))
        is_proved = loaded.matched_source is not None and loaded.matched_source.proof.kinship is Kinship.OWN
        if not is_proved and (self._looks_for_source or isinstance(found.neighbours, RepositoryWithoutVocabulary)):
            return self._matcher.with_found(loaded, weights, found, self._looks_for_source)
        return loaded

    @cached_property
    def _matcher(self) -> "SourceMatcher":
        from endmark.locate.sources import SourceMatcher

        return SourceMatcher(accepts_relative=self._fix_options.force)

    def _rendered(self, loaded: LoadedModel, ollama: OllamaModel | None = None) -> LoadedModel:
        """With the patches that the user requested, and the output of each template that may come to apply."""
        fix_options, metadata, requested = self._fix_options, loaded.metadata, loaded.requested
        if not (ollama and fix_options.template == OWN_TEMPLATE):
            requested += template_patches(fix_options, loaded, metadata.edited(requested))
        theirs = loaded.source.templates if loaded.source else {}
        candidates = [metadata.chat_templates, theirs, metadata.edited(requested).chat_templates]
        if fix_options.lenient:
            originals = list(map(without_prelude, candidates))
            candidates += [
                *originals,
                *(with_prelude(each, shown) for each in originals if (shown := render_probes(each))),
            ]
        manifest = _manifest_settings(ollama) if ollama else None
        if manifest and manifest.template and fix_options.template:
            requested += (ModelfilePatch.without_template(),)
        return replace(
            loaded,
            renderings={frozenset(each.items()): render_probes(each) for each in candidates},
            manifest=manifest,
            go_templates=_go_templates(candidates) if manifest and not manifest.has_renderer else {},
            requested=requested,
            has_chosen_template=bool(fix_options.template or fix_options.other),
            lenient=fix_options.lenient,
        )

    def _source_alone(self, files: Files) -> LoadedModel:
        if self._fix_options.other:
            raise UsageError(f"{files.name} is a source model, and --from repairs a GGUF")
        return self._folders.load(files)

    @cached_property
    def _folders(self) -> "FolderLoader":
        from endmark.locate.folder_loader import FolderLoader

        return FolderLoader(self._named, self._overrides)


def load_one(
    model: Name,
    source: Name | None,
    overrides: Overrides | None,
    revision: str | None,
    fix_options: FixOptions | None = None,
) -> LocatedModel:
    found = find_one(os.fspath(model), revision)
    return Loader([model], source, overrides, revision, fix_options).load(found)


def _read_source(files: Files) -> "Source":
    from endmark.formats.hf.source import read_source

    return read_source(files)


def _with_processor_template(loaded: LoadedModel) -> LoadedModel | None:
    assert loaded.matched_source is not None and loaded.source is not None
    source, templates = loaded.source, loaded.source.chat_templates
    if not (templates.has_processor and templates.of_processor) or templates.of_processor == source.templates:
        return None
    return replace(
        loaded,
        metadata=loaded.metadata.edited(set_templates(loaded.metadata, templates.of_processor)),
        matched_source=loaded.matched_source._replace(source=replace(source, templates=templates.of_processor)),
    )


def _manifest_settings(ollama: OllamaModel) -> OllamaSettings:
    has_template = bool(ollama.template.strip()) and not ollama.has_renderer
    template = GoTemplate(ollama.template, render_go_probes(ollama.template)) if has_template else None
    system = "\n\n".join(text for command, text in ollama.texts if command == "SYSTEM")
    return OllamaSettings(ollama.stop, template, ollama.has_renderer, system, dict(ollama.texts).get("REQUIRES", ""))


def _go_templates(candidates: list[Mapping[str, str]]) -> dict[frozenset[tuple[str, str]], GoTemplate | str]:
    from endmark.formats.ollama.template_writer import go_template_like

    return {frozenset(each.items()): go_template_like(each) for each in candidates if each}
