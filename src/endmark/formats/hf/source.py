"""Reads all that the files of a Hugging Face model, the "source" of a GGUF, say about its token contract."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from endmark.contract.tokenizer import Tokenizer
from endmark.contract.values import Evidence, Kind
from endmark.errors import SourceError
from endmark.formats.hf.adapter import Adapter, read_adapter_of
from endmark.formats.hf.chat_templates import ChatTemplates, read_chat_templates
from endmark.formats.hf.disagreements import Disagreement, decoder_contradiction, find_disagreements
from endmark.formats.hf.encoding import Encoding, read_encoding
from endmark.formats.hf.eos_ids import EosIds, read_eos_ids
from endmark.formats.hf.files import SOURCE_BESIDE_GGUFS, Files, Folder, Node, has_source_files, read_json
from endmark.formats.hf.hyperparameters import StatedHyperparameters, read_hyperparameters
from endmark.formats.hf.malformed import BOM, Malformation, find_malformations
from endmark.formats.hf.modules import (
    Module,
    Pooling,
    Prompts,
    class_name,
    read_module_config,
    read_modules,
    read_pooling,
    read_prompts,
    transformer_folder,
)
from endmark.formats.hf.post_processor import AddedTokens, read_added_tokens
from endmark.formats.hf.sizes import read_sizes
from endmark.formats.hf.tasks import other_task
from endmark.formats.hf.tokenizer_json import read_tokenizer
from endmark.formats.hf.tokens import SourceTokens, read_tokens
from endmark.models import hf_classes


@dataclass(frozen=True, kw_only=True)
class Source:
    files: Files
    folder: str
    """The subfolder with the transformer's own files. It is empty except in old sentence-transformers models."""
    tokens: SourceTokens
    tokenizer: Tokenizer
    """How it turns text into ids, including whether it lowercases text and strips accents."""
    why_tokenizer_unknown: str | None
    """Why `tokenizer` is known only in part."""
    is_bidirectional: Evidence | None
    """The config entry that gives a decoder bidirectional attention, if there is one."""
    added_tokens: AddedTokens
    """The special tokens, such as BOS and EOS, that the tokenizer adds to an input."""
    flags: Mapping[str, bool]
    """`add_bos_token` and `add_eos_token`, as far as tokenizer_config.json has them."""
    tokenizer_class: str
    has_own_tokenizer_code: bool
    has_weights: bool
    """Known only for a folder on this machine."""
    eos_ids: EosIds
    """The `eos_token_id` values of its config files."""
    templates: Mapping[str, str]
    """The tokenizer's chat templates by name, or the processor's if the tokenizer has none."""
    chat_templates: ChatTemplates
    malformations: tuple[Malformation, ...]
    disagreements: tuple[Disagreement, ...]
    """Between the files of its tokenizer."""
    decoder_contradiction: str | None
    adapter: Adapter | None
    """Set for a PEFT adapter that has no config.json, so that its base model is loaded first."""
    base_eos_ids: tuple[int, ...] | None = None
    """For an adapter, those of its base model, once that has been read."""
    ties_embeddings: bool
    was_saved_by_trainer: bool
    modules: tuple[Module, ...]
    pooling: Pooling | None
    prompts: Prompts
    encoding: Encoding
    dimensions: int | None
    """`truncate_dim`: the length to which sentence-transformers truncates an embedding."""
    score_activation: str
    declared: tuple[Kind, Evidence] | None
    """The kind of model that the files declare. A causal LM declares none, as some embedders are saved the same way."""
    other_task: str | None
    """A description of the model, if it is not a text generator, an embedder or a reranker."""
    model_type: str
    architectures: tuple[str, ...]
    text_architectures: tuple[str, ...]
    model_names: tuple[str, ...]
    sizes: Mapping[str, int]
    hyperparameters: StatedHyperparameters

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def loaded_eos_ids(self) -> EosIds:
        """The EOS ids that engines really load. They ignore a generation_config.json with a byte order mark."""
        is_ignored = any(flaw[:2] == (self.folder + "generation_config.json", BOM) for flaw in self.malformations)
        loaded = self.eos_ids._replace(generation=None) if is_ignored else self.eos_ids
        return loaded._replace(generation=self.base_eos_ids) if loaded.generation is None else loaded

    @property
    def is_classifier(self) -> bool:
        return hf_classes.has_sequence_classifier(self.architectures)

    def as_relative(self) -> "Source":
        """Without what was trained with these very weights: the kind, pooling, prompts, length and later layers."""
        return replace(
            self,
            is_bidirectional=None,
            modules=(),
            pooling=None,
            prompts=Prompts({}, None),
            encoding=self.encoding._replace(max_length=None, lengths={}),
            dimensions=None,
            score_activation="Identity",
            declared=None,
        )

    def adds_by_class(self, role: str) -> bool:
        """Whether the tokenizer's class adds the `bos` or `eos` token, whatever the post-processor says.

        Custom tokenizer code can, and so can some classes in transformers 4.
        """
        name = self.tokenizer_class
        by_default = role == "bos" and name.startswith(hf_classes.TOKENIZERS_THAT_ADD_BOS_BY_DEFAULT)
        obeyed_flags = bool(name) and not name.startswith(hf_classes.TOKENIZERS_THAT_IGNORE_ADD_BOS_AND_EOS)
        return (obeyed_flags or self.has_own_tokenizer_code) and self.flags.get(f"add_{role}_token", by_default)


