"""`tokenizer.ggml.model`. It is repaired first, because it decides which other keys are needed."""

from collections.abc import Iterator

from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.tokenizer_keys import state_of, unloadable
from endmark.checks.rule import Fault, Rule, warning
from endmark.contract.compare import Differences, slight_mismatches
from endmark.contract.tokenizer import BYTE_LEVEL, SENTENCEPIECE, Tokenizer
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.pre_tokenizers import pre_tokenizers
from endmark.engines.llama_cpp.tokenization import MODEL_OF_KIND, SENTENCEPIECE_BY_MERGES, items, pre_name
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import changes, set_text
from endmark.formats.gguf.metadata import Edit
from endmark.text import excerpt

TOKENIZER_KIND = Rule("""tokenizer-kind: The engine runs another kind of tokenizer than the source.
    The kinds are byte-level BPE, SentencePiece BPE, Unigram and WordPiece. The repair sets `tokenizer.ggml.model`,
    and then whatever that kind needs.""")

_SENTENCEPIECE_PRE = "sarvam-moe"


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    needed, applied = model.needed.tokenizer, view.applied.tokenizer
    if not (view.llama_vocab and needed and applied):
        return
    state = f"{keys.TOKENIZER_MODEL} {state_of(model, keys.TOKENIZER_MODEL)}"
    evidence = f"{state}, so the engine runs {excerpt(str(applied.kind))}, and the source {needed.kind}"
    # Where this key is right already, `pre` is at fault.
    if differences.of("tokenizer.kind") and (edits := changes(model.metadata, _edits(model))):
        yield Fault(TOKENIZER_KIND, "the model gets other ids than it was trained on", evidence, edits)
    elif any(found.aspect == "kind" for found in slight_mismatches(model.needed, view.applied)):
        cure = "no key cures it, as llama.cpp has no Unigram that falls back on bytes"
        yield warning(TOKENIZER_KIND, "some words are split into other pieces than in training", evidence, cure)


def check_refused(model: ResolvedModel) -> Iterator[Fault]:
    """For a build that does not know the kind of tokenizer."""
    if model.facts.llama_vocab:
        cause = f"{state_of(model, keys.TOKENIZER_MODEL)}, which came after this build"
        yield unloadable(keys.TOKENIZER_MODEL, cause, (), "use a newer llama.cpp")
    else:
        cause = f"{state_of(model, keys.TOKENIZER_MODEL)}, and must name a kind of tokenizer that llama.cpp knows"
        yield unloadable(keys.TOKENIZER_MODEL, cause, _edits(model))


def _edits(model: ResolvedModel) -> tuple[Edit, ...]:
    metadata, needed, known = model.metadata, model.needed.tokenizer or Tokenizer(), model.facts.known_vocabulary
    wanted = needed.kind or (BYTE_LEVEL if known else None)
    if wanted not in MODEL_OF_KIND:
        return ()
    bpe = set_text(keys.TOKENIZER_MODEL, MODEL_OF_KIND[BYTE_LEVEL])
    if wanted == SENTENCEPIECE and items(metadata, keys.MERGES):
        # Such a vocabulary can go by its merges too, and this one did.
        if (row := pre_tokenizers(NEWEST).get(pre_name(metadata))) and row.escapes_spaces:
            return (bpe,)
        if needed.space_prefix is False and model.needed.prefix:
            return (set_text(keys.TOKENIZER_MODEL, SENTENCEPIECE_BY_MERGES),)
        if needed.space_prefix is False:
            return bpe, set_text(keys.PRE_TOKENIZER, _SENTENCEPIECE_PRE)
    return (set_text(keys.TOKENIZER_MODEL, MODEL_OF_KIND[wanted]),)
