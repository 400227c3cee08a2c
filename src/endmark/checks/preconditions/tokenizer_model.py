"""`tokenizer.ggml.model`, the type of the tokenizer."""

from collections.abc import Iterator

from endmark.checks.findings import UPGRADE, Problem, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.unloadable import state_of, unloadable
from endmark.contract.compare import Comparison
from endmark.contract.tokenizer import BYTE_LEVEL, SENTENCEPIECE, Tokenizer
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.pre_tokenizers import SENTENCEPIECE_PRE, pre_tokenizers
from endmark.engines.llama_cpp.tokenization import MODEL_OF_KIND, SENTENCEPIECE_BY_MERGES, array_under, pre_name
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import changes, set_text
from endmark.formats.gguf.metadata import Patch
from endmark.text import excerpt

TOKENIZER_KIND = Rule("""tokenizer-kind: The engine runs another type of tokenizer than the source.
    The types are byte-level BPE, SentencePiece BPE, Unigram and WordPiece. The repair sets `tokenizer.ggml.model`, and
    then the keys that the new type needs.""")


def wrong_type(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    needed, applied = model.needed.tokenizer, comparison.applied.tokenizer
    if not (needed and applied):
        return
    state = f"{keys.TOKENIZER_MODEL} {state_of(model.metadata, keys.TOKENIZER_MODEL)}"
    evidence = f"{state}, so the engine runs {excerpt(str(applied.kind))}, and the source {needed.kind}"
    # Where this key is right already, `tokenizer.ggml.pre` is at fault.
    if comparison.of("tokenizer.kind") and (patches := changes(model.metadata, _patches(model))):
        yield Problem(TOKENIZER_KIND, "the model gets other ids than it was trained on", evidence, patches=patches)
    elif any(difference.aspect == "tokenizer.kind" for difference in comparison.tolerated):
        advice = "this cannot be fixed in GGUF metadata, because llama.cpp has no Unigram with byte fallback"
        yield warning(TOKENIZER_KIND, "some words are split into the wrong tokens", evidence, advice)


def unknown_type(model: ResolvedModel) -> Problem:
    state = state_of(model.metadata, keys.TOKENIZER_MODEL)
    if model.llama_vocab:
        return unloadable(keys.TOKENIZER_MODEL, f"{state}, which is newer than this build", advice=UPGRADE)
    return unloadable(
        keys.TOKENIZER_MODEL, f"{state}, and must name a tokenizer type that llama.cpp knows", _patches(model)
    )


def _patches(model: ResolvedModel) -> tuple[Patch, ...]:
    metadata, needed = model.metadata, model.needed.tokenizer or Tokenizer()
    wanted = needed.kind or (BYTE_LEVEL if model.known_vocabulary else None)
    if wanted not in MODEL_OF_KIND:
        return ()
    bpe = set_text(keys.TOKENIZER_MODEL, MODEL_OF_KIND[BYTE_LEVEL])
    if wanted == SENTENCEPIECE and array_under(metadata, keys.MERGES):
        # llama.cpp can run a SentencePiece vocabulary by merges too, and this file was converted for that.
        if (row := pre_tokenizers(NEWEST).get(pre_name(metadata))) and row.escapes_spaces:
            return (bpe,)
        if needed.space_prefix is False and model.needed.prefix:
            return (set_text(keys.TOKENIZER_MODEL, SENTENCEPIECE_BY_MERGES),)
        if needed.space_prefix is False:
            return bpe, set_text(keys.PRE_TOKENIZER, SENTENCEPIECE_PRE)
    return (set_text(keys.TOKENIZER_MODEL, MODEL_OF_KIND[wanted]),)
