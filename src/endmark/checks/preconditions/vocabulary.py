"""A list of tokens that is absent, has duplicates, or does not match the embedding table."""

import re
from collections.abc import Iterator

from endmark.checks.findings import CONVERT_AGAIN, RESTORE, WILL_NOT_LOAD, Problem, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.unloadable import state_of, unloadable
from endmark.checks.tokenizer import restoring
from endmark.contract.compare import Comparison
from endmark.contract.vocabulary import TokenType
from endmark.contract.vocabulary_diff import PADDING
from endmark.engines.llama_cpp.builds import TOKENS_BY_MODEL_NAME
from endmark.engines.llama_cpp.tokenization import refuses_rows
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.values import ValueType
from endmark.text import excerpt

TOKENIZER_ROWS = Rule("""tokenizer-rows: The number of tokens is not the number of rows in the embedding table.
    llama.cpp refuses such a file, and the engines that run a Hugging Face folder fail on the surplus token. Usually a
    pad token was added and the embeddings were not resized. The repair only drops tokens that the source lacks, or
    restores tokens that the file lost.""")
VOCABULARY_UNLOADABLE = Rule("""vocabulary-unloadable: llama.cpp cannot load the vocabulary.
    Two tokens have the same text, the list of token types is too short, or the model's name says Phi-3 and a token that
    llama.cpp then demands is absent. With a source, the repair restores the first two. Otherwise, convert the model
    again.""")

_RESIZE = "call resize_token_embeddings(len(tokenizer)) and save the model again, or remove the token"
# Many models keep a placeholder token that has a row only in a related model, such as the image token of Gemma 3 1B.
_PLACEHOLDER = re.compile("image|img|audio|video|vision|mask", re.IGNORECASE)


def no_tokens(model: ResolvedModel) -> Problem:
    value = model.metadata.values.get(keys.TOKENS)
    cause = "is empty" if value and value.item_type is ValueType.STRING else state_of(model.metadata, keys.TOKENS)
    return unloadable(keys.TOKENS, cause, restoring.tokens(model))


def check_model(model: ResolvedModel) -> Iterator[Problem]:
    if (rows := model.source_rows) and rows > 0:
        yield from _surplus_in_folder(model, rows, f"the embedding table has {rows:,} rows")
    elif model.is_hf_folder and model.source and (size := model.source.sizes.get("vocab_size", 0)) > 0:
        yield from _surplus_in_folder(model, size, f"config.json: vocab_size is {size:,}")


def _surplus_in_folder(model: ResolvedModel, rows: int, stated: str) -> Iterator[Problem]:
    vocabulary = model.vocabulary
    if surplus := [token for token in range(rows, len(vocabulary)) if vocabulary.type(token) != TokenType.UNUSED]:
        evidence = f"{stated}, so there is no row for {vocabulary.describe_all(surplus)}"
        summary = "an input with a surplus token will fail, and so will a GGUF that lists it"
        if all(_PLACEHOLDER.search(vocabulary.text(token)) for token in surplus):
            yield warning(TOKENIZER_ROWS, summary, evidence, "keep it out of prompts")
        else:
            yield Problem(TOKENIZER_ROWS, summary, evidence, _RESIZE)
    elif appended := _appended_on_loading(model)[max(0, rows - len(vocabulary)) :]:
        evidence = f"{stated}, so there is no row for {excerpt(appended[0])}, which the tokenizer names and will append"
        yield Problem(TOKENIZER_ROWS, "an input with a surplus token will fail", evidence, _RESIZE)


def _appended_on_loading(model: ResolvedModel) -> list[str]:
    """transformers gives a new id to an `eos_token` or a `pad_token` that the vocabulary lacks."""
    tokens = model.source.tokens if model.source else None
    if not (tokens and tokens.complete):
        return []
    return [text for text in dict.fromkeys(map(tokens.text_of, ("eos", "pad"))) if text and text not in tokens.ids]


def wrong_row_count(model: ResolvedModel) -> Iterator[Problem]:
    vocabulary, rows, size = model.vocabulary, model.metadata.embedding_rows, len(model.vocabulary)
    if rows is None or not refuses_rows(model.metadata, rows):
        return
    evidence = f"there are {size:,} tokens and {rows:,} rows in {keys.EMBEDDINGS}"
    if size < rows:
        yield Problem(TOKENIZER_ROWS, WILL_NOT_LOAD, evidence, RESTORE, patches=restoring.tokens(model))
        return
    surplus = range(rows, size)
    source = model.source.tokens if model.source and model.source.tokens.complete else None
    can_drop = all(
        vocabulary.text(token) not in source.ids if source else PADDING.fullmatch(vocabulary.text(token))
        for token in surplus
    )
    evidence += f", so none for {vocabulary.describe_all(surplus)}"
    patches = restoring.tokens(model) if can_drop else ()
    yield Problem(TOKENIZER_ROWS, WILL_NOT_LOAD, evidence, f"{_RESIZE}; then {CONVERT_AGAIN}", patches=patches)


def refused_tokens(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    def refused(cause: str, patches: tuple[Patch, ...] = ()) -> Problem:
        return Problem(VOCABULARY_UNLOADABLE, WILL_NOT_LOAD, cause, CONVERT_AGAIN, patches=patches, topic=cause)

    metadata, vocabulary = model.metadata, model.vocabulary
    if twins := vocabulary.duplicate:
        wrong = comparison.tokens("tokenizer.misspelled")
        yield refused(
            f"{vocabulary.describe_all(twins)} have the same text", restoring.tokens(model, wrong) if wrong else ()
        )
    if keys.TOKEN_TYPES in metadata.values and len(vocabulary.types) < len(vocabulary):
        cause = f"{keys.TOKEN_TYPES} has {len(vocabulary.types):,} entries for {len(vocabulary):,} tokens"
        yield refused(cause, restoring.types(model))
    for name, texts in TOKENS_BY_MODEL_NAME.items():
        if name in metadata.text(keys.NAME).lower() and (lacking := [t for t in texts if vocabulary.find(t) is None]):
            yield refused(f"{keys.NAME} says {name}, for which llama.cpp demands the token {lacking[0]}")
