"""Which tokens form, and in what order: by a list of merges, or by each token's score."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import compress, count, pairwise
from operator import methodcaller, ne
from typing import Protocol

from endmark.contract.pre_tokenization import Pieces, readable
from endmark.contract.vocabulary import TokenType, Vocabulary


class Merges(Collection[bytes], Hashable, Protocol):
    """Each is two tokens with a space between. Equal lists must be cheap to compare."""


# A tokenizer.json that was made of a SentencePiece model orders a few rare tokens in its own way.
_COMMON_TOKENS = 500
_TOLERATED_DISORDER = 0.01
_SCORE_PRECISION = 1e-3
_SAMPLED_TOKENS = 20_000


def _products(merges: Iterable[bytes]) -> list[bytes]:
    """The tokens that the merges make, the earliest first."""
    return list(dict.fromkeys(map(methodcaller("replace", b" ", b""), merges)))


def first_other_merge(needed: Merges, applied: Merges, is_byte_level: bool) -> tuple[Pieces, Pieces] | None:
    """The first merge in which they differ: its parts joined, and apart."""
    if needed == applied:
        return None
    wanted, actual = list(dict.fromkeys(needed)), list(dict.fromkeys(applied))
    products = _products(wanted)
    # A list that was made of tiktoken's ranks has one way to each token, or all of them.
    is_respelled = len(products) == min(len(wanted), len(actual)) and products == _products(actual)
    if wanted == actual or (is_respelled and len(wanted) != len(actual)):
        return None
    rank = next(compress(count(), map(ne, wanted, actual)), min(len(wanted), len(actual)))
    is_lacking = rank < len(wanted)
    parts = (wanted if is_lacking else actual)[rank].decode(errors="replace").split(" ")
    shown = readable if is_byte_level else methodcaller("replace", "▁", " ")
    joined, apart = (shown("".join(parts)),), tuple(map(shown, parts))
    return (joined, apart) if is_lacking else (apart, joined)


def merge_order(merges: Merges, vocabulary: Vocabulary) -> list[int]:
    ids = dict(zip(vocabulary.tokens, count()))
    return [ids[product] for product in _products(merges) if product in ids]


def first_out_of_order(merges: Merges, scores: Sequence[float], vocabulary: Vocabulary) -> tuple[int, ...]:
    """Two tokens of which the merges make the first one earlier, and the scores do not."""
    order = [token for token in merge_order(merges, vocabulary) if token < len(scores)]
    order = [token for token in _scored(order, vocabulary) if vocabulary.text(token).strip("▁\n\t")]
    wrong = [rank for rank, (early, late) in enumerate(pairwise(order)) if not scores[early] > scores[late]]
    if wrong and (wrong[0] < _COMMON_TOKENS or len(wrong) > _TOLERATED_DISORDER * len(order)):
        return order[wrong[0]], order[wrong[0] + 1]
    return ()


def first_other_score(needed: Sequence[float], applied: Sequence[float], *vocabularies: Vocabulary) -> tuple[int, ...]:
    differing: Iterable[int] = compress(count(), map(ne, needed, applied))
    for vocabulary in vocabularies:
        differing = _scored(differing, vocabulary)
    return next(((t,) for t in differing if not abs(needed[t] - applied[t]) <= _SCORE_PRECISION), ())


def _scored(tokens: Iterable[int], vocabulary: Vocabulary) -> Iterable[int]:
    """A token that is matched whole has no use for its score. A source may know only those."""
    return (token for token in tokens if vocabulary.type(token) in (TokenType.NORMAL, TokenType.UNUSED))


@lru_cache(maxsize=1)
def unreachable(merges: Merges, vocabulary: Vocabulary) -> Pieces:
    """A word that is a token, in the parts that the merges stop at. Llama 3 has 588 such, and most have none."""
    from tokenizers import models

    ids = {token.decode(errors="replace"): number for number, token in enumerate(vocabulary.tokens)}
    pairs = (merge.decode(errors="replace").partition(" ")[::2] for merge in merges)
    model = models.BPE(ids, [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids])
    for token in range(0, len(vocabulary), len(vocabulary) // _SAMPLED_TOKENS + 1):
        text = vocabulary.text(token)
        if vocabulary.type(token) == TokenType.NORMAL and len(parts := model.tokenize(text)) > 1:
            shown = tuple(readable(part.value) for part in parts)
            if "".join(shown).removeprefix(" ").isalpha():
                return shown
    return ()
