"""The files of an export: a copy of the source's small files, which the folder's writer makes agree with a GGUF."""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError
from endmark.formats.hf.chat_templates import PROCESSOR_FILES
from endmark.formats.hf.files import read_bytes, read_json
from endmark.formats.hf.modules import Module
from endmark.formats.hf.source import Source
from endmark.repair.folder.writer import FolderWriter

_COPIED = (
    *("config.json", "tokenizer.json", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
    *(
        "tokenizer.model",
        "spiece.model",
        "sentencepiece.bpe.model",
        "preprocessor_config.json",
        "processor_config.json",
    ),
)
_USUAL_MODULES = (Module("Transformer", ""), Module("Pooling", "1_Pooling/"), Module("Normalize", "2_Normalize/"))


def exported_files(model: ResolvedModel, source: Source, templates: Mapping[str, str]) -> dict[str, bytes]:
    """`templates` are the source's or the GGUF's."""
    needed, theirs, are_the_sources = model.needed, source.chat_templates, templates == source.templates
    has_processor_template = theirs.has_processor and theirs.of_processor and theirs.of_processor != templates
    keeps_processor_template = bool(are_the_sources and has_processor_template)
    files = _transformer_files(source, keeps_processor_template) | _module_files(model, source)
    processor_file = theirs.processor_file.removeprefix(source.folder)
    # The copy has the transformer's files at the top, and no chat template yet.
    copy = replace(source, folder="", templates={}, chat_templates=theirs._replace(processor_file=processor_file))
    writer = FolderWriter(model, copy, files.get)
    writer.keeps_processor_template = keeps_processor_template
    writer.set_templates(
        {name: text for name, text in templates.items() if name.replace("-", "_").isidentifier()}, in_own_files=True
    )
    writer.ensure_generation_config()
    if needed.eos is not None:
        writer.set_token("eos", needed.eos, keeps_prompts=are_the_sources)
        writer.set_stop_ids(needed.eos, (token for token in needed.stop if token != needed.eos))
    writer.set_added_token("add_bos_token", bool(needed.prefix))
    writer.set_added_token("add_eos_token", bool(needed.suffix))
    if model.kind == "embedding" and needed.pooling:
        writer.set_pooling(source.pooling.file if source.pooling else "1_Pooling/config.json")
    return {name: content for name, content in (files | writer.changed()).items() if content is not None}


def _transformer_files(source: Source, with_processor_template: bool) -> dict[str, bytes]:
    def document(stem: str) -> dict[str, Any]:
        return dict(read_json(source.files, f"{source.folder}{stem}.json").get(dict, {}))

    if not document("config"):
        raise SourceError(f"{source.name}: config.json is absent, and vLLM needs it")
    names = (*_COPIED, *(PROCESSOR_FILES if with_processor_template else ()))
    copied = {name: read_bytes(source.files, source.folder + name) for name in names}
    files = {name: content.removeprefix(BOM_UTF8) for name, content in copied.items() if content is not None}
    named_tokens = {f"{role}_token": token.text for role, token in source.tokens.named.items()}
    settings = document("special_tokens_map") | document("tokenizer_config") | named_tokens
    settings.pop("chat_template", None)
    if "tokenizer.json" in files and settings.pop("auto_map", None):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # The source's own code is not copied.
    files["tokenizer_config.json"] = _encoded(settings)
    if generation := document("generation_config"):
        generation.pop("_from_model_config", None)  # It would let config.json win.
        files["generation_config.json"] = _encoded(generation)
    return files


def _module_files(model: ResolvedModel, source: Source) -> dict[str, bytes]:
    """The sentence-transformers files, from which vLLM too takes the pooling. A source without any gets the usual."""
    pools = model.kind == "embedding" and model.needed.pooling is not None
    if model.generates or not (source.modules or pools):
        return {}
    has_own = source.pooling is not None or not pools
    modules = source.modules if has_own else _USUAL_MODULES
    copied = {"config_sentence_transformers.json": "", "sentence_bert_config.json": source.folder}
    for module in modules[1:] if has_own else ():
        held = source.files.children(module.folder.rstrip("/")) if module.folder else []
        copied |= {name: "" for name in held if name.endswith((".json", ".safetensors"))}
    files = {name: path.read_bytes() for name, folder in copied.items() if (path := source.files.path(folder + name))}
    usual = [{"type": f"sentence_transformers.models.{module.type}"} for module in _USUAL_MODULES]
    entries = read_json(source.files, "modules.json").get(list, []) if has_own else usual
    paths = ("" if module.type == "Transformer" else module.folder.rstrip("/") for module in modules)
    files["modules.json"] = _encoded(
        [{"idx": n, "name": str(n)} | entries[n] | {"path": p} for n, p in enumerate(paths)]
    )
    if not has_own:
        width = model.metadata.integer(model.metadata.key("embedding_length")) or source.sizes.get("hidden_size")
        # sentence-transformers turns mean pooling on unless the file says otherwise.
        files["1_Pooling/config.json"] = _encoded(
            {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False}
        )
    return files


def _encoded(document: object) -> bytes:
    return json.dumps(document, indent=2).encode()
