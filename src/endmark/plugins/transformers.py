"""Calls into transformers, which is not a dependency."""

from pathlib import Path
from typing import Any

from endmark.errors import ModelError, UsageError


def _library() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UsageError("transformers is not installed; `export` needs it only without --source") from error
    return transformers


def save_source(gguf: Path, folder: Path) -> None:
    """Saves the tokenizer and config that transformers builds from a GGUF, as a source folder."""
    library = _library()
    try:
        for loader in (library.AutoTokenizer, library.AutoConfig):
            loader.from_pretrained(gguf.absolute().parent, gguf_file=gguf.name).save_pretrained(folder)
    except Exception as error:  # transformers' GGUF converters can raise any exception.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"{gguf}: transformers cannot read it, so pass --source: {cause}") from error


def load_exported(folder: Path) -> tuple[Any, Any]:
    library = _library()
    return library.AutoTokenizer.from_pretrained(folder), library.GenerationConfig.from_pretrained(folder)
