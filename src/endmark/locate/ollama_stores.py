"""Finds Ollama's model stores: the user's own, and that of a systemd service, whose settings are in its unit."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# In systemd's order of precedence.
_UNIT_FOLDERS = (
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
_USER_UNIT_FOLDER = "~/.config/systemd/user"
# The default stores of Ollama's installer, of Linux distributions' packages, and of the snap.
_SERVICE_STORES = (
    "/usr/share/ollama/.ollama/models",
    "~ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)


def stores() -> list[Path]:
    """The user's own store, followed by every service's store that exists."""
    own = _expanded(os.environ.get("OLLAMA_MODELS") or "~/.ollama/models")
    named = [_store_of_unit((_USER_UNIT_FOLDER,)), _store_of_unit(_UNIT_FOLDERS), *_SERVICE_STORES]
    found = {os.path.realpath(own): own}
    for store in map(_expanded, filter(None, named)):
        if os.path.isdir(store):  # noqa: PTH112 - Path.is_dir raises where a service's home is closed.
            found.setdefault(os.path.realpath(store), store)
    return list(found.values())


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user.


def _store_of_unit(folders: tuple[str, ...]) -> str | None:
    variables: dict[str, str] = {}
    from_files: dict[str, str] = {}
    user = ""
    for key, value in (setting for file in _unit_files(folders) for setting in _settings(file)):
        if key == "User":
            user = value
        elif key == "Environment" and not value:
            variables.clear()
        elif key == "Environment":
            variables.update(word.partition("=")[::2] for word in _words(value))
        elif key == "EnvironmentFile":
            from_files.update((name, " ".join(_words(text))) for name, text in _settings(Path(value.lstrip("-"))))
    variables |= from_files
    home = variables.get("HOME") or f"~{user}"
    if store := variables.get("OLLAMA_MODELS"):
        return store.replace("%h", home)
    return None if home == "~" else f"{home}/.ollama/models"


def _unit_files(folders: tuple[str, ...]) -> list[Path]:
    """The unit, and then its overrides by name. Of two files with one name, the earlier folder's counts."""
    units = [_expanded(folder) / "ollama.service" for folder in folders]
    overrides: dict[str, Path] = {}
    for unit in units:
        with suppress(OSError):
            for override in Path(f"{unit}.d").glob("*.conf"):
                overrides.setdefault(override.name, override)
    return [*filter(os.path.isfile, units)][:1] + [overrides[name] for name in sorted(overrides)]


def _settings(file: Path) -> Iterator[tuple[str, str]]:
    with suppress(OSError, ValueError):
        for line in file.read_text(encoding="utf-8-sig").replace("\\\n", " ").splitlines():
            key, _, value = line.partition("=")
            yield key.strip(), value.strip()


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []
