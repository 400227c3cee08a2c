"""Gives Hugging Face's libraries a model's contract."""

import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from endmark.checks.diagnose import diagnose
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import compare
from endmark.engines.registry import engines_for
from endmark.errors import SourceInPlaceOfGguf, UsageError, WriteError, reason
from endmark.formats.gguf.overrides import Overrides
from endmark.formats.hf.files import Files, Folder
from endmark.formats.hf.matching import MatchedSource
from endmark.formats.hf.overlay import overlaid
from endmark.formats.hf.source import read_source
from endmark.locate.hub_models import SmallFiles
from endmark.locate.loader import Loader, LocatedModel, Name, load_one, local_path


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
    held = located.loaded.source.source.files if located.loaded.source else None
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
    """A transformers tokenizer and GenerationConfig with a GGUF's EOS, stop set, prefix and suffix."""
    from endmark.plugins.transformers import load_exported

    with tempfile.TemporaryDirectory() as folder:
        export(model, folder, source=source, overrides=overrides, revision=revision)
        return load_exported(Path(folder))


def _files(model: LocatedModel, folder: Path) -> dict[str, bytes]:
    from endmark.plugins.gguf_tokenizer import mend
    from endmark.plugins.transformers import save_source

    if model.location is None:
        raise SourceInPlaceOfGguf(model.name)
    resolved = ResolvedModel(model.loaded)
    matched = resolved.facts.source
    if matched and isinstance(matched.source.files, SmallFiles):
        matched = MatchedSource(read_source(matched.source.files.repository), resolved.vocabulary, named=False)
    if matched and (matched.named or (matched.source.tokens.complete and matched.source.model_type)):
        return _healthy_files(resolved, matched, folder)
    with tempfile.TemporaryDirectory() as scratch:
        save_source(local_path(model), Path(scratch))
        mend(Path(scratch), resolved)
        matched = MatchedSource(read_source(Folder(Path(scratch))), resolved.vocabulary, named=False)
        return _healthy_files(resolved, matched, folder)


def _healthy_files(resolved: ResolvedModel, matched: MatchedSource, folder: Path) -> dict[str, bytes]:
    """With the source's template if it fits the GGUF's contract, and otherwise with the GGUF's own."""
    from endmark.plugins.folder import contract_files
    from endmark.repair.folder.output import refuse_leftovers

    own, theirs = resolved.metadata.chat_templates, matched.source.templates
    for templates in [each for each in (theirs, own) if each] or [own]:
        files = contract_files(resolved, matched, templates)
        refuse_leftovers(folder, {".", *(str(PurePosixPath(name).parent) for name in files)}, files)
        files = _without_flaws(files, folder)
        with overlaid(Folder(folder), files) as written:
            if not (faults := _faults(resolved, written)):
                return files
    raise WriteError(f"{folder}: nothing was written, as the files would not be healthy: {'; '.join(faults)}")


def _without_flaws(files: dict[str, bytes], folder: Path) -> dict[str, bytes]:
    """What was malformed in the source's files is not passed on."""
    with overlaid(Folder(folder), files) as written:
        return files | {f.file: f.cleaned for f in read_source(written).flaws if f.cleaned and f.file in files}


def _faults(resolved: ResolvedModel, written: Files) -> list[str]:
    """What `check` would find in the folder, and where it departs from the GGUF's contract."""
    alone = ResolvedModel(Loader([]).load(written).loaded)
    engines = engines_for(alone.facts)
    faults = [error.message for error in diagnose(alone, engines).errors]
    fields = ("stop", "prefix", "suffix", "pooling", "pair")
    applied = (alone.view(engine).applied for engine in engines)
    lost = {found.field for each in applied for found in compare(resolved.needed, each) if found.field in fields}
    return faults + [f"its {field} would not be the GGUF's" for field in sorted(lost)]
