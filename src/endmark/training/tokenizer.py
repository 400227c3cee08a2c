"""The tokenizer that counts a row's tokens: the source's own, or one that is built from a GGUF's vocabulary."""

from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from endmark.checks.model import ResolvedModel
from endmark.contract.pre_tokenization import runnable
from endmark.contract.tokenizer import BYTE_LEVEL, SENTENCEPIECE
from endmark.engines.registry import DEFAULT
from endmark.errors import ModelError
from endmark.formats.hf.files import read_text
from endmark.formats.hf.matching import has_same_ids
from endmark.text import excerpt


def counting_tokenizer(model: ResolvedModel) -> Tokenizer | None:
    """None for a vocabulary that `tokenizers` cannot run."""
    source = model.source if model.source and has_same_ids(model.source, model.vocabulary) else None
    document = source and read_text(source.files, source.folder + "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(document) if document else _from_vocabulary(model)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ModelError(f"the model's tokenizer cannot be loaded: {excerpt(str(error), 200)}") from error
    if tokenizer is not None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
    return tokenizer


def _from_vocabulary(model: ResolvedModel) -> Tokenizer | None:
    applied, vocabulary = model.view(DEFAULT).applied.tokenizer, model.vocabulary
    if applied is None or applied.kind not in (BYTE_LEVEL, SENTENCEPIECE):
        return None
    ids = {vocabulary.text(token): token for token in range(len(vocabulary))}
    if applied.merges is not None:
        pairs = (merge.decode(errors="replace").partition(" ") for merge in applied.merges)
        merges = [(left, right) for left, _, right in pairs]
    else:
        merges = _merges_by_score(ids, applied.scores or ())
    is_byte_level = applied.kind == BYTE_LEVEL
    merges = [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids]
    ignores_merges = bool(applied.ignores_merges)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=not is_byte_level, ignore_merges=ignores_merges))
    if is_byte_level:
        patterns = applied.pre_tokenizer.patterns if applied.pre_tokenizer else ()
        tokenizer.pre_tokenizer = runnable(patterns) if patterns else pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        prefix = [normalizers.Prepend("▁")] if applied.space_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    whole = {*vocabulary.matched_whole, *map(vocabulary.text, applied.control_tokens)}
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in whole if text])
    return tokenizer


def _merges_by_score(ids: dict[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that give the token with the highest score."""
    ranked = sorted((text for text in ids if ids[text] < len(scores)), key=lambda text: -scores[ids[text]])
    return [(text[:cut], text[cut:]) for text in ranked for cut in range(1, len(text)) if text[:cut] in ids]
