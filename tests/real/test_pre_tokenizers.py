"""The table of `pre` names against the real builds of llama.cpp."""

import re

import pytest

from endmark.contract.pre_tokenization import TEXTS, PreTokenizer
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.pre_tokenizers import names_in, pre_tokenizers
from endmark.formats.gguf.values import string
from support.headers import BYTE_LEVEL, Model
from support.real_models import llama_cpp_sources
from support.spoiling import Original, strings
from support.tokenizing import ALL_BUILDS, tokenize_files

NAMES = list(pre_tokenizers(NEWEST))
each_build = pytest.mark.parametrize("build", ALL_BUILDS)


def test_the_table_has_every_name_in_the_newest_sources():
    code = (llama_cpp_sources() / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    assert set(NAMES) == set(re.findall(r'tokenizer_pre == "(.*?)"', code))


@each_build
def test_which_names_a_build_knows_and_which_ignore_merges(tmp_path, build):
    """The vocabulary has `yes`, and no merge that makes it."""
    paths = [Model(pre=name).write(tmp_path / f"{name}.gguf") for name in NAMES]
    results = dict(zip(NAMES, tokenize_files(paths, ["yes"], build), strict=True))
    real = {name: len(result[0].ids) == 1 for name, result in results.items() if result}
    assert real == {name: row.ignores_merges for name, row in names_in(build).items()}


@each_build
def test_each_name_cuts_where_its_row_says(tmp_path, build):
    """Every stretch of every text is a token, and the longest merge wins, so each piece becomes one token."""
    texts = [pieces[0] for pieces in PreTokenizer().pieces]
    stretches = {text[start:end] for text in texts for start in range(len(text)) for end in range(start + 2, 99)}
    tokens = sorted(stretches.union(BYTE_LEVEL) - {""}, key=lambda token: (-len(token), token))
    merges = [f"{token[:cut]} {token[cut:]}" for token in tokens if token[1:] for cut in (1, -1)]
    small = Original(Model().write(tmp_path / "small.gguf"))
    model = Original(
        small.write(tmp_path / "all.gguf", tokens=strings(tokens), merges=strings(merges), token_type=None)
    )
    rows = {name: row for name, row in names_in(build).items() if row.pre_tokenizer}
    if build != ALL_BUILDS[0]:
        rows = {name: row for row, name in {row: name for name, row in reversed(rows.items())}.items()}  # One of each.
    paths = [model.write(tmp_path / f"{name}.gguf", pre=string(name)) for name in rows]
    for name, results in zip(rows, tokenize_files(paths, TEXTS, build), strict=True):
        real = tuple(tuple(tokens[token] for token in result.ids) for result in results)
        assert real == rows[name].pre_tokenizer.pieces, name
