"""Replays how a build of llama.cpp loads a vocabulary."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from endmark.contract.values import AppliedContract, Pair
from endmark.contract.vocabulary import TokenType
from endmark.engines.llama_cpp.builds import Build, TokenizerDefaults
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata


class LlamaVocab(NamedTuple):
    """llama.cpp's state once it has read a header."""

    build: Build
    tokenizer: TokenizerDefaults
    ids: Mapping[str, int]
    """The slots that are filled, by key: from the key, a default or a name."""
    flags: frozenset[str]
    """The `add_*` keys that are in force."""
    stop: frozenset[int]
    """The end-of-generation set."""
    by_name: frozenset[int]
    """Tokens found by their text, which llama.cpp treats as CONTROL whatever their type."""
    by_chance: frozenset[int]
    """Rivals for one slot. Hash order picks one, so none of them can be counted on."""
    suppressed: frozenset[int]

    @property
    def always_wraps(self) -> bool:
        """As WordPiece does, with its BOS and separator, whatever the flags say."""
        return self.tokenizer.wraps == "always"

    def slot(self, key: str, flag: str | None = None) -> tuple[int, ...]:
        return (self.ids[key],) if key in self.ids and (flag is None or flag in self.flags) else ()


def load(metadata: Metadata, build: Build) -> LlamaVocab | None:
    """None if the build does not know the file's tokenizer."""
    model = metadata.text(keys.TOKENIZER_MODEL)
    tokenizer = build.tokenizers.get(model)
    if tokenizer is None:
        return None
    vocabulary = metadata.vocabulary
    pre = "gemma4" if model == "gemma4" else metadata.text(keys.PRE_TOKENIZER) if tokenizer.is_bpe else ""
    ids = {key: token for key, token in tokenizer.ids.items() if token in vocabulary}
    if pre in build.pre_without_bos:
        ids.pop(keys.BOS, None)
    ids |= {key: token for key in keys.ID_SLOTS if (token := metadata.token(key)) is not None}

    named = set(vocabulary.find_all([*build.stop_names, *build.stop_names_by_pre.get(pre, ())]))
    certain = named | {ids[key] for key in keys.STOP_SLOTS if key in ids}
    by_name, rivals = set(named), set[int]()
    for key, names in build.slot_names.items():
        if key not in ids and (found := vocabulary.find_all(names)):
            ids[key] = max(found)
            by_name.add(ids[key])
            rivals.update(found if len(found) > 1 and key in keys.STOP_SLOTS else ())
    stop = named | {ids[key] for key in keys.STOP_SLOTS if key in ids}
    return LlamaVocab(
        build=build,
        tokenizer=tokenizer,
        ids=ids,
        flags=_flags(metadata, build, tokenizer, pre),
        stop=frozenset(stop - _spared(metadata, build, stop)),
        by_name=frozenset(by_name),
        by_chance=frozenset(rivals - certain),
        suppressed=frozenset(metadata.integers(keys.SUPPRESS) if build.reads_suppress else ()),
    )


def _flags(metadata: Metadata, build: Build, tokenizer: TokenizerDefaults, pre: str) -> frozenset[str]:
    defaults = tokenizer.flags | {build.flags_by_pre.get(pre)}
    stated = {key: metadata.flag(key) for key in keys.FLAGS}
    flags = {key for key, flag in stated.items() if (key in defaults if flag is None else flag)}
    return frozenset(flags | {keys.ADD_BOS} if pre in build.pre_forcing_bos else flags)


def _spared(metadata: Metadata, build: Build, stop: set[int]) -> set[int]:
    """The two removals, which beat the keys."""
    vocabulary = metadata.vocabulary

    def stops(*names: str) -> bool:
        return not stop.isdisjoint(vocabulary.find_all(names))

    spared = []
    if build.spares_harmony_end and stops("<|call|>", "<|calls|>") and stops("<|return|>", "<|flush|>"):
        spared.append("<|end|>")
    if stops(*build.spares_s_beside) or vocabulary.find_all(build.spares_s_with):
        spared.append("</s>")
    return set(vocabulary.find_all(spared))


def applied_contract(metadata: Metadata, llama_vocab: LlamaVocab) -> AppliedContract:
    wraps = llama_vocab.tokenizer.wraps
    if wraps == "by flags":
        prefix, suffix = llama_vocab.slot(keys.BOS, keys.ADD_BOS), llama_vocab.slot(keys.EOS, keys.ADD_EOS)
    else:
        prefix, suffix = (llama_vocab.slot(keys.BOS), llama_vocab.slot(keys.SEP)) if wraps == "always" else ((), ())
    prompt = metadata.text(keys.RERANK_PROMPT) if llama_vocab.build.reads_pair_keys else ""
    dense = sum(name.startswith("dense_") and name.endswith(".weight") for name in metadata.tensors)
    return AppliedContract(
        prefix=prefix,
        suffix=suffix,
        pair=None if prompt else _pair(llama_vocab),
        stop=tuple(sorted(llama_vocab.stop - llama_vocab.suppressed)),
        eos=llama_vocab.ids.get(keys.EOS),
        pooling=metadata.pooling,
        prompt=prompt or None,
        by_chance=llama_vocab.by_chance,
        chat_adds=prefix,
        chat_strips=prefix,
        splits=lambda token: metadata.vocabulary.type(token) == TokenType.NORMAL and token not in llama_vocab.by_name,
        dense_layers=dense if metadata.tensors else None,
    )


def _pair(llama_vocab: LlamaVocab) -> Pair:
    """llama-server's `format_prompt_rerank`, which obeys the flags even for WordPiece."""

    def added(key: str, flag: str) -> tuple[int, ...]:
        return llama_vocab.slot(key, flag if llama_vocab.build.reads_pair_keys else None)

    end = added(keys.EOS if keys.EOS in llama_vocab.ids else keys.SEP, keys.ADD_EOS)
    layout: list[int | Literal["A", "B"]] = [*added(keys.BOS, keys.ADD_BOS), "A", *end]
    layout += [*added(keys.SEP, keys.ADD_SEP), "B", *end]
    return tuple(layout)
