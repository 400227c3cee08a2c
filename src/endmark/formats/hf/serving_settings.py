"""The sentence-transformers settings that only `serve` needs, and a search for those that it cannot apply."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from endmark.formats.hf.files import Node, read_json
from endmark.formats.hf.modules import Module, read_module_config
from endmark.formats.hf.source import Source
from endmark.text import excerpt

# For each key, the values that `serve` supports, or None if it supports all. An unlisted key is not supported.
Supported = Mapping[str, tuple[object, ...] | None]

_TOKENS, _VECTOR, _LOGITS, _SCORES = "token_embeddings", "sentence_embedding", "causal_logits", "scores"
# For each task: the output that is taken from the transformer, and the name under which it is passed on.
_TASKS = {
    "feature-extraction": ("last_hidden_state", _TOKENS),
    "sequence-classification": ("logits", _SCORES),
    "text-generation": ("logits", _LOGITS),
    "any-to-any": ("logits", _LOGITS),
}
# The names of each module's input and output, unless its config sets others.
_INPUT_AND_OUTPUT = {
    "Pooling": (_TOKENS, _VECTOR),
    "LogitScore": (_LOGITS, _SCORES),
    **dict.fromkeys(("Dense", "Normalize", "LayerNorm", "Dropout"), (_VECTOR, _VECTOR)),
}
_LOADING: Supported = dict.fromkeys(("trust_remote_code", "revision", "token", "cache_dir", "local_files_only"))
_MODEL: Supported = {
    **_LOADING,
    **dict.fromkeys(("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage")),
    **dict.fromkeys(("use_safetensors", "add_pooling_layer", "safe_serialization")),
}
_PADDING: Supported = dict.fromkeys(("padding", "padding_side", "pad_to_multiple_of", "return_tensors"))
_TRANSFORMER: Supported = {
    **dict.fromkeys(("max_seq_length", "query_length", "document_length", "do_lower_case", "unpad_inputs", "backend")),
    **dict.fromkeys(("model_args", "tokenizer_args", "config_args", "modality_config", "module_output_name")),
    **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs")),
    "transformer_task": tuple(_TASKS),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    source: Source
    config: Node
    """The transformer's config.json."""
    tokenizer_config: Node
    module_config: Node
    """The config of the Transformer module, usually sentence_bert_config.json."""

    def stated(self, key: str) -> Node:
        """A key of config.json. A multimodal model keeps it under `text_config`."""
        return self.config["text_config"][key] or self.config[key]

    @property
    def applies_chat_template(self) -> bool:
        """Whether inputs go through the chat template. Most embedders inherited theirs, and do not use it."""
        return "message" in self.module_config["modality_config"]

    @property
    def sends_token_type_ids(self) -> bool:
        names = self.tokenizer_config["model_input_names"]
        return not self.applies_chat_template and "token_type_ids" in names.get(list, ["token_type_ids"])

    @property
    def scored_tokens(self) -> tuple[int, ...]:
        """For a LogitScore module: the id whose logit is the score, then any id whose logit is subtracted from it."""
        for module in self.source.modules:
            if module.type == "LogitScore":
                config = self._config_of(module)
                ids = config["true_token_id"], *config["false_token_id"].one_or_more()[:1]
                return tuple(node.require(int) for node in ids)
        return ()

    def unsupported(self, assumed: Supported) -> Iterator[str]:
        """Describe each setting that changes the result, and that `serve` does not apply.

        `assumed` has the values of config.json that the engine takes for granted.
        """
        yield from _unsupported(self.config, assumed, others_matter=False)
        if self.source.modules:
            library = read_json(self.source.files, "config_sentence_transformers.json")
            yield from _unsupported(
                library, {"model_type": ("SentenceTransformer", "CrossEncoder")}, others_matter=False
            )
            yield from self._in_modules()
            yield from self._in_transformer()
        prompts = self.source.prompts.named.values()
        specials = [self.source.tokens.texts[token] for token, special in self.source.tokens.added.items() if special]
        if self.applies_chat_template or any(special in prompt for prompt in prompts for special in specials):
            yield from _unsupported(self.tokenizer_config, {"split_special_tokens": (False,)}, others_matter=False)

    def _config_of(self, module: Module) -> Node:
        return read_json(self.source.files, module.folder + "config.json")

    def _in_modules(self) -> Iterator[str]:
        """The modules must be known ones, and each must take as its input the output of the one before it."""
        for entry in read_json(self.source.files, "modules.json").items():
            if "." in (path := entry["type"].require(str)) and not path.startswith("sentence_transformers."):
                yield f"the module {excerpt(path)}, which is the model's own code,"
        first, *rest = self.source.modules
        unknown = (
            [first]
            if first.type != "Transformer"
            else [module for module in rest if module.type not in _INPUT_AND_OUTPUT]
        )
        if unknown:
            yield f"the module {excerpt(unknown[0].type)}"
            return
        chain = [("Transformer", "", self._outputs[1]), *map(self._input_and_output, rest)]
        for (before, _, given), (name, taken, _) in pairwise(chain):
            if taken == _TOKENS and name != "Pooling":
                yield f"a {name} module on each token's vector"
            elif taken != given:
                yield f"a {name} module that takes {excerpt(taken)}, after a {before} that gives {excerpt(given)},"
        if rest and (last := chain[-1][2]) not in (_VECTOR, _SCORES):
            yield f"a last module that gives {excerpt(last)}"

    def _input_and_output(self, module: Module) -> tuple[str, str, str]:
        config, (takes, gives) = self._config_of(module), _INPUT_AND_OUTPUT[module.type]
        taken = config["module_input_name"].get(str, takes)
        return module.type, taken, config["module_output_name"].get(str, taken if takes == gives else gives)

    @property
    def _outputs(self) -> tuple[str, str]:
        usual = "text-generation" if self.scored_tokens else "feature-extraction"
        return _TASKS.get(self.module_config["transformer_task"].get(str, usual), _TASKS[usual])

    def _in_transformer(self) -> Iterator[str]:
        config, (output, passed_as) = self.module_config, self._outputs
        length = (self.source.encoding.max_length,)
        yield from _unsupported(config, {**_TRANSFORMER, "module_output_name": (passed_as,)})
        for modality in "text", "message":
            call = {"method": ("forward",), "method_output_name": (output, [output]), "format": None}
            yield from _unsupported(config["modality_config"][modality], call)
        for keys, supported in (
            (("model_args", "model_kwargs"), _MODEL),
            (("config_args", "config_kwargs"), {**_LOADING, "use_cache": None}),
            (
                ("tokenizer_args", "processor_kwargs"),
                {**_LOADING, **_PADDING, "use_fast": None, "model_max_length": length},
            ),
        ):
            for key in keys:
                yield from _unsupported(config[key], supported)
        truncation: Supported = {"max_length": length, "truncation": (True, "longest_first")}
        defaults = dict.fromkeys(("add_special_tokens", "return_attention_mask"), (True,))
        for key in "common", "text":
            supported = {**_PADDING, **truncation, **defaults, "logits_to_keep": None}
            yield from _unsupported(config["processing_kwargs"][key], supported)
        # Its other keys are the template's variables.
        for_template = {**truncation, "continue_final_message": (False,), "tools": (), "tokenize": (True,)}
        yield from _unsupported(config["processing_kwargs"]["chat_template"], for_template, others_matter=False)


def read_settings(source: Source) -> Settings:
    return Settings(
        source=source,
        config=read_json(source.files, source.folder + "config.json"),
        tokenizer_config=read_json(source.files, source.folder + "tokenizer_config.json"),
        module_config=read_module_config(source.files, source.folder),
    )


def _unsupported(settings: Node, supported: Supported, others_matter: bool = True) -> Iterator[str]:
    for key in settings.get(dict, {}):
        node, values = settings[key], supported.get(key, () if others_matter else None)
        if node and values is not None and node.value not in values:
            yield f"{excerpt(node.place.lstrip('.'))} = {excerpt(json.dumps(node.value))} in {node.file}"
