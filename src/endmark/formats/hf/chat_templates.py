"""A source's chat templates. `AutoTokenizer` and `AutoProcessor` look for them in different files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

from endmark.formats.gguf.metadata import NonKeyPatch
from endmark.formats.hf.files import Files, Node, read_json, read_text

# A processor takes the first of these that has a template, and only then the tokenizer's.
PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
_MEDIA_CONFIGS = ("vision_config", "audio_config", "text_config")


class ChatTemplates(NamedTuple):
    of_tokenizer: Mapping[str, str]
    of_processor: Mapping[str, str]
    processor_file: str
    """The file that has `of_processor`."""
    has_processor: bool
    """Without one, only llama.cpp's converter reads the processor's files."""
    files: tuple[str, ...]
    """Those that a loader opens, if they exist."""


@dataclass(frozen=True)
class TemplateInFile(NonKeyPatch):
    """A new `chat_template` for the one JSON file that `key` names."""

    template: str = ""


def read_chat_templates(files: Files, folder: str, tokenizer_config: Node, config: Node) -> ChatTemplates:
    named = (file for file in files.children(folder + "additional_chat_templates") if file.endswith(".jinja"))
    saved = {"default": folder + "chat_template.jinja"} | {PurePosixPath(file).stem: file for file in named}
    own = {name: text for name, file in saved.items() if (text := read_text(files, file) or "").strip()}
    documents = [read_json(files, folder + name) for name in PROCESSOR_FILES]
    holder = next((document for document in documents if document["chat_template"]), documents[-1])
    has_processor = bool(
        documents[0]
        or tokenizer_config["processor_class"]
        or any(config[key] for key in _MEDIA_CONFIGS)
        or files.has(folder + "preprocessor_config.json")
    )
    of_processor = [folder + name for name in (*PROCESSOR_FILES, "preprocessor_config.json") if has_processor]
    return ChatTemplates(
        of_tokenizer=own or _inline(tokenizer_config["chat_template"]),
        of_processor=_inline(holder["chat_template"]),
        processor_file=holder.file,
        has_processor=has_processor,
        files=(*saved.values(), *of_processor),
    )


def _inline(node: Node) -> dict[str, str]:
    if isinstance(node.value, list):
        templates = {entry["name"].require(str): entry["template"].require(str) for entry in node.items()}
    elif isinstance(node.value, dict):
        templates = {name: node[name].require(str) for name in node.value}
    else:
        templates = {"default": node.get(str, "")}
    return {name: text for name, text in templates.items() if text}
