"""Runs a GGUF's own vocabulary in the `tokenizers` library, for a backend that has no tokenizer."""

import re
from collections.abc import Iterable
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers

from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.backends.wordpiece import wordpiece_tokenizer
from endmark.checks.model import ResolvedModel
from endmark.contract.pre_tokenization import BYTE_OF, runnable
from endmark.contract.tokenizer import BYTE_LEVEL, SENTENCEPIECE, UNIGRAM, WORDPIECE
from endmark.contract.tokenizer import Tokenizer as TokenizerBehaviour
from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.engines.registry import DEFAULT

_SPACE = "▁"
# `tokenizers` lets Unigram match any token, so a special token gets a score that every other way beats.
_NEVER_MATCHED = -1e6


def gguf_tokenizer(resolved: ResolvedModel, parse_special: bool) -> HfTokenizer | None:
    """Returns None for a kind other than those of BERT, RoBERTa and XLM-R, and for one that cannot be loaded."""
    applied, vocabulary = resolved.view(DEFAULT).applied.tokenizer, resolved.vocabulary
    if applied is None or applied.kind not in (WORDPIECE, UNIGRAM, BYTE_LEVEL) or vocabulary.duplicate:
        return None
    if applied.kind == WORDPIECE:
        return wordpiece_tokenizer(resolved, parse_special)
    try:
        tokenizer = (_unigram if applied.kind == UNIGRAM else _byte_level)(applied, vocabulary)
    except Exception:  # tokenizers raises nothing narrower.
        return None
    if tokenizer is None:
        return None
    whole = vocabulary.matched_whole.items()
    tokenizer.add_tokens(
        [AddedToken(text, normalized=False, special=vocabulary.is_control(token)) for text, token in whole]
    )
    return HfTokenizer(tokenizer, parse_special)


def _unigram(applied: TokenizerBehaviour, vocabulary: Vocabulary) -> Tokenizer | None:
    if applied.scores is None or applied.unknown is None:
        return None
    pieces = [
        (vocabulary.text(token), _NEVER_MATCHED if vocabulary.is_control(token) else applied.scores[token])
        for token in range(len(vocabulary))
    ]
    tokenizer = Tokenizer(models.Unigram(pieces, applied.unknown))
    steps: list[normalizers.Normalizer] = [normalizers.NFC()] if applied.composes else []
    if applied.charsmap:
        steps.append(normalizers.Precompiled(applied.charsmap))
    if applied.squeezes_spaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    if applied.space_prefix:
        steps.append(normalizers.Prepend(" "))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    return tokenizer


def _byte_level(applied: TokenizerBehaviour, vocabulary: Vocabulary) -> Tokenizer | None:
    if not (applied.merges and applied.pre_tokenizer) or applied.space_prefix:
        return None
    ids = {vocabulary.text(token): token for token in range(len(vocabulary))}
    merges = [merge.decode().partition(" ")[::2] for merge in applied.merges]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=bool(applied.ignores_merges)))
    tokenizer.pre_tokenizer = runnable(applied.pre_tokenizer.patterns)
    return tokenizer


def token_bytes(resolved: ResolvedModel, tokens: Iterable[int]) -> list[bytes]:
    """Returns what llama.cpp prints for each token, special ones included."""
    applied, vocabulary = resolved.view(DEFAULT).applied.tokenizer, resolved.vocabulary
    is_byte_level = applied is not None and applied.kind not in (WORDPIECE, UNIGRAM, SENTENCEPIECE)

    def printed(token: int) -> bytes:
        kind, text = vocabulary.type(token), vocabulary.text(token)
        if kind == TokenType.BYTE and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return bytes.fromhex(text[3:5])
        if kind != TokenType.NORMAL:
            return text.encode() if text in vocabulary.matched_whole else b""
        if is_byte_level:
            return b"".join(bytes([BYTE_OF[each]]) if each in BYTE_OF else each.encode() for each in text)
        return text.replace(_SPACE, " ").encode()

    return list(map(cache(printed), tokens))
