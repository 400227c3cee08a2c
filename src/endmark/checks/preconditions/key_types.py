"""Header keys that are stored with another type than the engine's schema demands."""

from array import array
from collections.abc import Iterator

from endmark.advice import Advice
from endmark.checks.findings import CONVERT_AGAIN, RESTORE, WILL_NOT_LOAD, Problem, Rule, set_key
from endmark.checks.model import ResolvedModel
from endmark.checks.pooling import TOKENIZER_ATTENTION
from endmark.checks.preconditions.unloadable import TOKENIZER_UNLOADABLE
from endmark.checks.token_keys import add_stops, refill_or_remove
from endmark.checks.tokenizer import restoring
from endmark.contract.tokenizer import WORDPIECE
from endmark.engines.llama_cpp.tokenization import MODEL_OF_KIND, KeyType, is_encoder, key_schema, reads_pre
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import remove, set_flag, set_integers, set_pooling, set_token
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.values import Value, ValueType, uint32
from endmark.text import excerpt

KEY_TYPE = Rule("""key-type: A key is stored with the wrong type.
    llama.cpp loads token ids and `pooling_type` only as UINT32, flags only as BOOL, and token types only as INT32. The
    repair stores the same value with the right type.""")
_Patches = tuple[Patch, ...]


def wrong_types(model: ResolvedModel, vocab: LlamaVocab, checks_tokenizer: bool) -> Iterator[Problem]:
    metadata = model.metadata
    for key, wanted in key_schema(metadata, vocab).items():
        if (value := metadata.values.get(key)) is None or wanted.accepts(value):
            continue
        rule, patches, advice = _repair(model, vocab, key, wanted)
        has_own_rule = key == keys.PRE_TOKENIZER and reads_pre(metadata, vocab.build)
        if not has_own_rule and (checks_tokenizer or rule is not TOKENIZER_UNLOADABLE):
            evidence = f"{excerpt(key)} is stored as {value.type_name}, but must be {wanted}"
            explains = ("pooling.attention",) if rule is TOKENIZER_ATTENTION else ()
            yield Problem(rule, WILL_NOT_LOAD, evidence, advice, patches=patches, explains=explains, topic=key)


def _repair(model: ResolvedModel, vocab: LlamaVocab, key: str, wanted: KeyType) -> tuple[Rule, _Patches, str]:
    """The rule, the patches, and the advice if there are none."""
    metadata = model.metadata
    set_it = Advice("give the value yourself: ", set_key(f"{excerpt(key.rpartition('.')[2])}=VALUE"))
    if key in keys.ID_KEYS:
        return KEY_TYPE, _token_id(model, key), set_it
    if key in keys.FLAGS:
        # If the key is removed, the rules for BOS and EOS then write what the source says.
        flag = metadata.flag(key)
        return KEY_TYPE, (set_flag(key, flag),) if flag is not None else (remove(key),) if model.source else (), set_it
    if key == metadata.pooling_key:
        mode = "none" if list(metadata.integers(key)) == [0] else metadata.pooling or metadata.text(key).lower()
        return KEY_TYPE, (set_pooling(metadata, mode),) if mode in keys.POOLING_NAMES else (), set_it
    if key in (keys.TOKEN_TYPES, keys.SUPPRESS):
        return (
            KEY_TYPE,
            _as_int32(model, key) or (restoring.types(model) if key == keys.TOKEN_TYPES else ()),
            CONVERT_AGAIN,
        )
    if key == metadata.key(keys.CAUSAL):
        causal = False if model.needed.get("pooling.attention") or is_encoder(metadata) else metadata.flag(key)
        return TOKENIZER_ATTENTION, () if causal is None else (set_flag(key, causal),), "name the source with --source"
    restorers = {keys.MERGES: restoring.merges, keys.CHARSMAP: restoring.charsmap, keys.SEGMENT_COUNT: segment_count}
    if key in restorers:
        return TOKENIZER_UNLOADABLE, restorers[key](model), RESTORE
    return TOKENIZER_UNLOADABLE, scores(model, vocab) if key == keys.SCORES else _setting(model, key, wanted), RESTORE


def _token_id(model: ResolvedModel, key: str) -> _Patches:
    metadata, numbers = model.metadata, model.metadata.integers(key)
    token = metadata.token(key) if numbers else model.vocabulary.find(metadata.text(key))
    if token is None:
        return refill_or_remove(model, key)
    # If the key held a list of stop tokens, the others go into further keys.
    first, further = (set_token(metadata, key, token),), set(numbers[1:]) if key in keys.EOS_KEYS else set()
    others = add_stops(model, [token for token in model.needed.stop if token in further], first)
    return () if others is None else first + others


def _as_int32(model: ResolvedModel, key: str) -> _Patches:
    numbers, is_array = model.metadata.integers(key), model.metadata.values[key].item_type is not None
    fits = numbers and -(1 << 31) <= min(numbers) <= max(numbers) < 1 << 31
    return (set_integers(key, numbers, "as INT32"),) if fits and is_array else ()


def _setting(model: ResolvedModel, key: str, wanted: KeyType) -> _Patches:
    """A key whose value cannot be understood is removed, if it is unused or the source can then supply it."""
    if wanted.type is ValueType.BOOL and (flag := model.metadata.flag(key)) is not None:
        return (set_flag(key, flag),)
    if wanted.type is ValueType.UINT32 and (token := model.metadata.token(key)) is not None:
        return (Patch(key, uint32(token), f"{key} = {token}"),)
    source_says = model.needed.tokenizer is not None and model.needed.tokenizer.kind is not None
    return (remove(key),) if source_says or key == keys.PRE_TOKENIZER else ()


def scores(model: ResolvedModel, vocab: LlamaVocab) -> _Patches:
    """For scores that the engine refuses."""
    if vocab.tokenizer.is_bpe or model.metadata.text(keys.TOKENIZER_MODEL) == MODEL_OF_KIND[WORDPIECE]:
        return (remove(keys.SCORES),)  # These tokenizers do not use them.
    value = model.metadata.values[keys.SCORES]
    if value.item_type not in (ValueType.FLOAT64, ValueType.INT64) or len(value.data) < len(model.vocabulary):
        return restoring.scores(model)
    floats = Value(ValueType.ARRAY, array("f", list(value.data)), ValueType.FLOAT32)
    return (Patch(keys.SCORES, floats, f"{keys.SCORES} as FLOAT32"),)


def segment_rows(model: ResolvedModel) -> int | None:
    table = model.metadata.tensors.get(keys.SEGMENT_EMBEDDINGS)
    return (*table.shape, 1, 1)[1] if table and model.metadata.is_whole_model else None


def segment_count(model: ResolvedModel) -> _Patches:
    """For a `token_type_count` that the engine refuses."""
    key, in_source = keys.SEGMENT_COUNT, model.source.sizes.get("type_vocab_size", 0) if model.source else 0
    if 0 < (count := segment_rows(model) or model.metadata.integer(key) or in_source) < 1 << 32:
        return (Patch(key, uint32(count), f"{key} = {count}"),)
    return () if is_encoder(model.metadata) else (remove(key),)
