"""How a byte-level BPE pre-tokenizer splits text into the pieces that merges never cross.

Many regular expressions behave alike, so two pre-tokenizers are compared by what they do to a fixed set of texts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeAlias

from endmark.contract.vocabulary import Vocabulary

Pieces: TypeAlias = tuple[str, ...]

# Byte-level BPE spells each byte as a visible character.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}

# What nearly every prompt holds. The first to show a fault is the one that its finding quotes.
EVERYDAY_TEXTS = (
    "it's (see)",
    "in 2025, 1234567 or 42",
    "we'll, I'm, they've, don't",
    "Done.\n\nNext:\n- one",
    "self.value = f(x_1);",
    "if x:\n    return  10\n",
    "well-known and/or e.g.",
    "3.14 + 100% = $1,000",
    '{"a": [1, 2]}\n}\n',
    "iPhone getValue HTTPServer",
    "a == b && c <= `d` -> e",
    "of the one in a",
)
RARER_TEXTS = (
    "IT'S WE'LL O'Reilly 'the'",
    "x  1   22\t3\n4 \n 5",
    "a \n\n  b\r\n\r\n\tc\t\td  ",
    "a\n\n\nb\n \nc\n\n",
    ");\n// a */\n\n/b >\n/",
    "```py\n``` **a** ##b @c",
    "https://a.org/b?c=d#e",
    "0 00 000 0000 00000 1st x86",
    "...!? -- (), [[a]] |b| ^_^",
    "a" + " " * 7 + "b" + " " * 13 + "c",
    "l'été, déjà « où » ¿qué?",
    "it’s “so” — and… €5 ½ x²",
    "привет, мир. это (да)",
    "你好，世界。我们 在2024年用AI了！",
    "これは日本語のテスト です、私は",
    "안녕하세요. 한국어 입니다",
    "नमस्ते, यह हिंदी में है।",
    "สวัสดีครับ ที่นี่ เป็น",
    "مرحبا، كَتَبَ في ١٢٣",
    "می\u200cشود e\u0301te\u0301",
    "ok 🙂🙂 ❤️ →b\u00a0c",
)
TEXTS = EVERYDAY_TEXTS + RARER_TEXTS

_LONGEST_TOKEN = 24


@dataclass(frozen=True)
class PreTokenizer:
    """Either an engine's patterns, each applied to the pieces of the one before, or what a source was seen to do."""

    patterns: tuple[str, ...] = ()
    seen: tuple[Pieces, ...] = field(default=(), repr=False)

    @property
    def pieces(self) -> tuple[Pieces, ...]:
        """For each of `TEXTS`, spelled as the vocabulary spells bytes."""
        return self.seen or _pieces_of_texts(self.patterns)


class SplitDifference(NamedTuple):
    """A text that two pre-tokenizers split differently, where some token spans one of the differing boundaries."""

    text: str
    needed: Pieces
    applied: Pieces

    @property
    def is_everyday(self) -> bool:
        return self.text in EVERYDAY_TEXTS


@lru_cache(maxsize=64)
def split_differences(needed: PreTokenizer, applied: PreTokenizer, vocabulary: Vocabulary) -> list[SplitDifference]:
    """A boundary that no token spans changes no id. Qwen has no token of two digits, so it may split numbers anyhow."""
    if needed == applied:
        return []
    return [
        SplitDifference(text, ours, theirs)
        for text, ours, theirs in zip(TEXTS, needed.pieces, applied.pieces, strict=True)
        if ours != theirs and any(map(vocabulary.holds, chain(_spanning(ours, theirs), _spanning(theirs, ours))))
    ]


def _spanning(pieces: Pieces, other: Pieces) -> Iterator[str]:
    """Each stretch within one of `pieces` that spans a boundary of `other`."""
    boundaries = set(accumulate(map(len, other)))
    offset = 0
    for piece in pieces:
        for boundary in range(1, len(piece)):
            if offset + boundary in boundaries:
                for start in reversed(range(max(0, boundary - _LONGEST_TOKEN), boundary)):
                    ends = range(boundary + 1, min(len(piece), start + _LONGEST_TOKEN) + 1)
                    yield from (piece[start:end] for end in ends)
        offset += len(piece)


def readable(piece: str) -> str:
    """A byte-level spelling as text: `Ġa` is ` a`."""
    from tokenizers import decoders

    return str(decoders.ByteLevel().decode([piece]))


def pre_tokenizer_document(patterns: tuple[str, ...]) -> dict[str, object]:
    """The patterns as tokenizer.json would hold them."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}


def runnable(patterns: tuple[str, ...]) -> Any:
    """The patterns as a pre-tokenizer of the `tokenizers` library."""
    from tokenizers import Regex, pre_tokenizers

    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@cache
def _pieces_of_texts(patterns: tuple[str, ...]) -> tuple[Pieces, ...]:
    steps = runnable(patterns)
    return tuple(tuple(piece for piece, _ in steps.pre_tokenize_str(text)) for text in TEXTS)
