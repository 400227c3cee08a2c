"""Tokenizer keys over which llama.cpp refuses a file. These come before any comparison."""

import re
import struct
from array import array
from collections.abc import Iterator

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import CONVERT_AGAIN, Fault, Rule, choose_token, warning
from endmark.checks.token_keys import fill_to_load
from endmark.checks.tokenizer import array_edits
from endmark.contract.compare import Differences
from endmark.contract.tokenizer import UNIGRAM, WORDPIECE
from endmark.contract.vocabulary import TokenType
from endmark.contract.vocabulary_diff import PADDING
from endmark.engines.llama_cpp import tokenization
from endmark.engines.llama_cpp.tokenization import ITEM_TYPES, MODEL_OF_KIND, items
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import remove, set_flag
from endmark.formats.gguf.metadata import Edit
from endmark.formats.gguf.values import Value, ValueType, uint32
from endmark.text import excerpt

TOKENIZER_UNLOADABLE = Rule("""tokenizer-unloadable: llama.cpp refuses the tokenizer's keys.
    One that it needs is absent, has another type, is too short or has a value that the build does not know, or a
    default id lies past the vocabulary. The repair takes the value from the source, or from the file where that
    leaves no doubt.""")
TOKENIZER_ROWS = Rule("""tokenizer-rows: The tokens and the rows of the embedding table differ in number.
    llama.cpp refuses such a file, and a source's engines fail on the surplus token. Mostly a pad token was added
    and the weights were not resized. The repair only drops tokens that the source lacks, or restores those that the
    file lost.""")

WILL_NOT_LOAD = "the file will not load"
RESTORE = f"restore it with `endmark fix --source FOLDER_OR_HUB_NAME`, or {CONVERT_AGAIN}"
_RESIZE = "call resize_token_embeddings(len(tokenizer)) and save the model again, or take the token out"
# Models often keep a placeholder that only a relative embeds, as Gemma 3 1B does the image's and BART-CNN the mask.
_PLACEHOLDER = re.compile("image|img|audio|video|vision|mask", re.IGNORECASE)
_SCHEMES = ("never", "first", "always")


def unloadable(key: str, cause: str, edits: tuple[Edit, ...], cure: str = RESTORE) -> Fault:
    return Fault(TOKENIZER_UNLOADABLE, WILL_NOT_LOAD, f"{key} {cause}", edits, cure, topic=key)


def state_of(model: ResolvedModel, key: str) -> str:
    """In words, what a key holds that should hold a name."""
    if (value := model.metadata.values.get(key)) is None:
        return "is absent"
    return f'is "{excerpt(value.data)}"' if value.type is ValueType.STRING else f"is stored as {value.type_name}"


def check_model(model: ResolvedModel) -> Iterator[Fault]:
    if not len(model.vocabulary):
        value = model.metadata.values.get(keys.TOKENS)
        cause = "is empty" if value and value.item_type is ValueType.STRING else state_of(model, keys.TOKENS)
        yield unloadable(keys.TOKENS, cause, array_edits.tokens(model))
    elif (rows := model.facts.source_rows) and rows > 0:
        yield from _surplus_in_source(model, rows, f"the embedding table has {rows:,} rows")
    elif model.facts.is_hf_folder and model.source and (size := model.source.sizes.get("vocab_size", 0)) > 0:
        yield from _surplus_in_source(model, size, f"config.json: vocab_size is {size:,}")


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    if (
        view.llama_vocab
        and view.applied.tokenizer
        and not (model.facts.is_hf_folder or differences.of("tokenizer.kind"))
    ):
        yield from _rows(model)
        yield from _arrays(model, view.llama_vocab)
        yield from _false_bytes(model)
        yield from _scalars(model, view.llama_vocab)
        yield from _segment_count(model)
        yield from _stray_defaults(model, view.llama_vocab)


def _surplus_in_source(model: ResolvedModel, rows: int, stated: str) -> Iterator[Fault]:
    vocabulary = model.vocabulary
    if surplus := [token for token in range(rows, len(vocabulary)) if vocabulary.type(token) != TokenType.UNUSED]:
        evidence = f"{stated}, so there is no row for {vocabulary.describe_all(surplus)}"
        summary = "an input with a surplus token will fail, and so will a GGUF that lists it"
        is_harmless = all(_PLACEHOLDER.search(vocabulary.text(token)) for token in surplus)
        yield (
            warning(TOKENIZER_ROWS, summary, evidence, "keep it out of prompts")
            if is_harmless
            else Fault(TOKENIZER_ROWS, summary, evidence, cure=_RESIZE)
        )
    elif appended := _appended_on_loading(model)[max(0, rows - len(vocabulary)) :]:
        evidence = f"{stated}, so there is no row for {excerpt(appended[0])}, which the tokenizer names and will append"
        yield Fault(TOKENIZER_ROWS, "an input with a surplus token will fail", evidence, cure=_RESIZE)


