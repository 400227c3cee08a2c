"""Spoiled and healthy tokenizer keys of real headers, with real llama.cpp as the judge."""

from copy import deepcopy

import pytest
from tokenizers import Tokenizer

import endmark
from endmark.contract.pre_tokenization import TEXTS
from endmark.formats.gguf.values import string
from support import real_models, sweep
from support.real_models import converted, snapshot
from support.runnable import runnable
from support.small_vocabularies import TINY_VOCABULARIES
from support.spoiling import Original, strings
from support.tokenizing import EMBEDDED, token_ids
from support.vocabularies import all_vocabularies, recorded, vocabulary, write_source_of

REPOS = ("SMOL", "SMOL_VLM", "MINILM", "XLM_R", "ROBERTA", "FLAN")
PRECISIONS = {"SMOL_VLM": "q8_0"}
# These two have no `pre`, and so are not healthy. qwen35 is qwen2's tokens under another name.
BARE, TWINS = {"aquila": "gpt-2", "gpt-neox": "mpt"}, {"qwen35": "qwen2"}


def name_of(path):
    return path.stem.removeprefix("ggml-vocab-")


@pytest.mark.parametrize("model", sweep.MODELS)
def test_every_harm_is_caught_and_repaired(tmp_path, model):
    counts, failures = sweep.sweep(model, tmp_path)
    assert failures == []
    assert counts["refused"] > 15
    assert counts["other ids or text"] > 10


def test_llama_cpps_vocabularies_are_healthy_and_well_known(tmp_path):
    assert len(all_vocabularies()) == 19
    for path in all_vocabularies():
        name, original, repair = name_of(path), Original(path), endmark.fix(path)
        assert repair.before.ok, name
        assert repair.edits == ((f'tokenizer.ggml.pre = "{BARE[name]}"',) if name in BARE else ()), name
        if original["model"].data == "gpt2" and name not in BARE:
            repair = endmark.fix(original.write(tmp_path / "bare.gguf", pre=None))
            assert not repair.before.ok, name
            assert repair.edits == (f'tokenizer.ggml.pre = "{TWINS.get(name, original["pre"].data)}"',), name


@pytest.mark.parametrize("repo", [real_models.SMOL, real_models.ROBERTA])
def test_a_fine_tune_is_known_by_its_ordinary_tokens(tmp_path, repo):
    original = Original(sweep.shrunk(repo) if repo == real_models.SMOL else converted(repo))
    tokens = [b"<|renamed|>" if token == 3 else text for token, text in enumerate(original["tokens"].data)]
    spoiled = original.write(tmp_path / "tuned.gguf", pre=string("default"), tokens=strings(tokens))
    assert endmark.fix(spoiled, output=tmp_path / "fixed.gguf").after.ok
    reference = Tokenizer.from_file(str(snapshot(repo) / "tokenizer.json"))
    right = [reference.encode(text, add_special_tokens=False).ids for text in TEXTS]
    assert token_ids(spoiled, TEXTS) != right == token_ids(tmp_path / "fixed.gguf", TEXTS)


@pytest.mark.parametrize("name", REPOS)
def test_a_fresh_conversion_needs_no_edit(name):
    repo = getattr(real_models, name)
    model = converted(repo, PRECISIONS.get(name, "f32"))
    for source in None, real_models.tokenizer_of(repo):
        repair = endmark.fix(model, source=source)
        assert (repair.before.ok, [edit for edit in repair.edits if edit.startswith("tokenizer.")]) == (True, [])
    assert "tokenizer" not in [change.field for change in endmark.diff(model, snapshot(repo))]


@pytest.mark.parametrize(("name", "wrong"), [("falcon", "gpt-2"), ("deepseek-coder", "gpt-2"), ("llama-bpe", "dbrx")])
def test_other_publishers_spellings(tmp_path, name, wrong):
    path, source = vocabulary(name), write_source_of(name, tmp_path / "source")
    texts, right = recorded(path)
    reference = Tokenizer.from_file(str(source / "tokenizer.json"))
    assert [reference.encode(text, add_special_tokens=False).ids for text in texts] == right
    assert endmark.check(path, source=source).ok
    spoiled = Original(path).write(tmp_path / "spoiled.gguf", pre=string(wrong))
    repair = endmark.fix(spoiled, source=source, output=tmp_path / "fixed.gguf")
    assert (repair.before.ok, repair.after.ok) == (False, True)
    assert token_ids(spoiled, texts) != right == token_ids(repair.output, texts)


def test_transformers_gets_whole_markers_and_the_right_cuts(tmp_path):
    from transformers import AutoTokenizer

    original = Original(sweep.shrunk(real_models.SMOL))
    renamed = {0: "<｜end▁of▁sentence｜>".encode(), 5: "<｜User｜>".encode()}
    tokens = [renamed.get(token, text) for token, text in enumerate(original["tokens"].data)]
    model = original.write(tmp_path / "model.gguf", tokens=strings(tokens))
    texts = [*TEXTS, "<｜User｜>Hi<｜end▁of▁sentence｜><|im_end|>"]
    assert len(AutoTokenizer.from_pretrained(tmp_path, gguf_file=model.name).encode("<｜User｜>")) > 1
    assert "tokenizer-markers" in [finding.rule for finding in endmark.check(model, engines=["transformers"]).findings]
    assert endmark.for_transformers(model)[0](texts).input_ids == token_ids(model, texts)


@pytest.mark.parametrize("model", [model for model, _ in TINY_VOCABULARIES])
def test_a_tiny_vocabulary_loads_once_repaired(tmp_path, model):
    is_bpe = model.tokenizer == "gpt2"  # Its default ids matter only once the weights are loaded.
    broken = (runnable(deepcopy(model)) if is_bpe else model).write(tmp_path / "tiny.gguf")
    fixed = endmark.fix(broken, output=tmp_path / "fixed.gguf").output
    assert token_ids(broken, ["a"], "b9222", weights=is_bpe, add_special=True) is None
    for build in EMBEDDED, "b9222":
        assert (
            model["a" if "a" in model.tokens else "▁a"]
            in token_ids(fixed, ["a"], build, weights=is_bpe, add_special=True)[0]
        )
