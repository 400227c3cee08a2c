"""Gives Hugging Face's libraries a model's contract."""

import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import resolve
from endmark.contract.compare import compare
from endmark.engines.registry import engines_for
from endmark.errors import SourceInPlaceOfGguf, UsageError, WriteError, reason
from endmark.formats.gguf.overrides import Overrides
from endmark.formats.hf.files import Files, Folder
from endmark.formats.hf.overlay import overlaid
from endmark.formats.hf.source import Source, read_source
from endmark.locate.hub_models import RepositoryWithoutVocabulary
from endmark.locate.loader import Loader, LocatedModel, Name, load_one, local_path
from endmark.repair.diagnosis import diagnose
from endmark.repair.folder.export import exported_files
from endmark.repair.folder.output import refuse_conflicting_files


def export(
    model: Name,
    output: Name,
    *,
    source: Name | None = None,
    overrides: Overrides | None = None,
    revision: str | None = None,
    force: bool = False,
) -> list[Path]:
    """Write a tokenizer, template, config and generation config that agree with a GGUF's contract into a folder."""
    folder = Path(output)
    located = load_one(model, source, overrides, revision)
    held = located.loaded.source.files if located.loaded.source else None
    try:
        if isinstance(held, Folder) and folder.exists() and folder.samefile(held.root):
            raise UsageError(f"{folder} holds the source's own files; -o needs another folder")
        if folder.exists() and any(folder.iterdir()) and not force:
            raise WriteError(f"{folder}: the folder is not empty; --force overwrites files in it")
        files = _files(located, folder)
        folder.mkdir(parents=True, exist_ok=True)
        # All are written before any takes its name, so a full disk leaves no half of an export.
        with tempfile.TemporaryDirectory(prefix=".endmark-", dir=folder) as scratch:
            staged = [Path(scratch, str(number)) for number in range(len(files))]
            for path, content in zip(staged, files.values(), strict=True):
                path.write_bytes(content)
            for path, name in zip(staged, files, strict=True):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(folder / name)
    except OSError as error:
        raise WriteError(f"{folder}: cannot write: {reason(error)}") from error
    return [folder / name for name in sorted(files)]


def for_transformers(
    model: Name, *, source: Name | None = None, overrides: Overrides | None = None, revision: str | None = None
) -> tuple[Any, Any]:
    """A transformers tokenizer and GenerationConfig with a GGUF's EOS, stop tokens, and added BOS and EOS."""
    from endmark.plugins.transformers import load_exported

    with tempfile.TemporaryDirectory() as folder:
        export(model, folder, source=source, overrides=overrides, revision=revision)
        return load_exported(Path(folder))


def _files(located: LocatedModel, folder: Path) -> dict[str, bytes]:
    from endmark.plugins.gguf_tokenizer import repair_tokenizer
    from endmark.plugins.transformers import save_source

    if located.location is None:
        raise SourceInPlaceOfGguf(located.name)
    model = resolve(located.loaded)
    source = model.source
    if source and isinstance(source.files, RepositoryWithoutVocabulary):
        source = read_source(source.files.repository)
    if source and (model.has_named_source or (source.tokens.complete and source.model_type)):
        return _healthy_files(model, source, folder)
    with tempfile.TemporaryDirectory() as scratch:
        save_source(local_path(located), Path(scratch))
        repair_tokenizer(Path(scratch), model)
        return _healthy_files(model, read_source(Folder(Path(scratch))), folder)


def _healthy_files(model: ResolvedModel, source: Source, folder: Path) -> dict[str, bytes]:
    """With the source's chat template if that fits the GGUF's contract, and otherwise with the GGUF's own."""
    own = model.metadata.chat_templates
    for templates in [each for each in (source.templates, own) if each] or [own]:
        files = exported_files(model, source, templates)
        refuse_conflicting_files(folder, {".", *(str(PurePosixPath(name).parent) for name in files)}, files)
        files = _without_malformations(files, folder)
        with overlaid(Folder(folder), files) as written:
            if not (errors := _errors(model, written)):
                return files
    raise WriteError(f"{folder}: nothing was written, because the files would not be healthy: {'; '.join(errors)}")


def _without_malformations(files: dict[str, bytes], folder: Path) -> dict[str, bytes]:
    """What was malformed in the source's files is not passed on."""
    with overlaid(Folder(folder), files) as written:
        return files | {f.file: f.cleaned for f in read_source(written).malformations if f.cleaned and f.file in files}


def _errors(model: ResolvedModel, written: Files) -> list[str]:
    """What `check` would find in the folder, and where the folder departs from the GGUF's contract."""
    alone = resolve(Loader([]).load(written).loaded)
    engines = engines_for(alone)
    comparisons = [compare(model.needed, alone.view(engine).applied) for engine in engines]
    lost = [
        aspect for aspect in ("pair", "pooling", "prefix", "stop", "suffix") if any(c.of(aspect) for c in comparisons)
    ]
    return [error.message for error in diagnose(alone, engines).errors] + [
        f"its {each} would not be the GGUF's" for each in lost
    ]
