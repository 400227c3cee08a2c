"""Where two vocabularies differ in a token's text, or in a type that changes what the token does."""

import re
from collections import defaultdict
from itertools import compress, count
from operator import ne
from typing import Literal, TypeAlias

from endmark.contract.vocabulary import TokenType, Vocabulary

TokenFault: TypeAlias = Literal["misspelled", "absent", "renamed", "beyond", "not_whole", "mistyped"]
"""
misspelled   an ordinary token has another text
absent       an added token was converted as padding
renamed      an added token has another text
beyond       an added token lies past the last id
not_whole    an added token is not matched whole
mistyped     an ordinary token is not printed as its text, or is matched whole
"""

PADDING = re.compile(r"\[PAD\d+\]|")
_HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)
_WHOLE = (*_HIDDEN, TokenType.USER_DEFINED)


def faults(
    needed: Vocabulary, applied: Vocabulary, needed_control: frozenset[int], applied_control: frozenset[int]
) -> dict[TokenFault, tuple[int, ...]]:
    if needed is applied:
        return {}
    found: dict[TokenFault, list[int]] = defaultdict(list)
    applied_types = applied.types or [TokenType.NORMAL] * len(applied)
    suspects = {
        *compress(count(), map(ne, needed.tokens, applied.tokens)),
        *compress(count(), map(ne, needed.types, applied_types)),
        *range(len(applied), len(needed)),
    }
    for token in sorted(suspects):
        if token not in needed or needed.type(token) == TokenType.UNUSED or PADDING.fullmatch(needed.text(token)):
            continue
        if fault := _text_fault(needed, applied, token) or _type_fault(
            needed, applied, token, token in needed_control, token in applied_control
        ):
            found[fault].append(token)
    return {fault: tuple(tokens) for fault, tokens in found.items()}


def _text_fault(needed: Vocabulary, applied: Vocabulary, token: int) -> TokenFault | None:
    text = needed.text(token)
    is_ordinary = needed.type(token) not in _WHOLE and needed.is_plain_text(token)
    if token not in applied:
        return "misspelled" if is_ordinary else "beyond"
    held = applied.text(token)
    # The converter writes `▁` as a space in added tokens, and puts one before some of WordPiece's.
    spellings = {spelling.replace("▁", " ") for spelling in (text, held)}
    if len(spellings) == 1 or (not is_ordinary and held.removeprefix("▁") == text.removeprefix("▁")):
        return None
    if is_ordinary:
        # A GGUF cannot hold a zero byte in a token, and a fine-tune may give a rare token's id to a special token.
        return "renamed" if "\0" in text or applied.type(token) in _WHOLE else "misspelled"
    return "absent" if PADDING.fullmatch(held) else "renamed"


def _type_fault(
    needed: Vocabulary, applied: Vocabulary, token: int, may_be_hidden: bool, is_found_by_name: bool
) -> TokenFault | None:
    wanted, actual = needed.type(token), applied.type(token)
    if wanted == actual or is_found_by_name:
        return None
    if wanted in _WHOLE and actual not in _WHOLE:
        # SentencePiece's own merges make the runs of blanks that tokenizer.json also lists as added.
        is_blank = not applied.text(token).strip("▁\n\t") and actual == TokenType.NORMAL
        return None if is_blank and needed.holds("<0x00>") else "not_whole"
    if wanted in _HIDDEN or may_be_hidden:
        return None
    if wanted == TokenType.NORMAL and not needed.is_plain_text(token) and actual != TokenType.BYTE:
        return None  # SentencePiece's own special tokens need not be among a source's added tokens.
    return "mistyped"
