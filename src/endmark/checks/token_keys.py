"""Chooses the key that should hold a token, and the token that a broken key should hold."""

from collections.abc import Iterable, Sequence

from endmark.checks.model import ResolvedModel
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_token
from endmark.formats.gguf.metadata import Edit

BOS_NAMES = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>", "[CLS]")
_NAMES = {
    keys.BOS: BOS_NAMES,
    keys.SEP: ("[SEP]", "</s>"),
    keys.UNK: ("[UNK]", "<unk>"),
    keys.MASK: ("[MASK]", "<mask>"),
}
_ROLES = {keys.BOS: "bos", keys.EOS: "eos", keys.SEP: "sep", keys.UNK: "unk", keys.PAD: "pad", keys.MASK: "mask"}


def add_stops(model: ResolvedModel, tokens: Iterable[int], after: Sequence[Edit] = ()) -> tuple[Edit, ...] | None:
    """Edits that put each token in a stop slot and lose no other stop, or None if there is no room."""
    metadata, vocabulary = model.metadata.edited(after), model.vocabulary
    held = {key: metadata.token(key) for key in keys.STOP_SLOTS}

    def has_named_token(slot: str) -> bool:
        return bool(vocabulary.find_all(NEWEST.slot_names[slot]))

    def is_spare(slot: str) -> bool:
        earlier = [held[key] for key in keys.STOP_SLOTS[: keys.STOP_SLOTS.index(slot)]]
        return held[slot] is None or held[slot] in earlier

    spare = sorted(filter(is_spare, (keys.EOT, keys.EOM)), key=lambda slot: held[slot] is not None)
    # A FIM key switches off the search for its name, and llama-server writes two of them into infill prompts.
    can_infill = has_named_token(keys.FIM_PRE) or keys.FIM_PRE in metadata.values
    fim_slots = (keys.FIM_PAD,) if can_infill else (keys.FIM_PAD, keys.FIM_SEP, keys.FIM_REP)
    spare += [slot for slot in fim_slots if held[slot] is None and not has_named_token(slot)]
    pinned = list(filter(model.facts.is_overridden, keys.STOP_SLOTS))
    spare = [slot for slot in spare if slot not in pinned]
    homeless = [token for token in tokens if token not in held.values()]
    # Where the user has named a token's slot, `fix` writes that one.
    named = {model.facts.stated.token(key): key for key in pinned}
    others = [token for token in homeless if token not in named]
    if len(others) > len(spare):
        return None
    slots = named | dict(zip(others, spare, strict=False))
    return tuple(set_token(metadata, slots[token], token) for token in homeless)


def candidates(model: ResolvedModel, key: str) -> list[int]:
    """The tokens that could be meant by `key`. Only a list of one is certain enough for a repair."""
    contract, matched, vocabulary = model.needed, model.facts.source, model.vocabulary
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
        return end_tokens(model)
    names = () if key == keys.SEP and model.generates else _NAMES.get(key, ())
    special = list(filter(vocabulary.is_control, vocabulary.find_all(names)))
    if special or not (model.facts.llama_vocab and model.facts.llama_vocab.always_wraps):
        return special
    # WordPiece splits text at brackets, so such a token is special whatever its type. The converter may respell it.
    return vocabulary.find_all(start + name for name in names for start in ("", "▁"))


def end_tokens(model: ResolvedModel) -> list[int]:
    return list(filter(model.vocabulary.is_control, model.vocabulary.find_all(sorted(NEWEST.stop_names))))


def refill(model: ResolvedModel, key: str) -> tuple[Edit, ...]:
    """The edit that gives `key` its token, where there is no doubt which."""
    found = candidates(model, key)
    return (set_token(model.metadata, key, found[0]),) if len(found) == 1 else ()


def fill_to_load(model: ResolvedModel, key: str) -> tuple[Edit, ...]:
    """For a key that must name some token for the file to load, even if the model has no token for that role."""
    llama_vocab = model.facts.llama_vocab
    if candidates(model, key) or llama_vocab is None:
        return refill(model, key)
    stand_ins = []
    if key == keys.MASK:
        stand_ins = _stated_or_meant(model, keys.UNK)  # No input gets the mask.
    elif key == keys.BOS and not llama_vocab.always_wraps:
        # As in GPT-2, the EOS serves for both: where no input gets a BOS, or there is no other special token.
        is_used = keys.ADD_BOS in llama_vocab.flags or model.turns.uses_bos
        special = list(filter(model.vocabulary.is_control, range(len(model.vocabulary))))
        stand_ins = special if is_used else _stated_or_meant(model, keys.EOS)
    return (set_token(model.metadata, key, stand_ins[0]),) if len(stand_ins) == 1 else ()


def _stated_or_meant(model: ResolvedModel, key: str) -> list[int]:
    return candidates(model, key) if (token := model.metadata.token(key)) is None else [token]