def read_source(files: Files) -> Source:
    if not has_source_files(files):
        raise SourceError(f"{files.name}: not a source model: it has no tokenizer.json or config.json")
    modules = read_modules(files)
    folder = transformer_folder(modules)
    tokenizer, tokenizer_config, config, generation = (
        read_json(files, f"{folder}{stem}.json")
        for stem in ("tokenizer", "tokenizer_config", "config", "generation_config")
    )
    text_config = config["text_config"]
    tokens = read_tokens(files, folder, tokenizer, tokenizer_config)
    model_type = config["model_type"].get(str, "")
    architectures = tuple(node.require(str) for node in config["architectures"].one_or_more())
    flags = {flag: tokenizer_config[flag] for flag in ("add_bos_token", "add_eos_token")}
    library_config = read_json(files, "config_sentence_transformers.json")
    module_config = read_module_config(files, folder)
    activation = (
        library_config["activation_fn"]
        or config["sentence_transformers"]["activation_fn"]
        or config["sbert_ce_default_activation_function"]
    )
    encoding = read_encoding(tokenizer, tokenizer_config, module_config, tokens)
    behaviour, why_tokenizer_unknown = read_tokenizer(files, folder, tokenizer, tokenizer_config, tokens, encoding)
    declared = _declared_kind(modules, architectures, library_config)
    has_one_score = len(config["id2label"].get(dict, {})) == 1 or (declared and declared[0] == "reranker")
    templates = read_chat_templates(files, folder, tokenizer_config, config)
    # A diffusion chat model has the class name of a masked language model, so a chat template outranks the class.
    is_supported = modules or library_config or templates.of_tokenizer
    configs = config, generation, tokenizer_config, module_config
    loaded = [*(each.file for each in configs), *_other_loaded_files(folder, tokenizer, tokenizer_config, modules)]
    return Source(
        files=files,
        folder=folder,
        tokens=tokens,
        tokenizer=behaviour,
        why_tokenizer_unknown=why_tokenizer_unknown,
        is_bidirectional=_bidirectional_evidence(config, architectures),
        added_tokens=read_added_tokens(tokenizer, tokenizer_config, model_type, tokens),
        flags={flag: node.require(bool) for flag, node in flags.items() if node},
        tokenizer_class=tokenizer_config["tokenizer_class"].get(str, ""),
        has_own_tokenizer_code=bool(tokenizer_config["auto_map"].value),
        has_weights=isinstance(files, Folder) and any(files.root.glob("*.safetensors")),
        eos_ids=read_eos_ids(config, generation),
        templates=templates.of_tokenizer or templates.of_processor,
        chat_templates=templates,
        malformations=find_malformations(files, [*loaded, *templates.files], configs),
        disagreements=find_disagreements(files, folder, tokenizer, tokenizer_config, tokens, templates),
        decoder_contradiction=decoder_contradiction(tokenizer, tokenizer_config["tokenizer_class"].get(str, "")),
        adapter=read_adapter_of(files),
        ties_embeddings=(config["tie_word_embeddings"] or text_config["tie_word_embeddings"]).value is True,
        was_saved_by_trainer=files.has("training_args.bin"),
        modules=modules,
        pooling=read_pooling(files, modules),
        prompts=read_prompts(library_config),
        encoding=encoding,
        dimensions=max(0, library_config["truncate_dim"].get(int, 0)) or None,
        score_activation=class_name(activation.get(str, "Sigmoid" if has_one_score else "Identity")),
        declared=declared,
        other_task=None if is_supported else other_task(files, config, architectures),
        model_type=model_type,
        architectures=architectures,
        text_architectures=tuple(node.require(str) for node in text_config["architectures"].one_or_more()),
        model_names=(_model_name(files.name), _model_name(config["_name_or_path"].get(str, ""))),
        sizes=read_sizes(config),
        hyperparameters=read_hyperparameters(config),
    )


