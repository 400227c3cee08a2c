"""The sentence-transformers files of an export, from which vLLM too takes the pooling."""

import json

from endmark.checks.model import ResolvedModel
from endmark.formats.hf.files import read_json
from endmark.formats.hf.modules import Module, pooling_settings
from endmark.formats.hf.source import Source

_USUAL = (Module("Transformer", ""), Module("Pooling", "1_Pooling/"), Module("Normalize", "2_Normalize/"))


def module_files(resolved: ResolvedModel, source: Source) -> dict[str, bytes]:
    """The source's own, with the contract's pooling."""
    pooling = resolved.needed.pooling if resolved.kind == "embedding" else None
    if resolved.generates or not (source.modules or pooling):
        return {}
    is_whole = source.pooling is not None or not pooling
    modules = source.modules if is_whole else _USUAL
    copied = {"config_sentence_transformers.json": "", "sentence_bert_config.json": source.folder}
    for module in modules[1:] if is_whole else ():
        held = source.files.children(module.folder.rstrip("/")) if module.folder else []
        copied |= {name: "" for name in held if name.endswith((".json", ".safetensors"))}
    files = {name: path.read_bytes() for name, folder in copied.items() if (path := source.files.path(folder + name))}

    usual = [{"type": f"sentence_transformers.models.{module.type}"} for module in _USUAL]
    entries = read_json(source.files, "modules.json").get(list, []) if is_whole else usual
    # The transformer's files are written at the top.
    paths = ("" if module.type == "Transformer" else module.folder.rstrip("/") for module in modules)
    listing = [{"idx": n, "name": str(n)} | entries[n] | {"path": path} for n, path in enumerate(paths)]
    files["modules.json"] = json.dumps(listing, indent=2).encode()
    if pooling and not (source.pooling and source.pooling.name == pooling):
        width = resolved.metadata.integer(resolved.metadata.key("embedding_length")) or source.sizes.get("hidden_size")
        settings = {"word_embedding_dimension": width, "include_prompt": resolved.needed.pools_prompt}
        name = source.pooling.file if source.pooling else "1_Pooling/config.json"
        files[name] = json.dumps(settings | pooling_settings(pooling), indent=2).encode()
    return files
