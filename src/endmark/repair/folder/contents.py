"""Turns a plan's edits into new contents for a source's files."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from endmark.checks.model import ResolvedModel
from endmark.errors import UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Edit
from endmark.formats.hf.chat_templates import PROCESSOR_FILES, TemplateInFile
from endmark.formats.hf.eos_ids import EosIdsEdit
from endmark.formats.hf.files import Node, read_bytes, read_json
from endmark.formats.hf.malformed import CleanedFile
from endmark.formats.hf.modules import pooling_settings
from endmark.formats.hf.source import Source
from endmark.repair.folder.json_text import with_value
from endmark.repair.folder.settings import generation_settings, post_processor, with_pinned_token

_ROLES = {keys.BOS: "bos", keys.EOS: "eos", keys.PAD: "pad", keys.UNK: "unk", keys.SEP: "sep", keys.MASK: "mask"}
_GENERATION, _SETTINGS = "generation_config.json", "tokenizer_config.json"


def new_contents(resolved: ResolvedModel, edits: Iterable[Edit]) -> dict[str, bytes | None]:
    """By file name, for those that change. None removes a file."""
    draft = Draft(resolved)
    edits = list(edits)
    draft.set_templates(resolved.metadata.edited(edits).chat_templates)
    for edit in edits:
        draft.apply(edit)
    return draft.changed()


class Draft:
    def __init__(self, resolved: ResolvedModel) -> None:
        assert resolved.source is not None
        self._case = resolved
        self._source: Source = resolved.source
        self._templates = dict(resolved.source.templates)
        self._texts: dict[str, str | None] = {}

    def changed(self) -> dict[str, bytes | None]:
        contents = {name: None if text is None else text.encode() for name, text in self._texts.items()}
        return {name: new for name, new in contents.items() if new != read_bytes(self._source.files, name)}

    def apply(self, edit: Edit) -> None:
        value = edit.value.data if edit.value else None
        if isinstance(edit, EosIdsEdit):
            self.change_ends(edit.added, edit.dropped)
        elif isinstance(edit, CleanedFile):
            self._texts[edit.key] = edit.content.decode() or None
        elif isinstance(edit, TemplateInFile):
            self._set(edit.key, ["chat_template"], edit.template)
        elif edit.key in _ROLES and value is not None:
            self._name_token(_ROLES[edit.key], value)
        elif edit.key in keys.STOP_SLOTS and value is not None:
            self.change_ends([value])
        elif edit.key in (keys.ADD_BOS, keys.ADD_EOS):
            self._wrap(edit.key.rpartition(".")[2], bool(value))
        elif edit.key == self._case.metadata.pooling_key and self._source.pooling and self._case.kind == "embedding":
            self._pool(self._source.pooling.file, self._case.needed.pooling or "")
        elif not edit.key.startswith(keys.CHAT_TEMPLATE):
            raise UsageError(f"{self._source.name}: a source's files have no place for {edit.shown}")

    def change_ends(self, added: Iterable[int], dropped: Iterable[int] = ()) -> None:
        def listed(node: Node, added: Iterable[int]) -> Any:
            ids = [int(item.value) for item in node.one_or_more() if item and item.value not in dropped]
            ids += [token for token in added if token not in ids]
            return ids[0] if len(ids) == 1 and not isinstance(node.value, list) else ids or None

        name, config_name = self._source.folder + _GENERATION, self._source.folder + "config.json"
        config = self._document(config_name)
        if not self._document(name):
            # Without this file, the sampling defaults and the ids come from config.json.
            self._texts[name] = json.dumps(generation_settings(config), indent=2) + "\n"
        # Where the file names no end, some engines fall back on config.json's, which must not be lost.
        stated_ends = self._document(name)["eos_token_id"] or config["eos_token_id"]
        self._set(name, ["eos_token_id"], listed(stated_ends, added))
        for path, holder in ([], config), (["text_config"], config["text_config"]):
            if any(item.value in dropped for item in holder["eos_token_id"].one_or_more()):
                self._set(
                    config_name, [*path, "eos_token_id"], listed(holder["eos_token_id"], ()) or self._case.needed.eos
                )

    def set_templates(self, templates: Mapping[str, str]) -> None:
        """In each place where a loader may look for them. A processor keeps one of its own, unless the user chose."""
        old, folder = self._templates, self._source.folder
        if templates == old:
            return
        self._templates = dict(templates)
        places = {name: f"{folder}additional_chat_templates/{name}.jinja" for name in {*old, *templates}}
        if not self._text(
            f"{folder}additional_chat_templates/default.jinja"
        ):  # transformers prefers that file to the usual one.
            places["default"] = f"{folder}chat_template.jinja"
        keeps_its_own = self._case.facts.by_processor and not self._case.facts.has_chosen_template
        holders = [folder + name for name in (_SETTINGS, *(() if keeps_its_own else PROCESSOR_FILES))]
        inline = [file for file in holders if self._document(file)["chat_template"]]
        if not inline or any(self._text(file) for file in places.values()):
            for name, file in places.items():
                self._write_template(file, templates.get(name))
        entries = [{"name": name, "template": text} for name, text in templates.items()]
        for file in inline:
            self._set(file, ["chat_template"], templates["default"] if set(templates) == {"default"} else entries)

    def _write_template(self, file: str, template: str | None) -> None:
        has_crlf = "\r\n" in (self._text(file) or "")
        self._texts[file] = template.replace("\n", "\r\n") if template and has_crlf else template

    def _name_token(self, role: str, token: int) -> None:
        source, key = self._source, f"{role}_token"
        old, text = source.tokens.text_of(role), source.tokens.texts.get(token)
        if text is None:
            raise UsageError(f"{source.name}: no token has the id {token}")
        if not self._case.facts.has_chosen_template:
            pinned = {name: with_pinned_token(each, key, old, text) for name, each in self._templates.items()}
            self.set_templates(pinned)
            if self._case.facts.by_processor and (own := source.chat_templates.of_processor.get("default")):
                self._set(
                    source.chat_templates.processor_file, ["chat_template"], with_pinned_token(own, key, old, text)
                )
        for name in source.folder + _SETTINGS, source.folder + "special_tokens_map.json":
            node = self._document(name)[key]
            if node or name.endswith(_SETTINGS):
                self._set(name, [key, "content"] if isinstance(node.value, dict) else [key], text)
        if role == "eos" and (source.ends.adapts is None or source.ends.generation is not None):
            # The old EOS goes on stopping, in the engines that took it from the tokenizer.
            kept = [each for each in self._case.needed.stop if source.tokens.texts.get(each) == old]
            self.change_ends([token, *kept])
        elif role != "eos":
            for name in source.folder + _GENERATION, source.folder + "config.json":
                if self._document(name)[f"{key}_id"]:
                    self._set(name, [f"{key}_id"], token)

    def _wrap(self, flag: str, adds: bool) -> None:
        """The post-processor decides, so it is written with the flag."""
        source, needed = self._source, self._case.needed
        self._set(source.folder + _SETTINGS, [flag], adds)
        stated = [tuple(token.id for token in end or ()) for end in (source.wrapping.prefix, source.wrapping.suffix)]
        if source.files.path(name := source.folder + "tokenizer.json") and stated != [needed.prefix, needed.suffix]:
            self._set(name, ["post_processor"], post_processor(needed, self._case.vocabulary.text))

    def _pool(self, file: str, pooling: str) -> None:
        if self._document(file)["pooling_mode"]:
            self._set(file, ["pooling_mode"], "lasttoken" if pooling == "last" else pooling)
            return
        for key, is_on in pooling_settings(pooling).items():
            if is_on or self._document(file)[key]:
                self._set(file, [key], is_on)

    def _text(self, name: str) -> str | None:
        if name not in self._texts:
            held = read_bytes(self._source.files, name)
            return None if held is None else held.decode("utf-8-sig")  # The engines do not read past a BOM.
        return self._texts[name]

    def _document(self, name: str) -> Node:
        if name not in self._texts:
            return read_json(self._source.files, name)
        return Node(json.loads(self._texts[name] or "null"), name)

    def _set(self, name: str, path: list[str], value: Any) -> None:
        text = self._text(name)
        self._texts[name] = with_value(text if text and "{" in text else "{}\n", path, value)
