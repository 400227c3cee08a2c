"""Where the files of a Hugging Face tokenizer contradict each other or themselves."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from endmark.formats.hf import steps
from endmark.formats.hf.chat_templates import ChatTemplates
from endmark.formats.hf.files import Files, Node, read_json
from endmark.formats.hf.steps import StepsCannotRun
from endmark.formats.hf.tokens import SourceTokens, token_text
from endmark.models.hf_classes import GENERIC_TOKENIZERS
from endmark.text import excerpt

_MAX_OF_A_KIND = 3


class Disagreement(NamedTuple):
    evidence: str
    is_harmless: bool = False
    """Whether engines ignore the file that is out of date."""


def find_disagreements(
    files: Files, folder: str, tokenizer: Node, config: Node, tokens: SourceTokens, templates: ChatTemplates
) -> tuple[Disagreement, ...]:
    named = _of_named_tokens(config, read_json(files, folder + "special_tokens_map.json"))
    kinds = (
        map(Disagreement, _of_added_tokens(tokenizer, config)),
        map(Disagreement, _of_post_processor(tokenizer["post_processor"], tokens, depth=0)),
        (Disagreement(each, is_harmless="added_tokens_decoder" in config) for each in named),
        map(Disagreement, _of_templates(config, templates)),
    )
    return tuple(each for kind in kinds for each in islice(kind, _MAX_OF_A_KIND))


def decoder_contradiction(tokenizer: Node, tokenizer_class: str) -> str | None:
    """A byte-level pre-tokenizer spells a space as `Ġ`, and only a byte-level decoder turns that back."""
    try:
        splits, decodes = (
            {step["type"].get(str, "") for step in steps.flattened(tokenizer[part])}
            for part in ("pre_tokenizer", "decoder")
        )
    except StepsCannotRun:
        return None
    # A model's own tokenizer class brings a decoder along.
    needs_one = bool(decodes) or tokenizer_class.startswith(GENERIC_TOKENIZERS)
    if "ByteLevel" in splits and needs_one and "ByteLevel" not in decodes:
        return 'tokenizer.json has a byte-level pre-tokenizer, which writes a space as "Ġ", and no byte-level decoder'
    return None


def _of_added_tokens(tokenizer: Node, config: Node) -> Iterator[str]:
    stated = [(entry["id"].require(int), entry["content"].require(str)) for entry in tokenizer["added_tokens"].items()]
    by_id, by_text = dict(stated), {text: token for token, text in stated}
    vocab = tokenizer["model"]["vocab"].value
    for token, text in stated:
        if by_id[token] != text:
            yield f"tokenizer.json: added_tokens gives the id {token} to {excerpt(text)} and to {excerpt(by_id[token])}"
        elif isinstance(vocab, dict) and (other := vocab.get(text, token)) != token:
            yield f"tokenizer.json: {excerpt(text)} has the id {token} in added_tokens, and {other} in the vocabulary"
    decoder = config["added_tokens_decoder"]
    for key in decoder.get(dict, {}):
        token, text = int(key), decoder[key]["content"].require(str)
        said = f"tokenizer_config.json: added_tokens_decoder has {excerpt(text)} at the id {token}, but tokenizer.json"
        if by_text.get(text, token) != token:
            yield f"{said} has it at {by_text[text]}"
        elif by_id.get(token, text) != text:
            yield f"{said} has {excerpt(by_id[token])} there"


def _of_post_processor(processor: Node, tokens: SourceTokens, depth: int) -> Iterator[str]:
    for step in processor["processors"].items() if not depth else ():
        yield from _of_post_processor(step, tokens, depth + 1)
    table = processor["special_tokens"]
    for name in table.get(dict, {}):
        for token, text in zip(table[name]["ids"].items(), table[name]["tokens"].items(), strict=False):
            if isinstance(text.value, str) and (held := tokens.ids.get(text.value, token.value)) != token.value:
                yield (
                    f"tokenizer.json: the post-processor adds {excerpt(text.value)} with the id "
                    f"{excerpt(str(token.value))}, but the vocabulary has it at {held}"
                )


def _of_named_tokens(config: Node, special_tokens_map: Node) -> Iterator[str]:
    for key in ("bos_token", "eos_token", "pad_token"):
        ours, theirs = token_text(config[key]), token_text(special_tokens_map[key])
        if ours and theirs and ours != theirs:
            yield f"tokenizer_config.json: {key} is {excerpt(ours)}, but special_tokens_map.json says {excerpt(theirs)}"


def _of_templates(config: Node, templates: ChatTemplates) -> Iterator[str]:
    inline, used = config["chat_template"].value, templates.of_tokenizer.get("default", "")
    if isinstance(inline, str) and inline.strip() and used and inline.split() != used.split():
        yield "tokenizer_config.json has another chat template than chat_template.jinja, which transformers prefers"
