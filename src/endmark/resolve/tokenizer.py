"""The tokenizer that a model needs: the user's, its source's, or as much as a well-known vocabulary tells."""

from dataclasses import replace

from endmark.contract.merging import unreachable
from endmark.contract.splitting import partings
from endmark.contract.tokenizer import BYTE_LEVEL, Mismatch, Tokenizer, mismatches
from endmark.errors import UsageError
from endmark.profiles.builds import NEWEST
from endmark.profiles.pre_tokenizers import DEFAULT, pre_tokenizers
from endmark.profiles.tokenizing import pre_name, reads_pre
from endmark.read.gguf import keys
from endmark.read.gguf.metadata import Metadata
from endmark.resolve.facts import Facts
from endmark.text import excerpt


def lacks_pre(metadata: Metadata) -> bool:
    """Whether a BPE vocabulary has no `pre` that says how it splits."""
    name = pre_name(metadata)
    return reads_pre(metadata, NEWEST) and (name == DEFAULT or name not in pre_tokenizers(NEWEST))


def resolve_tokenizer(facts: Facts, markers: frozenset[int], departure: Mismatch | None) -> Tokenizer | None:
    """`markers` end or part the turns, so they may be hidden from replies whatever the source calls them."""
    needed = replace(facts.source.source.tokenizer, markers=markers) if facts.source else None
    if facts.is_overridden(keys.PRE_TOKENIZER) and not facts.predicted:
        return _splitting_as(needed, _chosen_pre(facts.stated))
    known = facts.known_vocabulary if needed or lacks_pre(facts.metadata) else None
    if known is None:
        return needed
    if departure and follows_known_vocabulary(facts):
        return _splitting_as(needed, pre_name(facts.metadata))
    if needed and needed.ignores_merges and known.merges_reach_all:
        needed = replace(needed, ignores_merges=None)
    if (needed and needed.splitter) or not lacks_pre(facts.metadata):
        return needed
    return replace(needed or Tokenizer(), splitter=pre_tokenizers(NEWEST)[known.pre].splitter)


def source_departure(facts: Facts) -> Mismatch | None:
    """Where a GGUF's source splits text unlike the well-known vocabulary whose tokens it has.

    transformers can drop a step of the pre-tokenizer when it saves, so such a source may be damaged. It may also be
    a relative that was trained otherwise, as it is taken to be where the GGUF agrees with it.
    """
    source = facts.source.source.tokenizer if facts.source and not facts.predicted else None
    if not (source and source.splitter and reads_pre(facts.metadata, NEWEST)):
        return None
    if facts.is_overridden(keys.PRE_TOKENIZER) or _reproduces(facts, source, pre_name(facts.metadata)):
        return None
    if (known := facts.known_vocabulary) is None or _reproduces(facts, source, known.pre):
        return None
    # llama.cpp follows a few sources only nearly, under any name. That says nothing against them.
    is_near = any(_is_near(facts, source, name) for name in (known.pre, pre_name(facts.metadata)))
    if is_near and not any(_reproduces(facts, source, name) for name in pre_tokenizers(NEWEST)):
        return None
    row = pre_tokenizers(NEWEST)[known.pre]
    usual = Tokenizer(vocabulary=facts.metadata.vocabulary, splitter=row.splitter, ignores_merges=row.ignores_merges)
    theirs = Tokenizer(splitter=source.splitter, ignores_merges=source.ignores_merges, merges=source.merges)
    return next(iter(mismatches(theirs, usual)), None)


def _is_near(facts: Facts, source: Tokenizer, name: str) -> bool:
    row = pre_tokenizers(NEWEST).get(name)
    if not (row and row.splitter and source.splitter):
        return False
    return not any(each.is_everyday for each in partings(source.splitter, row.splitter, facts.metadata.vocabulary))


def _reproduces(facts: Facts, source: Tokenizer, name: str) -> bool:
    row, vocabulary = pre_tokenizers(NEWEST).get(name), facts.metadata.vocabulary
    if not (row and row.splitter and source.splitter) or partings(source.splitter, row.splitter, vocabulary):
        return False
    if row.ignores_merges == bool(source.ignores_merges) or source.merges is None:
        return True
    known = facts.known_vocabulary
    return bool(known and known.merges_reach_all) or not unreachable(source.merges, vocabulary)


def follows_known_vocabulary(facts: Facts) -> bool:
    """Whether the GGUF's own `pre` splits as its well-known vocabulary does."""
    names, known = pre_tokenizers(NEWEST), facts.known_vocabulary
    own, other = names.get(pre_name(facts.metadata)), names[known.pre] if known else None
    if lacks_pre(facts.metadata) or not (own and own.splitter and other and other.splitter):
        return False
    return not partings(other.splitter, own.splitter, facts.metadata.vocabulary)


def _splitting_as(needed: Tokenizer | None, name: str) -> Tokenizer:
    row = pre_tokenizers(NEWEST)[name]
    kind = BYTE_LEVEL if row.splitter else None
    return replace(needed or Tokenizer(), kind=kind, splitter=row.splitter, ignores_merges=row.ignores_merges)


def _chosen_pre(stated: Metadata) -> str:
    """A mistyped name would keep the file from loading."""
    name, names = pre_name(stated), pre_tokenizers(NEWEST)
    if not reads_pre(stated, NEWEST):
        model = excerpt(stated.text(keys.TOKENIZER_MODEL))
        raise UsageError(f'--set pre: llama.cpp reads it only for a BPE tokenizer, and this one is "{model}"')
    if name == DEFAULT:
        raise UsageError("--set pre: default is llama.cpp's fallback for a missing name; give the model's own")
    if name not in names:
        from difflib import get_close_matches

        close = get_close_matches(name[:80].lower(), names.keys() - {DEFAULT}) or ["llama-bpe", "qwen2", "gpt-2"]
        raise UsageError(f"--set pre: llama.cpp has no pre-tokenizer called {excerpt(name)}; try {' or '.join(close)}")
    return name
