"""The Hugging Face files of a source, changed to agree with the contract."""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any

from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError
from endmark.formats.hf.files import Node, read_bytes, read_json
from endmark.formats.hf.matching import MatchedSource
from endmark.plugins.modules import module_files
from endmark.repair.folder.settings import generation_settings, post_processor, with_pinned_token

_COPIED = (
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("preprocessor_config.json", "processor_config.json"),
)
_FLAGS = {"add_bos_token": "prefix", "add_eos_token": "suffix"}


def contract_files(resolved: ResolvedModel, matched: MatchedSource, templates: Mapping[str, str]) -> dict[str, bytes]:
    """`templates` are the source's or the GGUF's."""
    source, contract = matched.source, resolved.needed

    def document(stem: str) -> dict[str, Any]:
        return dict(read_json(source.files, f"{source.folder}{stem}.json").get(dict, {}))

    def text(token: int) -> str:
        return source.tokens.texts.get(token, resolved.vocabulary.text(token))

    tokenizer, settings, config = document("tokenizer"), document("tokenizer_config"), document("config")
    if not config:
        raise SourceError(f"{source.name}: config.json is absent, and vLLM needs it")
    names = {f"{role}_token": token.text for role, token in source.tokens.named.items()}
    settings = document("special_tokens_map") | settings | names
    settings |= {flag: bool(getattr(contract, end)) for flag, end in _FLAGS.items()}
    settings.pop("chat_template", None)
    if tokenizer and settings.pop("auto_map", None):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # The source's own code is not copied.
    generation = document("generation_config") or generation_settings(Node(config, "config.json", source=source.name))
    generation.pop("_from_model_config", None)  # It would let config.json win.
    if contract.eos is not None:
        settings["eos_token"] = text(contract.eos)
        generation["eos_token_id"] = [contract.eos, *(token for token in contract.stop if token != contract.eos)]
        config["eos_token_id"] = contract.eos
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = config["text_config"] | {"eos_token_id": contract.eos}
    stated = [[token.id for token in end or ()] for end in (source.wrapping.prefix, source.wrapping.suffix)]
    if tokenizer and stated != [list(contract.prefix), list(contract.suffix)]:
        tokenizer["post_processor"] = post_processor(contract, text)

    documents = {"tokenizer_config": settings, "config": config, "generation_config": generation}
    files = {f"{stem}.json": json.dumps(content, indent=2).encode() for stem, content in documents.items()}
    files |= {"tokenizer.json": json.dumps(tokenizer).encode()} if tokenizer else {}
    copied = {name: read_bytes(source.files, source.folder + name) for name in _COPIED}
    files |= {name: content.removeprefix(BOM_UTF8) for name, content in copied.items() if content is not None}
    old_eos = source.tokens.text_of("eos") if templates == source.templates else settings.get("eos_token")
    for name, template in templates.items():
        if name.replace("-", "_").isidentifier():
            file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
            pinned = with_pinned_token(template, "eos_token", old_eos, settings.get("eos_token"))
            files[file] = pinned.encode(errors="replace")
    own = source.chat_templates.of_processor.get("default") if source.chat_templates.has_processor else None
    if own and templates == source.templates and own != templates.get("default"):
        pinned = with_pinned_token(own, "eos_token", old_eos, settings.get("eos_token"))
        files["chat_template.json"] = json.dumps({"chat_template": pinned}).encode()
    return files | module_files(resolved, source)
