"""Keys that an engine cannot load, or that make it abort."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import CONVERT_AGAIN, Fault, Rule, choose_token
from endmark.checks.token_keys import add_stops, candidates, refill
from endmark.checks.tokenizer import array_edits
from endmark.contract.compare import Differences
from endmark.engines.llama_cpp.builds import TOKENS_BY_MODEL_NAME
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import remove, set_flag, set_integers, set_pooling, set_token
from endmark.formats.gguf.metadata import Edit
from endmark.formats.gguf.values import ValueType, int32_array
from endmark.text import excerpt

KEY_TYPE = Rule("""key-type: A key is stored with the wrong type.
    llama.cpp loads ids and pooling only as UINT32, flags as BOOL, and token types as INT32. The repair stores the same
    value with the right type.""")
ID_OUT_OF_RANGE = Rule("""id-out-of-range: A key names an id that the vocabulary lacks.
    llama.cpp falls back on its default and transformers fails to load. The repair gives a needed key its token and
    removes any other. It is a warning for a key that llama.cpp does not need, such as padding.""")
FLAG_ABORTS = Rule("""flag-aborts: A flag adds a token that has no id.
    llama.cpp aborts on the first input. The repair sets the id where only one token can be meant, and clears the flag
    where the model has no such token.""")
VOCABULARY_UNLOADABLE = Rule("""vocabulary-unloadable: llama.cpp cannot load the vocabulary.
    Two tokens have one text, the list of types is too short, or the name says Phi-3 and a token that llama.cpp then
    demands is absent. A source restores the first two; otherwise convert the model again.""")
_UNLOADABLE = "the file will not load"


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    if model.facts.is_hf_folder:
        return
    if view.llama_vocab:
        yield from _key_types(model)
        yield from _aborting_flags(model, view, view.llama_vocab)
        for cause, edits in _vocabulary_faults(model, differences):
            yield Fault(VOCABULARY_UNLOADABLE, _UNLOADABLE, cause, edits, CONVERT_AGAIN, topic=cause)
    yield from _ids_out_of_range(model, view)


def _key_types(model: ResolvedModel) -> Iterator[Fault]:
    metadata = model.metadata
    expected = {
        **dict.fromkeys((*keys.ID_SLOTS, metadata.pooling_key), ValueType.UINT32.name),
        **dict.fromkeys(keys.FLAGS, ValueType.BOOL.name),
        **dict.fromkeys((keys.TOKEN_TYPES, keys.SUPPRESS), int32_array(()).type_name),
    }
    for key, type_name in expected.items():
        if (value := metadata.values.get(key)) and value.type_name != type_name:
            evidence = f"{excerpt(key)} is stored as {value.type_name}, but must be {type_name}"
            cure = CONVERT_AGAIN if key in (keys.TOKEN_TYPES, keys.SUPPRESS) else _set_it(key)
            yield Fault(
                KEY_TYPE, _UNLOADABLE, evidence, _retyped(model, key) or _from_source(model, key), cure, topic=key
            )


def _set_it(key: str) -> str:
    return f"give the value yourself: `endmark fix --set {excerpt(key.rpartition('.')[2])}=VALUE`"


def _retyped(model: ResolvedModel, key: str) -> tuple[Edit, ...]:
    metadata = model.metadata
    numbers = metadata.integers(key)
    if key in keys.FLAGS:
        return () if (flag := metadata.flag(key)) is None else (set_flag(key, flag),)
    if key == metadata.pooling_key:
        mode = "none" if list(numbers) == [0] else metadata.pooling or metadata.text(key).lower()
        return (set_pooling(metadata, mode),) if mode in keys.POOLING_NAMES else ()
    if key not in keys.ID_SLOTS:
        fits = numbers and -(1 << 31) <= min(numbers) <= max(numbers) < 1 << 31
        return (set_integers(key, numbers, "as INT32"),) if fits and metadata.values[key].item_type is not None else ()
    token = metadata.token(key) if numbers else model.vocabulary.find(metadata.text(key))
    if token is None:
        return _replaced(model, key)
    first = (set_token(metadata, key, token),)
    further = set(numbers[1:]) if key in keys.END_SLOTS else set()
    others = add_stops(model, [token for token in model.needed.stop if token in further], first)
    return () if others is None else first + others


def _from_source(model: ResolvedModel, key: str) -> tuple[Edit, ...]:
    """A flag goes, and the rules on prefix and suffix then write what the source says."""
    if key in keys.FLAGS and model.source:
        return (remove(key),)
    return array_edits.types(model) if key == keys.TOKEN_TYPES else ()


def _replaced(model: ResolvedModel, key: str) -> tuple[Edit, ...]:
    """A key without a usable id gets the right one if it needs one, and otherwise goes."""
    return refill(model, key) if _is_needed(model, key) else (remove(key),)


def _is_needed(model: ResolvedModel, key: str) -> bool:
    llama_vocab = model.facts.llama_vocab
    flags = llama_vocab.flags if llama_vocab else frozenset()
    always = llama_vocab is not None and llama_vocab.always_wraps
    return {
        keys.EOS: model.generates or (keys.ADD_EOS in flags and not always),
        keys.BOS: keys.ADD_BOS in flags or always or model.turns.uses_bos,
        keys.SEP: always or (keys.ADD_SEP in flags and model.kind == "reranker"),
    }.get(key, False)


def _ids_out_of_range(model: ResolvedModel, view: View) -> Iterator[Fault]:
    metadata, size = model.metadata, len(model.vocabulary)
    for key in view.id_keys:
        token = metadata.integer(key)
        if token is None or token in model.vocabulary:
            continue
        if view.llama_vocab and metadata.values[key].type is not ValueType.UINT32:
            continue  # Its type is the finding.
        matters = not view.llama_vocab or _is_needed(model, key) or (key in keys.END_SLOTS and model.generates)
        summary = "the key is ignored" if view.llama_vocab else "the tokenizer will not load"
        evidence = f"{key} is {token}, but the {size:,} tokens have the ids 0 to {size - 1}"
        fault = Fault(ID_OUT_OF_RANGE, summary, evidence, _replaced(model, key), choose_token(key), topic=key)
        yield fault if matters else replace(fault, severity="warning")


def _aborting_flags(model: ResolvedModel, view: View, llama_vocab: LlamaVocab) -> Iterator[Fault]:
    always = llama_vocab.always_wraps
    pairs = [(keys.ADD_BOS, keys.BOS), (keys.ADD_SEP, keys.SEP) if always else (keys.ADD_EOS, keys.EOS)]
    if not always and model.kind == "reranker" and not model.needed.prompt:
        pairs.append((keys.ADD_SEP, keys.SEP))
    for flag, key in pairs if llama_vocab.tokenizer.wraps != "never" else ():
        if key in llama_vocab.ids or not (always or flag in llama_vocab.flags):
            continue
        end, cleared = model.prefix if key == keys.BOS else model.suffix, (set_flag(flag, False),)
        unwanted = (end.known and not end.tokens) or not candidates(model, key)
        after = model.view(view.name, cleared).llama_vocab
        edits = cleared if unwanted and not always and after and flag not in after.flags else refill(model, key)
        evidence = f"{key} names no token, but {'WordPiece always adds it' if always else f'{flag} is in force'}"
        yield Fault(FLAG_ABORTS, "the first input aborts the process", evidence, edits, choose_token(key), topic=key)


def _vocabulary_faults(model: ResolvedModel, differences: Differences) -> Iterator[tuple[str, tuple[Edit, ...]]]:
    metadata, vocabulary = model.metadata, model.vocabulary
    if twins := vocabulary.duplicate:
        wrong = differences.tokens("tokenizer.misspelled")
        yield (
            f"{vocabulary.describe_all(twins)} have the same text",
            array_edits.tokens(model, wrong) if wrong else (),
        )
    if keys.TOKEN_TYPES in metadata.values and len(vocabulary.types) < len(vocabulary):
        yield (
            f"{keys.TOKEN_TYPES} has {len(vocabulary.types):,} entries for {len(vocabulary):,} tokens",
            array_edits.types(model),
        )
    for name, texts in TOKENS_BY_MODEL_NAME.items():
        if name in metadata.text(keys.NAME).lower() and (lacking := [t for t in texts if vocabulary.find(t) is None]):
            yield f"{keys.NAME} says {name}, for which the loader needs the token {lacking[0]}", ()
