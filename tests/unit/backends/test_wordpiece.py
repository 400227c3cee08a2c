"""The tokenizer that is rebuilt from a GGUF's vocabulary, against the one that the vocabulary was learnt with."""

import itertools
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from endmark.backends.wordpiece import wordpiece_tokenizer
from endmark.contract.vocabulary import Vocabulary
from endmark.engines.llama_cpp import tokenization, vocab
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.gguf.values import boolean, string

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = [
    "".join(letters)
    for alphabet in ("abAB", "eéèÈ", "한국어말", "中文字典")
    for letters in itertools.product(alphabet, repeat=3)
]
TEXTS = [" ".join(WORDS[::5]), "Abe\u0301 BÈÈ,a.b", "a" * 101, "ab☃ab", "abcovidab COVID", "a\u200bb\x00 [SEP]"]


def learnt(**steps):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(**steps),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.train_from_iterator(WORDS, trainers.WordPieceTrainer(special_tokens=SPECIAL, show_progress=False))
    tokenizer.add_tokens(["covid"])
    return tokenizer


def rebuilt(tokenizer, values=None):
    """From the vocabulary as the converter spells it."""
    pieces = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    spelled = [p if p in SPECIAL else p[2:] if p.startswith("##") else "▁" + p for p in pieces]
    types = [3 if piece in SPECIAL else 4 if piece == "covid" else 1 for piece in pieces]
    vocabulary = Vocabulary([piece.encode() for piece in spelled], types)
    metadata = Metadata({keys.TOKENIZER_MODEL: string("bert"), **(values or {})}, vocabulary)
    applied = SimpleNamespace(tokenizer=tokenization.applied_tokenizer(metadata, vocab.load_vocab(metadata, NEWEST)))
    case = SimpleNamespace(metadata=metadata, vocabulary=vocabulary, view=lambda _: SimpleNamespace(applied=applied))
    return wordpiece_tokenizer(case, parse_special=True)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Other tests fork this process."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


@pytest.mark.parametrize(
    "steps", [{}, {"lowercase": False}, {"strip_accents": False}, {"lowercase": False, "handle_chinese_chars": False}]
)
def test_the_vocabulary_shows_the_normalizer(steps):
    original = learnt(**steps)
    assert rebuilt(original).encode(TEXTS) == [original.encode(text).ids for text in TEXTS]


def test_the_headers_keys_outrank_the_vocabulary():
    original = learnt(lowercase=False)
    original.normalizer = normalizers.BertNormalizer(lowercase=True)
    ours = rebuilt(original, {keys.LOWERCASE: boolean(True)})
    assert ours.encode(TEXTS) == [original.encode(text).ids for text in TEXTS]
