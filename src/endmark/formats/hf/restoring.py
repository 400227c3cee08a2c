"""A repair that gives a fine-tune back the parts of its base model's tokenizer that saving has changed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from endmark.formats.gguf.metadata import NonKeyPatch
from endmark.formats.hf.files import read_json
from endmark.models.hf_classes import GENERIC_TOKENIZER, GENERIC_TOKENIZERS

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source

_STEPS = ("normalizer", "pre_tokenizer", "decoder")


@dataclass(frozen=True)
class TokenizerOfBase(NonKeyPatch):
    base: "Source | None" = field(default=None, compare=False, repr=False)
    """None to keep tokenizer.json, and only make transformers run it as it is."""
    with_merges: bool = False

    def values(self, own: "Source", config: Mapping[str, Any]) -> Iterator[tuple[str, list[str], Any]]:
        """Each file, the path in it, and the value to set. Tokens, their ids and the post-processor stay."""
        tokenizer_file, config_file = own.folder + "tokenizer.json", own.folder + "tokenizer_config.json"
        if self.base is not None:
            original = read_json(self.base.files, self.base.folder + "tokenizer.json")
            yield from ((tokenizer_file, [step], original[step].value) for step in _STEPS)
            for key, value in original["model"].get(dict, {}).items():
                if key != "vocab" and (key != "merges" or self.with_merges):
                    yield tokenizer_file, ["model", key], value
            if "add_prefix_space" in config:
                stated = read_json(self.base.files, self.base.folder + "tokenizer_config.json")["add_prefix_space"]
                yield config_file, ["add_prefix_space"], stated.value
        # A model's own tokenizer class would replace the pre-tokenizer again, each time that it is loaded.
        if can_take_generic_class(own):
            yield config_file, ["tokenizer_class"], GENERIC_TOKENIZER
            # In transformers 4 the generic class also gives token_type_ids, which `generate` refuses.
            yield config_file, ["model_input_names"], config.get("model_input_names", ["input_ids", "attention_mask"])


def can_take_generic_class(source: "Source") -> bool:
    """Not if it has that class already, has code of its own, or would lose a BOS that only its class adds."""
    loses_bos = source.flags.get("add_bos_token") and source.adds_by_class("bos") and not source.added_tokens.prefix
    return not (source.tokenizer_class.startswith(GENERIC_TOKENIZERS) or source.has_own_tokenizer_code or loses_bos)
