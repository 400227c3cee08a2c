"""The GGUF keys that name a token: which key can hold a further stop token, and which token a broken key means."""

from collections.abc import Iterable, Sequence

from endmark.checks.model import ResolvedModel
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import remove, set_token
from endmark.formats.gguf.metadata import Patch
from endmark.models.special_tokens import BOS_NAMES, MASK_NAMES, SEP_NAMES, UNKNOWN_NAMES

_NAMES = {keys.BOS: BOS_NAMES, keys.SEP: SEP_NAMES, keys.UNK: UNKNOWN_NAMES, keys.MASK: MASK_NAMES}
_ROLES = {keys.BOS: "bos", keys.EOS: "eos", keys.SEP: "sep", keys.UNK: "unk", keys.PAD: "pad", keys.MASK: "mask"}


def add_stops(model: ResolvedModel, tokens: Iterable[int], after: Sequence[Patch] = ()) -> tuple[Patch, ...] | None:
    """Patches that write each token to a free stop key and lose no other stop token. None if too few keys are free."""
    metadata, vocabulary = model.metadata.edited(after), model.vocabulary
    held = {key: metadata.token(key) for key in keys.STOP_KEYS}

    def has_named_token(key: str) -> bool:
        return bool(vocabulary.find_all(NEWEST.names_by_key[key]))

    def is_free(key: str) -> bool:
        earlier = [held[other] for other in keys.STOP_KEYS[: keys.STOP_KEYS.index(key)]]
        return held[key] is None or held[key] in earlier

    free = sorted(filter(is_free, (keys.EOT, keys.EOM)), key=lambda key: held[key] is not None)
    # A FIM key switches off the search for its name, and llama-server writes two of them into infill prompts.
    can_infill = has_named_token(keys.FIM_PRE) or keys.FIM_PRE in metadata.values
    fim_keys = (keys.FIM_PAD,) if can_infill else (keys.FIM_PAD, keys.FIM_SEP, keys.FIM_REP)
    free += [key for key in fim_keys if held[key] is None and not has_named_token(key)]
    pinned = list(filter(model.is_overridden, keys.STOP_KEYS))
    free = [key for key in free if key not in pinned]
    unplaced = [token for token in tokens if token not in held.values()]
    # Where the user has chosen a token's key with --set, `fix` writes that one.
    named = {model.stated.token(key): key for key in pinned}
    others = [token for token in unplaced if token not in named]
    if len(others) > len(free):
        return None
    chosen_keys = named | dict(zip(others, free, strict=False))
    return tuple(set_token(metadata, chosen_keys[token], token) for token in unplaced)


def candidates(model: ResolvedModel, key: str) -> list[int]:
    """The tokens that could be meant by `key`. Only a list of one is certain enough for a repair."""
    contract, matched, vocabulary = model.needed, model.matched_source, model.vocabulary
    role = _ROLES.get(key)
    eos = contract.suffix if contract.eos is None else (contract.eos,)
    needed = {keys.BOS: contract.prefix, keys.EOS: eos, keys.SEP: () if model.generates else contract.suffix}.get(
        key, ()
    )
    if len(needed) == 1:
        return list(needed)
    if role and matched and (token := matched.by_text(matched.source.tokens.text_of(role))) is not None:
        return [token]
    if key == keys.EOS:
        return end_of_text_tokens(model)
    names = () if key == keys.SEP and model.generates else _NAMES.get(key, ())
    special = list(filter(vocabulary.is_control, vocabulary.find_all(names)))
    if special or not model.always_adds_tokens:
        return special
    # WordPiece splits text at brackets, so such a token is special whatever its type. The converter may respell it.
    return vocabulary.find_all(start + name for name in names for start in ("", "▁"))


def end_of_text_tokens(model: ResolvedModel) -> list[int]:
    return list(filter(model.vocabulary.is_control, model.vocabulary.find_all(sorted(NEWEST.stop_names))))


def refill(model: ResolvedModel, key: str) -> tuple[Patch, ...]:
    """The patch that gives `key` its token, if only one token can be meant."""
    found = candidates(model, key)
    return (set_token(model.metadata, key, found[0]),) if len(found) == 1 else ()


def is_used(model: ResolvedModel, key: str) -> bool:
    """Whether any input or answer of this model has the token that `key` names."""
    flags, always = model.llama_vocab.flags if model.llama_vocab else frozenset(), model.always_adds_tokens
    return {
        keys.EOS: model.generates or (keys.ADD_EOS in flags and not always),
        keys.BOS: keys.ADD_BOS in flags or always or model.turns.uses_bos,
        keys.SEP: always or (keys.ADD_SEP in flags and model.kind == "reranker"),
    }.get(key, False)


def refill_or_remove(model: ResolvedModel, key: str) -> tuple[Patch, ...]:
    """For a key without a usable id."""
    return refill(model, key) if is_used(model, key) else (remove(key),)


def fill_to_load(model: ResolvedModel, key: str) -> tuple[Patch, ...]:
    """For a key that must name some token for the file to load, even if the model has no token for that role."""
    llama_vocab = model.llama_vocab
    if candidates(model, key) or llama_vocab is None:
        return refill(model, key)
    substitutes = []
    if key == keys.MASK:
        substitutes = _stated_or_meant(model, keys.UNK)  # No input gets the mask.
    elif key == keys.BOS and not llama_vocab.always_adds_tokens:
        # As in GPT-2, the EOS serves for both: where no input gets a BOS, or there is no other special token.
        special = list(filter(model.vocabulary.is_control, range(len(model.vocabulary))))
        substitutes = special if is_used(model, key) else _stated_or_meant(model, keys.EOS)
    return (set_token(model.metadata, key, substitutes[0]),) if len(substitutes) == 1 else ()


def _stated_or_meant(model: ResolvedModel, key: str) -> list[int]:
    return candidates(model, key) if (token := model.metadata.token(key)) is None else [token]
