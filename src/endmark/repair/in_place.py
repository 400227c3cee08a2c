"""What a repair in place does alike for a GGUF file and for a Hugging Face model folder.

Both lock the model's folder, and keep an undo record that starts with the line `MAGIC VERSION`, followed by one line
of JSON. docs/in-place.md gives both formats.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from endmark.advice import Command
from endmark.errors import ModelError, WriteError, reason
from endmark.locate.location import real
from endmark.repair import durable_io
from endmark.repair.guards import lock_folder_of

# A note on an interruption is a plain string, so the commands in it cannot be completed with the model's name.
HOW_TO_UNDO = f"{Command('undo').hint} gives back the original"
HOW_TO_RECOVER = f"{Command('fix', '--in-place').hint} finishes the repair, and {HOW_TO_UNDO}"

_VERSION = b"1"
_MAX_FIRST_LINE = 256
_Record = TypeVar("_Record")


@contextmanager
def exclusive_repair(given: Path, describe_state: Callable[[], str]) -> Iterator[None]:
    """Keep other repairs out of the model's folder. After Ctrl-C or a signal, say what state the model is left in."""
    try:
        with lock_folder_of(real(given)):
            yield
    except OSError as error:
        raise WriteError(f"{given}: cannot write: {reason(error)}") from error
    except (KeyboardInterrupt, SystemExit) as interruption:
        with suppress(OSError):
            interruption.add_note(f"{given} {describe_state()}")
        raise


def set_aside_stale_record(target: Path) -> str:
    """Rename the undo record of a model that has changed since its last repair. Returns a note for the user."""
    kept = durable_io.set_aside(target, "undo")
    return f"The model had changed since its last repair, so the undo record of that repair is now {kept}."


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode_record(magic: bytes, document: dict[str, Any]) -> bytes:
    return b"%s %s\n%s\n" % (magic, _VERSION, json.dumps(document).encode())


def read_record(path: Path, magic: bytes, decode: Callable[[BinaryIO], _Record | None]) -> _Record | None:
    """The record at `path`, or None if there is no such file.

    `decode` reads what follows the first line. If that is damaged, it may return None or raise.
    """
    if not path.is_file():
        return None
    with path.open("rb") as file:
        stated_magic, _, version = file.readline(_MAX_FIRST_LINE).strip().partition(b" ")
        if stated_magic == magic and version.isdigit() and version != _VERSION:
            raise ModelError(f"{path}: the record is in a later format than this release reads; upgrade endmark")
        with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            if stated_magic == magic and (record := decode(file)) is not None:
                return record
    raise ModelError(f"{path}: the record is damaged; delete it to go on without it")
