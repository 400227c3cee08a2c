"""Replays how a build of llama.cpp loads a vocabulary."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from endmark.contract.values import Ids, Pair
from endmark.engines.llama_cpp.builds import Build, TokenizerDefaults
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata


class LlamaVocab(NamedTuple):
    """The state of llama.cpp's `llama_vocab` once it has read a header."""

    build: Build
    tokenizer: TokenizerDefaults
    ids: Mapping[str, int]
    """The id of each special token, by its key. It comes from the key, a default or a search by name."""
    flags: frozenset[str]
    """The `add_*` keys that are in force."""
    stop: frozenset[int]
    """The end-of-generation set."""
    by_name: frozenset[int]
    """Tokens found by their text, which llama.cpp treats as CONTROL whatever their type."""
    by_chance: frozenset[int]
    """Tokens whose names fit the same key. Hash order picks one, so none of them can be counted on."""
    suppressed: frozenset[int]

    @property
    def always_adds_tokens(self) -> bool:
        """Whether it adds BOS and SEP whatever the flags say, as it does for WordPiece."""
        return self.tokenizer.adds_tokens == "always"

    def id_of(self, key: str, flag: str | None = None) -> tuple[int, ...]:
        return (self.ids[key],) if key in self.ids and (flag is None or flag in self.flags) else ()

    @property
    def prefix(self) -> Ids:
        return self._added(keys.BOS, keys.ADD_BOS)

    @property
    def suffix(self) -> Ids:
        return self._added(keys.SEP if self.always_adds_tokens else keys.EOS, keys.ADD_EOS)

    def _added(self, key: str, flag: str) -> Ids:
        return (
            () if self.tokenizer.adds_tokens == "never" else self.id_of(key, None if self.always_adds_tokens else flag)
        )

    @property
    def pair(self) -> Pair:
        """llama-server's `format_prompt_rerank`, which obeys the flags even for WordPiece."""

        def added(key: str, flag: str) -> Ids:
            return self.id_of(key, flag if self.build.reads_pair_keys else None)

        end = added(keys.EOS if keys.EOS in self.ids else keys.SEP, keys.ADD_EOS)
        layout: list[int | Literal["A", "B"]] = [*added(keys.BOS, keys.ADD_BOS), "A", *end]
        layout += [*added(keys.SEP, keys.ADD_SEP), "B", *end]
        return tuple(layout)


def load_vocab(metadata: Metadata, build: Build) -> LlamaVocab | None:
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
    ids |= {key: token for key in keys.ID_KEYS if (token := metadata.token(key)) is not None}

    named = set(vocabulary.find_all([*build.stop_names, *build.stop_names_by_pre.get(pre, ())]))
    certain = named | {ids[key] for key in keys.STOP_KEYS if key in ids}
    by_name, rivals = set(named), set[int]()
    for key, names in build.names_by_key.items():
        if key not in ids and (found := vocabulary.find_all(names)):
            ids[key] = max(found)
            by_name.add(ids[key])
            rivals.update(found if len(found) > 1 and key in keys.STOP_KEYS else ())
    stop = named | {ids[key] for key in keys.STOP_KEYS if key in ids}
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
    """The tokens that llama.cpp takes out of its stop set again, even if a key names them."""
    vocabulary = metadata.vocabulary

    def stops(*names: str) -> bool:
        return not stop.isdisjoint(vocabulary.find_all(names))

    spared = []
    if build.spares_harmony_end and stops("<|call|>", "<|calls|>") and stops("<|return|>", "<|flush|>"):
        spared.append("<|end|>")
    if stops(*build.spares_s_beside) or vocabulary.find_all(build.spares_s_with):
        spared.append("</s>")
    return set(vocabulary.find_all(spared))
