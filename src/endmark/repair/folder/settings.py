"""Parts of a contract in the spelling of Hugging Face's files."""

import json
from collections.abc import Callable
from typing import Any

from endmark.contract.values import Contract
from endmark.formats.hf.files import Node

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


def generation_settings(config: Node) -> dict[str, Any]:
    """The sampling defaults and ids that come from config.json where there is no generation config."""
    stated = {key: (config[key] or config["text_config"][key]).value for key in _GENERATION_KEYS}
    return {key: value for key, value in stated.items() if value not in (None, _SAVED_DEFAULTS.get(key))}


def with_pinned_token(template: str, variable: str, old: str | None, new: str | None) -> str:
    """The template, rendering as it did before the token changed. Engines drop the line break after a tag."""
    pin = f"{{% set {variable} = "
    if old == new or variable not in template or template.startswith(pin):
        return template
    return f"{pin}{json.dumps(old or '', ensure_ascii=False)} %}}\n{template}"


def post_processor(contract: Contract, text: Callable[[int], str]) -> dict[str, Any]:
    def layout(items: tuple[int | str, ...]) -> list[dict[str, Any]]:
        return [
            {"Sequence": {"id": item, "type_id": 0}}
            if isinstance(item, str)
            else {"SpecialToken": {"id": text(item), "type_id": 0}}
            for item in items
        ]

    single: tuple[int | str, ...] = (*contract.prefix, "A", *contract.suffix)
    pair: tuple[int | str, ...] = contract.pair or (*single, *contract.prefix, "B", *contract.suffix)
    texts = {item: text(item) for item in (*single, *pair) if isinstance(item, int)}
    return {
        "type": "TemplateProcessing",
        "single": layout(single),
        "pair": layout(pair),
        "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]} for token, name in texts.items()},
    }
