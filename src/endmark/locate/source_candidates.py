"""The repositories that may be a GGUF's source. A card or a header is untrusted, so it can name only the hub."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from endmark.errors import EndmarkError, SourceError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.files import TOKENIZER_FILES, Files, Folder, read_json
from endmark.formats.hf.sizes import WIDTH, differing_sizes, read_sizes
from endmark.locate.hub import Repository
from endmark.locate.hub_models import RepositoryWithoutVocabulary
from endmark.locate.hub_names import parse_address, parse_short_name
from endmark.locate.location import Location

_MOST_NAMED = 4
_ADDRESS_KEYS = (
    *("general.source.repo_url", "general.source.url", "general.source.huggingface.repository"),
    *("general.repo_url", "general.url"),
    *(f"general.base_model.{number}.repo_url" for number in range(_MOST_NAMED)),
)
_CACHE_PREFIX = "models--"


class Candidate(NamedTuple):
    name: str
    origin: str
    """How it was found, as the rest of a sentence that starts with its name."""
    files: Files


def on_the_card(location: Location) -> Iterator[Candidate]:
    if isinstance(location.neighbours, RepositoryWithoutVocabulary):
        for name in location.neighbours.repository.base_models[:_MOST_NAMED]:
            yield from _on_the_hub(name, "which the model card names as base_model")


def in_the_cache(metadata: Metadata) -> Iterator[Candidate]:
    """The snapshots whose sizes are the GGUF's. No request is made for any other."""
    from huggingface_hub import constants

    for snapshot in sorted(Path(constants.HF_HUB_CACHE).glob(f"{_CACHE_PREFIX}*/snapshots/*")):
        name, folder = snapshot.parents[1].name.removeprefix(_CACHE_PREFIX).replace("--", "/"), Folder(snapshot)
        with suppress(EndmarkError, OSError):
            sizes = read_sizes(read_json(folder, "config.json"))
            if WIDTH in sizes and not any(differing_sizes(sizes, metadata)):
                # The cache has only the files that someone has asked for.
                is_whole = any(map(folder.has, TOKENIZER_FILES)) and any(snapshot.glob("*.safetensors"))
                files = folder if is_whole else Repository(name, snapshot.name, SourceError)
                yield Candidate(name, "from the hub's cache on this machine", files)


def in_the_header(metadata: Metadata) -> Iterator[Candidate]:
    named = [each for key in _ADDRESS_KEYS for each in _on_the_hub(metadata.text(key), f"which {key} names")]
    yield from named
    # The converter records the source's base model and the source's own name, but seldom its address.
    owners = (metadata.text("general.organization"), *(each.name.partition("/")[0] for each in named))
    name = re.sub(r"\s+", "-", metadata.text(keys.NAME).strip())
    for owner in dict.fromkeys(filter(None, owners)):
        yield from _on_the_hub(f"{owner}/{name}", f"which {keys.NAME} suggests")


def _on_the_hub(name: str, origin: str) -> Iterator[Candidate]:
    if len(name) < 512 and (hub := parse_address(name) or parse_short_name(name)):
        yield Candidate(hub.repo, origin, Repository(hub.repo, hub.revision, SourceError))
