"""The vLLM plugin that applies a GGUF's EOS and stop tokens.

vLLM has no public hook for this, so its methods are wrapped.
"""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import wraps
from pathlib import Path
from typing import Any

from endmark.checks.resolve import resolve
from endmark.contract.compare import compare
from endmark.contract.values import AppliedContract, AppliedStops
from endmark.errors import ModelError
from endmark.locate.folders import file_location
from endmark.locate.hub import Repository
from endmark.locate.hub_models import hub_locations
from endmark.locate.loader import Loader
from endmark.locate.location import Location, gguf_sets
from endmark.text import printable

SWITCH = "ENDMARK_VLLM"
# Kept in the environment, because vLLM's other processes get only a ModelConfig, which lacks the download folder.
_DOWNLOAD_FOLDER = "ENDMARK_VLLM_DOWNLOAD_DIR"
_log = logging.getLogger("vllm.endmark")
# A model's primary EOS and all its stop tokens, or None if vLLM's own are right.
_StopTokens = tuple[int, list[int]] | None
_decided: dict[tuple[object, ...], _StopTokens] = {}


def register() -> None:
    """The entry point. vLLM calls it in every process, and may call it again."""
    if os.environ.get(SWITCH, "").lower() in ("0", "false", "off", "no"):
        return
    try:
        from vllm.config import ModelConfig
        from vllm.engine.arg_utils import EngineArgs

        _wrap(ModelConfig, "try_get_generation_config", _generation_config)
        _wrap(EngineArgs, "create_model_config", _note_download_folder)
    except (ImportError, AttributeError) as error:
        _log.warning("endmark: this vLLM lacks a hook that the plugin needs, so GGUFs run as before: %s", error)


def _wrap(owner: type, name: str, after: Callable[[Any, Any], Any]) -> None:
    original = getattr(owner, name)
    if getattr(original, "_endmark", False):
        return

    @wraps(original)
    def wrapped(self: Any, *arguments: Any, **options: Any) -> Any:
        return after(self, original(self, *arguments, **options))

    vars(wrapped)["_endmark"] = True
    setattr(owner, name, wrapped)


def _note_download_folder(engine_arguments: Any, model_config: Any) -> Any:
    if folder := getattr(engine_arguments, "download_dir", None):
        os.environ[_DOWNLOAD_FOLDER] = str(folder)
    return model_config


def _identity(model_config: Any) -> tuple[object, ...]:
    fields = ("model_weights", "model", "tokenizer", "revision", "generation_config")
    return tuple(str(getattr(model_config, field, None)) for field in fields)


def _generation_config(model_config: Any, config: dict[str, Any]) -> dict[str, Any]:
    identity = _identity(model_config)
    if identity not in _decided:
        try:
            _decided[identity] = _decide(model_config, config)
        except Exception as error:  # A failure in the plugin must never keep vLLM from starting.
            _decided[identity] = None
            _log.warning("endmark: cannot apply the GGUF's contract, so vLLM runs as before: %s", printable(str(error)))
    stops = _decided[identity]
    return config | {"eos_token_id": stops[1]} if stops else config


def _primary_eos(renderer: Any, theirs: int | None) -> int | None:
    stops = _decided.get(_identity(getattr(renderer, "model_config", None)))
    return stops[0] if stops else theirs


def _decide(model_config: Any, config: dict[str, Any]) -> _StopTokens:
    name = str(getattr(model_config, "model_weights", None) or model_config.model)
    if not name.lower().endswith(".gguf") and getattr(model_config, "quantization", None) != "gguf":
        return None
    # vLLM pins the revision to the config's repository, which may not be the weights'.
    revision = model_config.revision
    if name.rpartition(":")[0] != model_config.model:
        revision = getattr(revision, "initial", revision)
    # vLLM has already read the files next to the GGUF, so they are not used as a source.
    location = replace(_locate(name, revision and str(revision)), neighbours=None)
    resolved = resolve(Loader([]).load(location).loaded)
    contract, vocabulary = resolved.needed, resolved.vocabulary
    if contract.eos is None:
        return None

    from vllm.renderers.base import BaseRenderer
    from vllm.tokenizers import cached_tokenizer_from_config

    their_eos = getattr(cached_tokenizer_from_config(model_config), "eos_token_id", None)
    listed = config.get("eos_token_id")
    theirs = {t for t in (their_eos, *(listed if isinstance(listed, list) else [listed])) if t is not None}
    differences = compare(contract, AppliedContract({"stop": AppliedStops(tuple(theirs)), "eos": their_eos}))
    if not differences.of("stop") and not differences.of("eos"):
        return None
    stop = {*contract.stop, *(t for t in theirs if t in vocabulary and t not in differences.tokens("stop"))}
    _wrap(BaseRenderer, "get_eos_token_id", _primary_eos)
    ours = vocabulary.describe(contract.eos), vocabulary.describe_all(sorted(stop))
    _log.warning("endmark: the GGUF's EOS is %s and it stops on %s; the tokenizer's EOS was %s", *ours, their_eos)
    return contract.eos, sorted(stop)


def _locate(name: str, revision: str | None) -> Location:
    """Finds the file that vllm-gguf-plugin will load.

    A remote file is read by range requests or from the cache, never downloaded.
    """
    if Path(name).is_file():
        return file_location(Path(name))
    place, colon, tag = name.rpartition(":")
    if colon and Path(place).is_dir():
        return file_location(Path(place, _chosen(gguf_sets(os.listdir(place)), [f"*-{tag}"], name)))  # noqa: PTH208
    repo, file = (place, None) if colon else ("/".join(name.split("/")[:2]), "/".join(name.split("/")[2:]))
    # When the file name is given explicitly, vllm-gguf-plugin ignores both the revision and the download folder.
    folder = os.environ.get(_DOWNLOAD_FOLDER) if colon else None
    repository = Repository(repo, revision if colon else None, ModelError, folder)
    starts = [f"*{mark}{spelling}" for mark in ".-" for spelling in (tag.upper(), tag.lower())]
    return hub_locations(repository, repo, file or _chosen(gguf_sets(repository.files), starts, name), None)[0]


def _chosen(files: Iterable[str], starts: list[str], name: str) -> str:
    """Chooses as vllm-gguf-plugin does, unlike llama.cpp: the top-level file with the quantization tag and the fewest
    hyphens.
    """
    patterns = [start + end for start in starts for end in (".gguf", "-*.gguf")]
    fitting = [file for file in files if "/" not in file and any(fnmatchcase(file, each) for each in patterns)]
    if not fitting:
        raise ModelError(f"{name}: no such file")
    return min(fitting, key=lambda file: (file.count("-"), file))