def _bidirectional_evidence(config: Node, architectures: tuple[str, ...]) -> Evidence | None:
    for key, meaning in ("is_causal", False), ("use_bidirectional_attention", True):
        if (config["text_config"][key] or config[key]).value is meaning:
            return Evidence(config.file, key, f"is {str(meaning).lower()}")
    if hf_classes.has_bidirectional_class(architectures):
        return Evidence(config.file, "architectures", "names a bidirectional model")
    return None


def _model_name(location: str) -> str:
    """The last part of a hub name or path, or of the repository that a hub cache folder holds."""
    parts = PurePosixPath(location.replace("\\", "/")).parts
    parts = parts[:-1] if parts and parts[-1] in SOURCE_BESIDE_GGUFS else parts
    return parts[-3] if parts[-2:-1] == ("snapshots",) and len(parts) > 2 else "".join(parts[-1:])


def _other_loaded_files(folder: str, tokenizer: Node, tokenizer_config: Node, modules: tuple[Module, ...]) -> list[str]:
    """The files that transformers loads besides configs and chat templates.

    Newer files take the place of older ones.
    """
    names = ["tokenizer.json"] if tokenizer else ["vocab.json", "merges.txt", "vocab.txt"]
    names += [] if "added_tokens_decoder" in tokenizer_config else ["special_tokens_map.json", "added_tokens.json"]
    return [
        *(folder + name for name in names),
        *("adapter_config.json", "modules.json", "config_sentence_transformers.json"),
        *(module.folder + "config.json" for module in modules),
    ]


def _declared_kind(
    modules: tuple[Module, ...], architectures: tuple[str, ...], library_config: Node
) -> tuple[Kind, Evidence] | None:
    types = {module.type for module in modules}
    if "LogitScore" in types:
        return "reranker", Evidence("modules.json", "type", "lists a LogitScore module")
    if library_config["model_type"].value == "CrossEncoder":
        return "reranker", Evidence(library_config.file, "model_type", "is CrossEncoder")
    if hf_classes.has_sequence_classifier(architectures) and "Pooling" not in types:
        return "reranker", Evidence("config.json", "architectures", "names a sequence classifier")
    for kind in ("Pooling", "Dense"):
        if kind in types:
            return "embedding", Evidence("modules.json", "type", f"lists a {kind} module")
    return None
