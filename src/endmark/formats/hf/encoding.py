"""The settings by which sentence-transformers prepares and truncates a text before it is tokenized.

These are settings as the files state them. To ask whether a source lowercases text or strips accents in effect, use
`Source.tokenizer.lowercases` and `.strips_accents`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from endmark.formats.hf.files import Node
from endmark.formats.hf.tokens import SourceTokens
from endmark.models.hf_classes import WORDPIECE_WITH_OWN_NORMALIZER

_NO_LENGTH_LIMIT = 1 << 31


@dataclass(frozen=True)
class BertNormalizer:
    """The arguments of `tokenizers.normalizers.BertNormalizer`."""

    lowercase: bool
    strip_accents: bool | None
    handle_chinese_chars: bool


class Encoding(NamedTuple):
    max_length: int | None
    lengths: Mapping[str, int]
    """What takes the place of `max_length` for a `query` or a `document`."""
    truncates_left: bool
    """Whether `truncation_side` is left."""
    lowercases: bool
    """The Transformer module's `do_lower_case`, which is applied before the tokenizer's own normalizer."""
    normalizer: BertNormalizer | None


def read_encoding(tokenizer: Node, config: Node, module_config: Node, tokens: SourceTokens) -> Encoding:
    forced = _length(module_config["processing_kwargs"]["text"]["max_length"])
    by_task = {task: _length(module_config[f"{task}_length"]) for task in ("query", "document")}
    side = config["truncation_side"] or tokenizer["truncation"]["direction"]
    return Encoding(
        max_length=forced or _length(module_config["max_seq_length"]) or _length(config["model_max_length"]),
        lengths={task: length for task, length in by_task.items() if length and not forced},
        truncates_left=side.get(str, "").lower() == "left",
        lowercases=module_config["do_lower_case"].get(bool, False),
        normalizer=_bert_normalizer(tokenizer, config, tokens),
    )


def _length(node: Node) -> int | None:
    return node.value if isinstance(node.value, int) and 0 < node.value < _NO_LENGTH_LIMIT else None


def _bert_normalizer(tokenizer: Node, config: Node, tokens: SourceTokens) -> BertNormalizer | None:
    if (stated := tokenizer["normalizer"])["type"].value == "BertNormalizer":
        lowercase, accents, chinese = stated["lowercase"], stated["strip_accents"], stated["handle_chinese_chars"]
    elif (
        not tokenizer
        and tokens.model_type == "WordPiece"
        and WORDPIECE_WITH_OWN_NORMALIZER not in config["tokenizer_class"].get(str, "")
    ):
        lowercase, accents, chinese = config["do_lower_case"], config["strip_accents"], config["tokenize_chinese_chars"]
    else:
        return None
    return BertNormalizer(
        lowercase.get(bool, True), accents.require(bool) if accents else None, chinese.get(bool, True)
    )
