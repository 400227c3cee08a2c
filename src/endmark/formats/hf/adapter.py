"""A PEFT adapter's adapter_config.json: its base model, and which rows of the output table it trains."""

from collections.abc import Collection
from typing import NamedTuple

from endmark.formats.hf.files import Files, read_json
from endmark.models.hf_classes import LM_HEAD_MODULES


class Adapter(NamedTuple):
    base: str
    revision: str | None
    saves_head: bool
    """Whether `modules_to_save` has the output table."""
    adapts_head: bool
    """Whether the output table gets a LoRA of its own."""
    input_tokens: frozenset[int]
    output_tokens: frozenset[int]
    """Its `trainable_token_indices`, for the input embeddings and for the output table."""
    ties_saved_tables: bool
    """Whether it trains the input embeddings whole, and keeps a tied output table tied to them."""

    def trained_tokens(self, is_tied: bool) -> frozenset[int]:
        return self.output_tokens | self.input_tokens if is_tied else self.output_tokens


def read_adapter_of(files: Files) -> Adapter | None:
    """None for a whole model, which has a config.json even if an adapter lies beside it."""
    if files.has("config.json") or not (config := read_json(files, "adapter_config.json")):
        return None
    saved, targets, indices = config["modules_to_save"], config["target_modules"], config["trainable_token_indices"]
    by_module = {name: indices[name] for name in indices.value} if isinstance(indices.value, dict) else {"": indices}

    def tokens(of_head: bool) -> frozenset[int]:
        lists = (node for name, node in by_module.items() if _names_head([name]) == of_head)
        return frozenset(item.require(int) for node in lists for item in node.items())

    return Adapter(
        base=config["base_model_name_or_path"].get(str, ""),
        revision=config["revision"].get(str, "") or None,
        saves_head=_names_head([item.require(str) for item in saved.one_or_more()]),
        adapts_head=_names_head([item.require(str) for item in targets.items()] if type(targets.value) is list else []),
        input_tokens=tokens(of_head=False),
        output_tokens=tokens(of_head=True),
        ties_saved_tables=config["ensure_weight_tying"].value is True and "embed" in str(saved.value),
    )


def _names_head(modules: Collection[str]) -> bool:
    return any(module.endswith(LM_HEAD_MODULES) for module in modules)
