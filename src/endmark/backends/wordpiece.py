"""Rebuilds BERT's tokenizer from a GGUF's own vocabulary, for a model that is served without its source.

llama.cpp's WordPiece gives other ids for Korean, Hindi, decomposed accents, words of over 100 characters and, in
older builds, capitals.
"""

from collections.abc import Sequence

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.checks.model import ResolvedModel
from endmark.contract.tokenizer import WORDPIECE
from endmark.contract.tokenizer import Tokenizer as TokenizerBehaviour
from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.engines.registry import DEFAULT
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.models.special_tokens import WORDPIECE_UNKNOWN

_WORD_START, _CONTINUATION = "▁", "##"
_STEPS_OFF = {"clean_text": False, "handle_chinese_chars": False, "strip_accents": False, "lowercase": False}
# A fine-tune may put a few words of its own, in any spelling, into BERT's unused slots.
_STRAY_WORDS = 40


def wordpiece_tokenizer(resolved: ResolvedModel, parse_special: bool) -> HfTokenizer | None:
    """Returns None if the vocabulary is not WordPiece."""
    applied, vocabulary = resolved.view(DEFAULT).applied.tokenizer, resolved.vocabulary
    if applied is None or applied.kind != WORDPIECE:
        return None
    # Where no key names it, llama.cpp assumes the id that it has in BERT's English vocabulary.
    named = None if applied.names_unknown else vocabulary.find(WORDPIECE_UNKNOWN)
    unknown = applied.unknown if named is None else named
    if unknown is None or unknown not in vocabulary:
        return None
    pieces = _as_in_vocab_txt(vocabulary)
    types = list(map(vocabulary.type, range(len(pieces))))
    ordinary = [piece for piece, kind in zip(pieces, types, strict=True) if kind == TokenType.NORMAL]
    added = [piece for piece, kind in zip(pieces, types, strict=True) if kind == TokenType.USER_DEFINED]

    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=pieces[unknown]))
    tokenizer.normalizer = _normalizer(resolved.metadata, applied, ordinary)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_tokens([piece for piece in added if not piece.startswith(_CONTINUATION)])
    tokenizer.add_special_tokens([piece for token, piece in enumerate(pieces) if vocabulary.is_control(token)])
    return HfTokenizer(tokenizer, parse_special)


def _as_in_vocab_txt(vocabulary: Vocabulary) -> list[str]:
    """The converter writes `word` as `▁word` and `##ing` as `ing`, and leaves special tokens as they are."""

    def original(token: int) -> str:
        text = vocabulary.text(token)
        if vocabulary.is_control(token):
            return text
        return text[1:] if text.startswith(_WORD_START) and text != _WORD_START else _CONTINUATION + text

    return list(map(original, range(len(vocabulary))))


def _normalizer(metadata: Metadata, applied: TokenizerBehaviour, pieces: Sequence[str]) -> normalizers.BertNormalizer:
    """Follows the engine where a GGUF key sets lowercasing or accent stripping.

    Most GGUFs have no such key, and the engine's default is then wrong for a cased model. But a vocabulary is learnt
    from normalized text, so its words show which steps were applied.
    """
    words = [word for piece in pieces if (word := piece.removeprefix(_CONTINUATION)).isalpha()]

    def was_applied(step: str) -> bool:
        normalize = normalizers.BertNormalizer(**_STEPS_OFF | {step: True}).normalize_str
        return sum(normalize(word).strip() != word for word in words) <= _STRAY_WORDS

    lowercase, strip_accents = bool(applied.lowercases), applied.strips_accents
    if metadata.flag(keys.LOWERCASE) is None:
        lowercase = was_applied("lowercase")
        if metadata.flag(keys.STRIP_ACCENTS) is None:
            strip_accents = lowercase and was_applied("strip_accents")
    return normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=strip_accents, handle_chinese_chars=was_applied("handle_chinese_chars")
    )
