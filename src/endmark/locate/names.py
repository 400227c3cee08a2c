"""Resolves a MODEL or --source argument to the models that it names."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias
from urllib.parse import urlsplit

from endmark.errors import EndmarkError, ModelError, SourceError, reason
from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS, Files, Folder, has_source_files
from endmark.locate import ollama
from endmark.locate.folders import cache_folders, file_location, is_weights_file, naming_file, nested_models, walk
from endmark.locate.hub import Repository
from endmark.locate.hub_models import hub_locations, is_projector
from endmark.locate.hub_names import HubName, parse_address, parse_short_name
from endmark.locate.location import Location, part_names
from endmark.locate.ranges import UrlPart
from endmark.models.hf_classes import EXAMPLE_HUB_NAME
from endmark.text import listed

Found: TypeAlias = Location | Files
"""A GGUF, or the files of a Hugging Face model."""
Failure: TypeAlias = tuple[str, EndmarkError]

_BARE_NAME = re.compile(r"\w[\w.-]+(?:[@:][\w.-]+)*", re.ASCII)
# It has only letters, unlike the end of a name such as Model-0.5B.
_FILE_EXTENSION = re.compile(r"\.[a-z]+$", re.I)
_SECRET_PARAMETER = re.compile(r"([?&][\w-]*(?:token|sig|key|auth|credential|password|secret)[\w-]*=)[^&]*", re.I)


def find_all(name: str, revision: str | None) -> Iterator[Found | Failure]:
    """Every model that `name` stands for. A model that cannot be found is yielded as a Failure, and not raised."""
    try:
        yield from _find(name, revision, one=False)
    except EndmarkError as error:
        yield redacted(name), error


def find_installed() -> Iterator[Found | Failure]:
    seen = set()
    for found in (found for folder in cache_folders() for found in walk(folder)):
        # The hub's cache links one blob into every snapshot that has it.
        real = os.path.realpath(name_of(found))
        if real not in seen:
            seen.add(real)
            yield found
    for name in ollama.installed_names():
        yield from find_all(name, None)


def find_one(name: str, revision: str | None) -> Found:
    """The one model that `name` stands for. A GGUF is preferred, and among a repository's GGUFs llama.cpp's default."""
    return only_one(name, find_with_source(name, revision)[1])


def find_with_source(name: str, revision: str | None) -> tuple[Files | None, list[Found | Failure]]:
    """The source model that shares a folder or a repository with GGUFs, if there is one, and the other models."""
    found = list(_find(name, revision, one=True))
    source = source_among(found)
    return source, [each for each in found if each is not source]


def source_among(found: list[Found | Failure]) -> Files | None:
    """The Hugging Face model among `found`, but only if there are GGUFs too."""
    sources = (each for each in found if not isinstance(each, Location | tuple))
    return next(sources, None) if any(isinstance(each, Location) for each in found) else None


def only_one(name: str, found: list[Found | Failure]) -> Found:
    models = {item.name: item for item in found if not isinstance(item, tuple)}
    names = [model for model in models if not is_projector(Path(model).name)] or list(models)
    if len(names) > 1:
        raise ModelError(f"{redacted(name)} holds {len(names)} models, so name one: {listed(names)}")
    if not names:
        raise next(item[1] for item in found if isinstance(item, tuple))
    return models[names[0]]


def name_of(found: Found | Failure) -> str:
    return found[0] if isinstance(found, tuple) else found.name


def find_source(name: str, revision: str | None) -> Files:
    path = _existing(name, SourceError)
    if path is None:
        hub = _hub_name(name, SourceError)
        if hub.tag or hub.file or hub.folder:
            raise SourceError(f"{redacted(name)}: a source is a whole repository, not a GGUF or a folder in one")
        return Repository(hub.repo, hub.revision or revision, SourceError)
    if not path.is_dir():
        raise SourceError(f"{name}: a source is a folder or a hub name, not a file")
    return Folder(path)


def redacted(name: str) -> str:
    """A name fit for a report: without the password or the signature of a URL."""
    if "://" not in name:
        return name
    return _SECRET_PARAMETER.sub(r"\1REDACTED", re.sub(r"(?<=://)[^/]*@", "", name, count=1))


def is_hub_name(name: str) -> bool:
    """Whether a MODEL is on the hub, in any spelling."""
    if name.startswith(ollama.PREFIX) or os.path.lexists(name):
        return False
    return bool(parse_address(name) or parse_short_name(name))


def _find(name: str, revision: str | None, one: bool) -> Iterator[Found | Failure]:
    if name.startswith(ollama.PREFIX):
        yield ollama.ollama_location(name)
    elif name.lower().startswith(("http://", "https://")) and not parse_address(name):
        yield _at_url(name)
    elif (path := _existing(name, ModelError)) is None:
        yield from _on_hub(_hub_name(name, ModelError), revision, one)
    elif path.name in SOURCE_BESIDE_GGUFS and path.is_file():
        yield Folder(path.parent, path.name)
    elif not path.is_dir():
        yield file_location(path)
    else:
        yield from _in_folder(name, path)


def _in_folder(name: str, path: Path) -> Iterator[Found | Failure]:
    found = list(walk(path))
    if any(isinstance(each, Location) for each in found):
        # The source comes first, as its repair changes the evidence for the GGUFs beside it.
        yield from [Folder(path, file)] if (file := naming_file(Folder(path))) else []
        yield from found
    elif has_source_files(Folder(path)):
        yield from [Folder(path), *found]
    elif found:
        yield from found
    elif nested := nested_models(path):
        raise ModelError(f"{name}: the folder is no model, but holds some, so name one: {listed(nested)}")
    else:
        raise ModelError(f"{name}: the folder holds no GGUF files, and is not a source model")


def _existing(name: str, failure: type[EndmarkError]) -> Path | None:
    if not name or "\0" in name:
        raise failure("the name is empty" if not name else f"{name}: no such file or folder")
    if "://" in name:
        return None
    try:
        mode = Path(name).stat().st_mode
    except OSError as error:
        # Windows calls a name with a colon invalid, and a hub name may have one.
        if isinstance(error, FileNotFoundError) or getattr(error, "winerror", None) == 123:
            return None
        raise failure(f"{name}: {reason(error)}") from error
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise failure(f"{name}: not a regular file")
    return Path(name)


def _hub_name(name: str, failure: type[EndmarkError]) -> HubName:
    if address := parse_address(name):
        return address
    if "://" in name:
        raise failure(f"{redacted(name)}: not a model's repository on the hub, or on the mirror that HF_ENDPOINT names")
    if _may_lack_organisation(name):
        raise failure(
            f"{name}: no such file or folder; if you mean a model on the Hugging Face hub, "
            f"its name needs the organisation, as in {EXAMPLE_HUB_NAME}"
        )
    hub = parse_short_name(name)
    # If the name starts with a folder that exists, it is a mistyped path, and is not sent to the hub.
    if not hub or Path(hub.repo if hub.file else hub.repo.split("/")[0]).is_dir():
        raise failure(f"{name}: no such file or folder")
    return hub


def _may_lack_organisation(name: str) -> bool:
    """Whether `name` could be the second half of a hub name. One with a folder or a file extension is a path."""
    return bool(_BARE_NAME.fullmatch(name)) and not _FILE_EXTENSION.search(name)


def _on_hub(hub: HubName, revision: str | None, one: bool) -> list[Found]:
    repository = Repository(hub.repo, hub.revision or revision, ModelError)
    # The reported name must find the same commit again, also in a suggested command that repeats --revision.
    prefix = hub.repo if hub.revision == "main" and revision is None else hub.prefix
    if hub.file in SOURCE_BESIDE_GGUFS and repository.has(hub.file):
        return [repository.named(f"{prefix}/{hub.file}")]
    ggufs = hub_locations(repository, prefix, hub.file, hub.tag, hub.folder, one)
    is_whole = not (hub.file or hub.tag or hub.folder)
    # Many GGUF repositories include the source's config files. Only one with weights counts as a source model too.
    if ggufs and is_whole and any(map(is_weights_file, repository.children(""))) and (file := naming_file(repository)):
        return [repository.named(f"{prefix}/{file}"), *ggufs]
    return [*ggufs] or [repository]


def _at_url(url: str) -> Location:
    try:
        split = urlsplit(url)
    except ValueError as error:
        raise ModelError(f"{redacted(url)}: {error}") from error
    urls = [split._replace(path=path) for path in part_names(split.path)]
    parts = tuple(UrlPart(redacted(address.geturl()), address.geturl()) for address in urls)
    return Location(parts[0].name, parts)