def _appended_on_loading(model: ResolvedModel) -> list[str]:
    """transformers gives a new id to a named token that the vocabulary lacks."""
    tokens = model.source.tokens if model.source else None
    if not (tokens and tokens.complete):
        return []
    named = dict.fromkeys(map(tokens.text_of, ("eos", "pad")))
    return [text for text in named if text and text not in tokens.ids]


def _rows(model: ResolvedModel) -> Iterator[Fault]:
    vocabulary, rows, size = model.vocabulary, model.metadata.embedding_rows, len(model.vocabulary)
    if rows is None or not tokenization.refuses_rows(model.metadata, rows):
        return
    evidence = f"there are {size:,} tokens and {rows:,} rows in {keys.EMBEDDINGS}"
    if size < rows:
        yield Fault(TOKENIZER_ROWS, WILL_NOT_LOAD, evidence, array_edits.tokens(model), RESTORE)
        return
    surplus = range(rows, size)
    source = model.source.tokens if model.source and model.source.tokens.complete else None
    are_strays = all(
        vocabulary.text(token) not in source.ids if source else PADDING.fullmatch(vocabulary.text(token))
        for token in surplus
    )
    evidence += f", so none for {vocabulary.describe_all(surplus)}"
    edits = array_edits.tokens(model) if are_strays else ()
    yield Fault(TOKENIZER_ROWS, WILL_NOT_LOAD, evidence, edits, f"{_RESIZE}; then {CONVERT_AGAIN}")


def _array_fault(model: ResolvedModel, key: str) -> str | None:
    value = model.metadata.values.get(key)
    if value and value.item_type not in ITEM_TYPES[key]:
        return f"is stored as {value.type_name}, but must be an array of {ITEM_TYPES[key][0].name}"
    return None


def _arrays(model: ResolvedModel, llama_vocab: LlamaVocab) -> Iterator[Fault]:
    metadata, size, tokenizer_model = model.metadata, len(model.vocabulary), model.metadata.text(keys.TOKENIZER_MODEL)
    if llama_vocab.tokenizer.is_bpe:
        is_lost = keys.MERGES not in metadata.values and tokenization.needs_merges(metadata)
        if cause := "is absent" if is_lost else _array_fault(model, keys.MERGES):
            yield unloadable(keys.MERGES, cause, array_edits.merges(model))
    scores = items(metadata, keys.SCORES)
    too_few = f"has {len(scores):,} entries for {size:,} tokens" if scores is not None and len(scores) < size else None
    if cause := _array_fault(model, keys.SCORES) or too_few:
        is_unused = llama_vocab.tokenizer.is_bpe or tokenizer_model == MODEL_OF_KIND[WORDPIECE]
        edits = (remove(keys.SCORES),) if is_unused else _as_floats(model) or array_edits.scores(model)
        yield unloadable(keys.SCORES, cause, edits)
    if tokenizer_model == MODEL_OF_KIND[UNIGRAM] and (
        cause := _array_fault(model, keys.CHARSMAP) or _cut_charsmap(model)
    ):
        yield unloadable(keys.CHARSMAP, cause, array_edits.charsmap(model))


def _false_bytes(model: ResolvedModel) -> Iterator[Fault]:
    """It reads the digits of each BYTE token's `<0xAB>` as it loads, and WordPiece has no such tokens."""
    vocabulary = model.vocabulary
    is_wordpiece = model.metadata.text(keys.TOKENIZER_MODEL) == MODEL_OF_KIND[WORDPIECE]
    for token in vocabulary.byte_tokens:
        if is_wordpiece or len(vocabulary.tokens[token]) < len("<0x"):
            cause = f"has BYTE for {vocabulary.describe(token)}, which is no byte"
            yield unloadable(keys.TOKEN_TYPES, cause, array_edits.types(model))
            return


