"""Reads which special tokens, such as BOS, EOS and SEP, a source's tokenizer adds to one input and to a pair."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from endmark.formats.hf.files import Node
from endmark.formats.hf.tokens import SourceToken, SourceTokens
from endmark.models.hf_classes import BERT_TOKENIZERS, ROBERTA_TOKENIZERS

_MAX_NESTING = 16
_MAX_ITEMS = 4096


Layout: TypeAlias = tuple[SourceToken | Literal["A", "B"], ...]


@dataclass(frozen=True)
class AddedTokens:
    """The special tokens that are added to an input, with the file and the key that say so."""

    file: str
    key: str
    prefix: tuple[SourceToken, ...] | None = ()
    """None where the files do not say."""
    suffix: tuple[SourceToken, ...] | None = ()
    pair: Layout | None = None
    uses_segment_ids: bool = False
    """Whether a pair's second input gets a segment id of its own."""


def read_added_tokens(tokenizer: Node, config: Node, model_type: str, tokens: SourceTokens) -> AddedTokens:
    plain = AddedTokens(tokenizer.file, "post_processor")
    stated = _apply(tokenizer["post_processor"], plain, tokens, depth=0)
    if stated != plain:
        return stated
    if built := _built_by_class(config, model_type, tokens):
        return built
    return plain if tokenizer else _from_flags(config, tokens)


def _apply(processor: Node, inner: AddedTokens, tokens: SourceTokens, depth: int) -> AddedTokens:
    """The added tokens once `processor` has run on an input that already has those of `inner`."""
    if not processor:
        return inner
    kind = processor["type"].require(str)
    if kind == "Sequence":
        if depth == _MAX_NESTING:
            raise processor["type"].wrong(f"nested at most {_MAX_NESTING} deep")
        for member in processor["processors"].items():
            inner = _apply(member, inner, tokens, depth + 1)
        return inner
    if kind == "ByteLevel":
        return inner
    if kind == "TemplateProcessing":
        outer = _template(processor, inner, tokens)
    elif kind in ("BertProcessing", "RobertaProcessing"):
        first, last = (_text_and_id(processor[role]) for role in ("cls", "sep"))
        outer = _encoder_style(inner, first, last, bert=kind == "BertProcessing")
    else:
        raise processor["type"].wrong("a post-processor that tokenizers knows")
    prefix, suffix = (outer.prefix or ()) + (inner.prefix or ()), (inner.suffix or ()) + (outer.suffix or ())
    if len(prefix) + len(suffix) > _MAX_ITEMS:
        raise processor.wrong(f"a post-processor that adds at most {_MAX_ITEMS} tokens")
    return replace(outer, prefix=prefix, suffix=suffix)


def _template(processor: Node, base: AddedTokens, tokens: SourceTokens) -> AddedTokens:
    single, pair = (_layout(processor[part], processor["special_tokens"], tokens) for part in ("single", "pair"))
    if single.count("A") != 1:
        raise processor["single"].wrong("a template with one sequence A")
    middle = single.index("A")
    return replace(
        base,
        prefix=tuple(item for item in single[:middle] if isinstance(item, SourceToken)),
        suffix=tuple(item for item in single[middle:] if isinstance(item, SourceToken)),
        pair=pair if "A" in pair and "B" in pair else None,
        uses_segment_ids=any(item["Sequence"]["type_id"].get(int, 0) for item in processor["pair"].items()),
    )


def _layout(items: Node, special_tokens: Node, tokens: SourceTokens) -> Layout:
    layout: list[SourceToken | Literal["A", "B"]] = []
    for item in items.items():
        if "Sequence" in item:
            layout.append("B" if item["Sequence"]["id"].require(str) == "B" else "A")
            continue
        entry = special_tokens[item["SpecialToken"]["id"].require(str)]
        if not entry["ids"]:
            raise entry["ids"].wrong("a list of ids")
        ids = [node.require(int) for node in entry["ids"].one_or_more()]
        texts = dict(enumerate(node.require(str) for node in entry["tokens"].one_or_more()))
        layout += [SourceToken(token, tokens.texts.get(token, texts.get(i))) for i, token in enumerate(ids)]
        if len(layout) > _MAX_ITEMS:
            raise items.wrong(f"at most {_MAX_ITEMS} tokens long")
    return tuple(layout)


def _text_and_id(node: Node) -> SourceToken:
    parts = node.items()
    if len(parts) != 2:
        raise node.wrong("a [token, id] pair")
    return SourceToken(parts[1].require(int), parts[0].require(str))


def _encoder_style(base: AddedTokens, first: SourceToken, last: SourceToken, bert: bool) -> AddedTokens:
    pair: Layout = (first, "A", last, "B", last) if bert else (first, "A", last, last, "B", last)
    return replace(base, prefix=(first,), suffix=(last,), pair=pair, uses_segment_ids=bert)


def _built_by_class(config: Node, model_type: str, tokens: SourceTokens) -> AddedTokens | None:
    """BERT's and RoBERTa's tokenizer classes make their own post-processor from the token names."""
    name = config["tokenizer_class"].get(str, model_type).lower()
    name = name.removesuffix("fast").removesuffix("tokenizer").replace("-", "")
    if name not in BERT_TOKENIZERS + ROBERTA_TOKENIZERS:
        return None
    bert = name in BERT_TOKENIZERS
    first = _by_text(tokens.text_of("cls") or ("[CLS]" if bert else "<s>"), tokens)
    last = _by_text(tokens.text_of("sep") or ("[SEP]" if bert else "</s>"), tokens)
    return _encoder_style(AddedTokens(config.file, "tokenizer_class"), first, last, bert)


def _by_text(text: str, tokens: SourceTokens) -> SourceToken:
    return SourceToken(tokens.ids.get(text), text)


def _from_flags(config: Node, tokens: SourceTokens) -> AddedTokens:
    def added_for(role: str) -> tuple[SourceToken, ...] | None:
        flag, text = config[f"add_{role}_token"], tokens.text_of(role)
        if flag and not flag.require(bool):
            return ()
        return (_by_text(text, tokens),) if flag and text else None

    return AddedTokens(config.file, "add_bos_token and add_eos_token", added_for("bos"), added_for("eos"))
