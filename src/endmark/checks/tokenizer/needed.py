"""The tokenizer that a model needs: the user's, its source's, or as much as a well-known vocabulary tells."""

from dataclasses import replace

from endmark.checks.identified import IdentifiedModel
from endmark.contract.merges import unreachable
from endmark.contract.pre_tokenization import split_differences
from endmark.contract.tokenizer import BYTE_LEVEL, Mismatch, Tokenizer, mismatches
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.pre_tokenizers import DEFAULT, pre_tokenizers
from endmark.engines.llama_cpp.tokenization import pre_name, reads_pre
from endmark.errors import UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.text import excerpt


def lacks_pre(metadata: Metadata) -> bool:
    """Whether a BPE vocabulary has no `pre` that says how it splits."""
    name = pre_name(metadata)
    return reads_pre(metadata, NEWEST) and (name == DEFAULT or name not in pre_tokenizers(NEWEST))


def needed_tokenizer(
    model: IdentifiedModel, turn_tokens: frozenset[int], departure: Mismatch | None
) -> Tokenizer | None:
    """`turn_tokens` end or separate the turns, so they may be CONTROL tokens whatever the source calls them."""
    needed = replace(model.source.tokenizer, control_tokens=turn_tokens) if model.source else None
    if model.is_overridden(keys.PRE_TOKENIZER) and not model.is_hf_folder:
        return _splitting_as(needed, _chosen_pre(model.stated))
    known = model.known_vocabulary if needed or lacks_pre(model.metadata) else None
    if known is None:
        return needed
    if departure and follows_known_vocabulary(model):
        return _splitting_as(needed, pre_name(model.metadata))
    if needed and needed.ignores_merges and known.merges_reach_all:
        needed = replace(needed, ignores_merges=None)
    if (needed and needed.pre_tokenizer) or not lacks_pre(model.metadata):
        return needed
    return replace(needed or Tokenizer(), pre_tokenizer=pre_tokenizers(NEWEST)[known.pre].pre_tokenizer)


def source_tokenizer_mismatch(model: IdentifiedModel) -> Mismatch | None:
    """Where a source splits text unlike the well-known vocabulary whose tokens it has.

    transformers can drop a step of the pre-tokenizer when it saves, so such a source may be damaged. It may also be
    a related model that was trained otherwise. Where a GGUF agrees with its source, that is assumed.
    """
    source = model.source.tokenizer if model.source else None
    if not (source and source.pre_tokenizer and reads_pre(model.metadata, NEWEST)):
        return None
    own = [] if model.is_hf_folder else [pre_name(model.metadata)]
    if model.is_overridden(keys.PRE_TOKENIZER) or any(_reproduces(model, source, name) for name in own):
        return None
    if (known := model.known_vocabulary) is None or _reproduces(model, source, known.pre):
        return None
    # No `pre` reproduces a few healthy sources exactly, so a small departure is no sign of damage.
    is_near = any(_is_near(model, source, name) for name in (known.pre, *own))
    if is_near and not any(_reproduces(model, source, name) for name in pre_tokenizers(NEWEST)):
        return None
    row = pre_tokenizers(NEWEST)[known.pre]
    usual = Tokenizer(vocabulary=model.vocabulary, pre_tokenizer=row.pre_tokenizer, ignores_merges=row.ignores_merges)
    theirs = Tokenizer(pre_tokenizer=source.pre_tokenizer, ignores_merges=source.ignores_merges, merges=source.merges)
    return next(iter(mismatches(theirs, usual)), None)


def _is_near(model: IdentifiedModel, source: Tokenizer, name: str) -> bool:
    row = pre_tokenizers(NEWEST).get(name)
    if not (row and row.pre_tokenizer and source.pre_tokenizer):
        return False
    return not any(
        each.is_everyday for each in split_differences(source.pre_tokenizer, row.pre_tokenizer, model.vocabulary)
    )


def _reproduces(model: IdentifiedModel, source: Tokenizer, name: str) -> bool:
    row, vocabulary = pre_tokenizers(NEWEST).get(name), model.vocabulary
    if not (row and row.pre_tokenizer and source.pre_tokenizer) or split_differences(
        source.pre_tokenizer, row.pre_tokenizer, vocabulary
    ):
        return False
    if row.ignores_merges == bool(source.ignores_merges) or source.merges is None:
        return True
    known = model.known_vocabulary
    return bool(known and known.merges_reach_all) or not unreachable(source.merges, vocabulary)


def follows_known_vocabulary(model: IdentifiedModel) -> bool:
    """Whether the GGUF's own `pre` splits as its well-known vocabulary does."""
    names, known = pre_tokenizers(NEWEST), model.known_vocabulary
    own, other = names.get(pre_name(model.metadata)), names[known.pre] if known else None
    if lacks_pre(model.metadata) or not (own and own.pre_tokenizer and other and other.pre_tokenizer):
        return False
    return not split_differences(other.pre_tokenizer, own.pre_tokenizer, model.vocabulary)


def _splitting_as(needed: Tokenizer | None, name: str) -> Tokenizer:
    row = pre_tokenizers(NEWEST)[name]
    kind = BYTE_LEVEL if row.pre_tokenizer else None
    return replace(needed or Tokenizer(), kind=kind, pre_tokenizer=row.pre_tokenizer, ignores_merges=row.ignores_merges)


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