def _as_floats(model: ResolvedModel) -> tuple[Edit, ...]:
    value = model.metadata.values[keys.SCORES]
    if value.item_type not in (ValueType.FLOAT64, ValueType.INT64) or len(value.data) < len(model.vocabulary):
        return ()
    floats = Value(ValueType.ARRAY, array("f", list(value.data)), ValueType.FLOAT32)
    return (Edit(keys.SCORES, floats, f"{keys.SCORES} as FLOAT32"),)


def _cut_charsmap(model: ResolvedModel) -> str | None:
    """It starts with the size of its first part, and has a second."""
    if (table := items(model.metadata, keys.CHARSMAP)) is None:
        return None
    order = ">" if model.metadata.big_endian else "<"
    is_whole = len(table) > 4 and struct.unpack_from(order + "I", table)[0] + 4 < len(table)
    return None if is_whole else "is cut short"


def _scalars(model: ResolvedModel, llama_vocab: LlamaVocab) -> Iterator[Fault]:
    metadata, build = model.metadata, llama_vocab.build
    expected = {
        **dict.fromkeys(sorted(build.settings), ValueType.BOOL),
        **dict.fromkeys(keys.OLD_FIM_SLOTS.values(), ValueType.UINT32),
    }
    if keys.PREPEND_SCHEME in expected:
        expected[keys.PREPEND_SCHEME] = ValueType.STRING
    if not tokenization.reads_pre(metadata, build):
        expected[keys.PRE_TOKENIZER] = ValueType.STRING  # Where it matters, it has a rule of its own.
    for key, kind in expected.items():
        if (value := metadata.values.get(key)) and value.type is not kind:
            yield unloadable(
                key, f"is stored as {value.type_name}, but must be {kind.name}", _retyped(model, key, kind)
            )
    schemes = _SCHEMES[:2] if llama_vocab.tokenizer.is_bpe else _SCHEMES
    scheme = metadata.values.get(keys.PREPEND_SCHEME)
    if keys.PREPEND_SCHEME in expected and scheme and scheme.type is ValueType.STRING and scheme.data not in schemes:
        cause = f"{state_of(model, keys.PREPEND_SCHEME)}, but must be one of {', '.join(schemes)}"
        yield unloadable(keys.PREPEND_SCHEME, cause, (remove(keys.PREPEND_SCHEME),) if model.source else ())


def _retyped(model: ResolvedModel, key: str, kind: ValueType) -> tuple[Edit, ...]:
    """A key that says nothing goes, if it is of no use or the source can then say what it should have."""
    if kind is ValueType.BOOL and (flag := model.metadata.flag(key)) is not None:
        return (set_flag(key, flag),)
    if kind is ValueType.UINT32 and (token := model.metadata.token(key)) is not None:
        return (Edit(key, uint32(token), f"{key} = {token}"),)
    is_settled = model.needed.tokenizer is not None and model.needed.tokenizer.kind is not None
    return (remove(key),) if is_settled or key == keys.PRE_TOKENIZER else ()


def _segment_count(model: ResolvedModel) -> Iterator[Fault]:
    metadata, key = model.metadata, keys.SEGMENT_COUNT
    value, table = metadata.values.get(key), metadata.tensors.get(keys.SEGMENT_EMBEDDINGS)
    rows = (*table.shape, 1, 1)[1] if table and metadata.is_whole_model else None
    if value and value.type is not ValueType.UINT32:
        cause = f"is stored as {value.type_name}, but must be UINT32"
    elif rows and metadata.integer(key) != rows:
        cause = f"is {value.data if value else 'absent'}, but {keys.SEGMENT_EMBEDDINGS} has {rows} rows"
    else:
        return
    count = rows or metadata.integer(key) or (model.source.sizes.get("type_vocab_size", 0) if model.source else 0)
    if 0 < count < 1 << 32:
        yield unloadable(key, cause, (Edit(key, uint32(count), f"{key} = {count}"),))
    else:
        yield unloadable(key, cause, () if tokenization.is_encoder(metadata) else (remove(key),))


def _stray_defaults(model: ResolvedModel, llama_vocab: LlamaVocab) -> Iterator[Fault]:
    """Builds up to b9222 refuse the file. Later ones go without the token, and abort if they need it."""
    size = len(model.vocabulary)
    for key, default in {**llama_vocab.tokenizer.ids, **llama_vocab.tokenizer.other_ids}.items():
        if default >= size and model.metadata.token(key) is None:
            cause = f"names no token, and its default, {default}, lies past the {size:,} tokens"
            yield unloadable(key, cause, fill_to_load(model, key), choose_token(key))
