"""The one writer of Hugging Face files, for `fix`, `export` and launch flags. It only gives the new contents."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from endmark.checks.model import ResolvedModel
from endmark.errors import UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Patch
from endmark.formats.hf.chat_templates import PROCESSOR_FILES, TemplateInFile
from endmark.formats.hf.eos_ids import EosIdsPatch
from endmark.formats.hf.files import Node, read_bytes
from endmark.formats.hf.hyperparameters import ConfigValue
from endmark.formats.hf.malformed import CleanedFile
from endmark.formats.hf.modules import pooling_settings
from endmark.formats.hf.restoring import TokenizerOfBase
from endmark.formats.hf.source import Source
from endmark.repair.folder.json_text import with_value

_ROLES = {keys.BOS: "bos", keys.EOS: "eos", keys.PAD: "pad", keys.UNK: "unk", keys.SEP: "sep", keys.MASK: "mask"}
_GENERATION, _CONFIG, _TOKENIZER_CONFIG = "generation_config.json", "config.json", "tokenizer_config.json"
# What `GenerationConfig.from_model_config` takes from config.json.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("forced_eos_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "max_length"),
    *("max_new_tokens", "min_length", "num_beams", "early_stopping", "length_penalty", "repetition_penalty"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "use_cache"),
)
# transformers 4 saved these into every `text_config`. In a generation config, vLLM would take them for a choice.
_SAVED_DEFAULTS = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "typical_p": 1, "max_length": 20}
_SAVED_DEFAULTS |= {"min_length": 0, "num_beams": 1, "early_stopping": False, "length_penalty": 1}
_SAVED_DEFAULTS |= {"repetition_penalty": 1, "no_repeat_ngram_size": 0}


def new_contents(model: ResolvedModel, patches: Iterable[Patch]) -> dict[str, bytes | None]:
    """By file name, for the files that the patches change. None removes a file."""
    assert model.source is not None
    if model.borrows_tokenizer:
        raise UsageError(f"{model.source.name}: the adapter has no tokenizer to edit; save one in its folder first")
    writer, patches = FolderWriter(model, model.source), list(patches)
    # A processor keeps a template of its own, unless the user chose one for the whole model.
    writer.keeps_processor_template = bool(model.by_processor) and not model.has_chosen_template
    writer.set_templates(model.metadata.edited(patches).chat_templates)
    for patch in patches:
        writer.apply(patch)
    return writer.changed()


class FolderWriter:
    def __init__(self, model: ResolvedModel, source: Source, read: Callable[[str], bytes | None] | None = None) -> None:
        """`model` says what is needed. `read` gives a file's present content, by default from the source."""
        self._model, self._source = model, source
        self._read = read or partial(read_bytes, source.files)
        self._templates = dict(source.templates)
        self._texts: dict[str, str | None] = {}
        self.keeps_processor_template = False

    def changed(self) -> dict[str, bytes | None]:
        contents = {name: None if text is None else text.encode(errors="replace") for name, text in self._texts.items()}
        return {name: new for name, new in contents.items() if new != self._read(name)}

    def apply(self, patch: Patch) -> None:
        """`--set` and the chat template's patches name GGUF keys, each of which has its place in these files."""
        value = patch.value.data if patch.value else None
        if isinstance(patch, EosIdsPatch):
            self.change_stop_ids(patch.added, patch.dropped)
        elif isinstance(patch, CleanedFile):
            self._texts[patch.key] = patch.content.decode() or None
        elif isinstance(patch, TokenizerOfBase):
            config = self._document(self._source.folder + _TOKENIZER_CONFIG).get(dict, {})
            for name, path, restored in patch.values(self._source, config):
                self._set(name, path, restored)
        elif isinstance(patch, ConfigValue):
            self._set(patch.file, list(patch.path), patch.content)
        elif isinstance(patch, TemplateInFile):
            self._set(patch.key, ["chat_template"], patch.template)
        elif patch.key in _ROLES and value is not None:
            if value not in self._source.tokens.texts:
                raise UsageError(f"{self._source.name}: no token has the id {value}")
            self.set_token(_ROLES[patch.key], value, keeps_prompts=not self._model.has_chosen_template)
        elif patch.key in keys.STOP_KEYS and value is not None:
            self.change_stop_ids([value])
        elif patch.key in (keys.ADD_BOS, keys.ADD_EOS):
            self.set_added_token(patch.key.rpartition(".")[2], bool(value))
        elif patch.key == self._model.metadata.pooling_key and self._source.pooling and self._model.kind == "embedding":
            self.set_pooling(self._source.pooling.file)
        elif not patch.key.startswith(keys.CHAT_TEMPLATE):
            raise UsageError(f"{self._source.name}: Hugging Face files have no place for {patch.shown}")

    def change_stop_ids(self, added: Iterable[int], dropped: Iterable[int] = ()) -> None:
        def edited(node: Node, added: Iterable[int]) -> Any:
            ids = [int(item.value) for item in node.one_or_more() if item and item.value not in dropped]
            ids += [token for token in added if token not in ids]
            return ids[0] if len(ids) == 1 and not isinstance(node.value, list) else ids or None

        name, config = self.ensure_generation_config(), self._document(self._source.folder + _CONFIG)
        # Where the generation config names no stop token, some engines fall back on config.json's, which must be kept.
        self._set(name, ["eos_token_id"], edited(self._document(name)["eos_token_id"] or config["eos_token_id"], added))
        for path, holder in ([], config), (["text_config"], config["text_config"]):
            if any(item.value in dropped for item in holder["eos_token_id"].one_or_more()):
                self._set(
                    config.file, [*path, "eos_token_id"], edited(holder["eos_token_id"], ()) or self._model.needed.eos
                )

    def set_stop_ids(self, eos: int, others: Iterable[int]) -> None:
        """Exactly these, in every file that names any."""
        self._set(self.ensure_generation_config(), ["eos_token_id"], [eos, *others])
        config = self._document(self._source.folder + _CONFIG)
        for path in [], *([["text_config"]] if isinstance(config["text_config"].value, dict) else []):
            self._set(config.file, [*path, "eos_token_id"], eos)

    def ensure_generation_config(self) -> str:
        """Gives its name. A new one gets config.json's sampling defaults, which applied until then."""
        if not self._document(name := self._source.folder + _GENERATION):
            config = self._document(self._source.folder + _CONFIG)
            stated = {key: (config[key] or config["text_config"][key]).value for key in _GENERATION_KEYS}
            settings = {key: value for key, value in stated.items() if value not in (None, _SAVED_DEFAULTS.get(key))}
            self._texts[name] = json.dumps(settings, indent=2) + "\n"
        return name

    def set_templates(self, templates: Mapping[str, str], in_own_files: bool = False) -> None:
        """In each place where a loader may look for them. That means `.jinja` files too if any is in use."""
        old, folder = self._templates, self._source.folder
        if templates == old:
            return
        self._templates = dict(templates)
        places = {name: f"{folder}additional_chat_templates/{name}.jinja" for name in {*old, *templates}}
        # transformers prefers this file to chat_template.jinja.
        if not self._text(f"{folder}additional_chat_templates/default.jinja"):
            places["default"] = f"{folder}chat_template.jinja"
        holders = (_TOKENIZER_CONFIG, *(() if self.keeps_processor_template else PROCESSOR_FILES))
        inline = [folder + name for name in holders if self._document(folder + name)["chat_template"]]
        if in_own_files or not inline or any(self._text(file) for file in places.values()):
            for name, file in places.items():
                template, has_crlf = templates.get(name), "\r\n" in (self._text(file) or "")
                self._texts[file] = template.replace("\n", "\r\n") if template and has_crlf else template
        entries = [{"name": name, "template": text} for name, text in templates.items()]
        for file in inline:
            self._set(file, ["chat_template"], templates["default"] if set(templates) == {"default"} else entries)

    def set_token(self, role: str, token: int, keeps_prompts: bool) -> None:
        """With `keeps_prompts`, a chat template that writes this token still renders the old one."""
        source, key = self._source, f"{role}_token"
        old, text = source.tokens.text_of(role), self._text_of(token)
        if keeps_prompts:
            self.set_templates({name: _pinned(each, key, old, text) for name, each in self._templates.items()})
            if self.keeps_processor_template and (own := source.chat_templates.of_processor.get("default")):
                self._set(source.chat_templates.processor_file, ["chat_template"], _pinned(own, key, old, text))
        for name in source.folder + _TOKENIZER_CONFIG, source.folder + "special_tokens_map.json":
            node = self._document(name)[key]
            if node or name.endswith(_TOKENIZER_CONFIG):
                self._set(name, [key, "content"] if isinstance(node.value, dict) else [key], text)
        if role == "eos" and (source.adapter is None or source.eos_ids.generation is not None):
            # The old EOS must still stop generation, in the engines that took it from the tokenizer.
            kept = [each for each in self._model.needed.stop if source.tokens.texts.get(each) == old]
            self.change_stop_ids([token, *kept])
        elif role != "eos":
            for name in source.folder + _GENERATION, source.folder + _CONFIG:
                if self._document(name)[f"{key}_id"]:
                    self._set(name, [f"{key}_id"], token)

    def set_added_token(self, flag: str, adds: bool) -> None:
        """`add_bos_token` or `add_eos_token`. The post-processor outranks those flags, so it is written with them."""
        source, needed = self._source, self._model.needed
        self._set(source.folder + _TOKENIZER_CONFIG, [flag], adds)
        stated = [
            tuple(token.id for token in side or ()) for side in (source.added_tokens.prefix, source.added_tokens.suffix)
        ]
        if stated != [needed.prefix, needed.suffix] and self._text(name := source.folder + "tokenizer.json"):
            self._set(name, ["post_processor"], self._post_processor())

    def set_pooling(self, file: str) -> None:
        pooling = self._model.needed.pooling or ""
        if self._document(file)["pooling_mode"]:
            modes = ["lasttoken" if mode == "last" else mode for mode in pooling.split("+")]
            self._set(file, ["pooling_mode"], modes[0] if len(modes) == 1 else modes)
            return
        for key, is_on in pooling_settings(pooling).items():
            if is_on or self._document(file)[key]:
                self._set(file, [key], is_on)

    def _post_processor(self) -> dict[str, Any]:
        def layout(items: tuple[int | str, ...]) -> list[dict[str, Any]]:
            return [
                {"Sequence": {"id": item, "type_id": 0}}
                if isinstance(item, str)
                else {"SpecialToken": {"id": self._text_of(item), "type_id": 0}}
                for item in items
            ]

        needed = self._model.needed
        single: tuple[int | str, ...] = (*needed.prefix, "A", *needed.suffix)
        pair: tuple[int | str, ...] = needed.pair or (*single, *needed.prefix, "B", *needed.suffix)
        texts = {item: self._text_of(item) for item in (*single, *pair) if isinstance(item, int)}
        return {
            "type": "TemplateProcessing",
            "single": layout(single),
            "pair": layout(pair),
            "special_tokens": {text: {"id": text, "ids": [token], "tokens": [text]} for token, text in texts.items()},
        }

    def _text_of(self, token: int) -> str:
        return self._source.tokens.texts.get(token) or self._model.vocabulary.text(token)

    def _text(self, name: str) -> str | None:
        if name in self._texts:
            return self._texts[name]
        held = self._read(name)
        return None if held is None else held.decode("utf-8-sig")  # The engines do not read past a BOM.

    def _document(self, name: str) -> Node:
        return Node(json.loads(self._text(name) or "null"), name, source=self._source.name)

    def _set(self, name: str, path: list[str], value: Any) -> None:
        text = self._text(name)
        self._texts[name] = with_value(text if text and "{" in text else "{}\n", path, value)


def _pinned(template: str, variable: str, old: str | None, new: str | None) -> str:
    """The template with a first line that sets the variable to its old value. Engines drop the line break after it."""
    pin = f"{{% set {variable} = "
    if old == new or variable not in template or template.startswith(pin):
        return template
    return f"{pin}{json.dumps(old or '', ensure_ascii=False)} %}}\n{template}"
