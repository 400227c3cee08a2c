"""How text becomes ids. tests/real/test_tokenizer_sweep.py holds the same rules to llama.cpp itself."""

import json

import pytest
from gguf import GGUFValueType as T
from tokenizers import Regex, normalizers, pre_tokenizers

import endmark
from endmark.formats.hf import files, steps
from support.headers import BYTE, CONTROL, NORMAL, USER_DEFINED, Model, healthy_chat
from support.retrievers import bert, qwen3_embedding
from support.small_vocabularies import TINY_VOCABULARIES, tiny
from support.sources import serialized, write_json

WORDS = [(text, NORMAL) for text in ("'s", "Ġ(", "ĠĠ", "20", "202")]
MERGES = ["y e", "ye s", "n o", "' s", "Ġ (", "Ġ Ġ", "2 0", "20 2"]
GPT4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
METASPACE = {"type": "Metaspace", "replacement": "▁"}


def split_by(pattern, behaviour="isolated", invert=False):
    split = pre_tokenizers.Split(Regex(pattern), behaviour, invert)
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def bpe(*specials, merges=MERGES, raw=None, **settings):
    raw = {"tokenizer.ggml.merges": (merges, T.ARRAY, T.STRING)} | (raw or {})
    return healthy_chat(*WORDS, *specials, raw=raw, **settings)


def source_of(bench, model, cutter=BYTES, normalizer=None, parts=None, **model_fields):
    folder = bench.source(model, **{"eos_token": "<|im_end|>"} if parts is None else parts)
    document = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    document["model"] |= {"merges": MERGES} | model_fields
    for name, step in ("pre_tokenizer", cutter), ("normalizer", normalizer):
        document[name] = step if step is None or isinstance(step, dict) else serialized(step)
    write_json(folder / "tokenizer.json", document)
    return folder


class TestSplit:
    @pytest.mark.parametrize("pre", [None, "default"])
    def test_the_finding_shows_a_text_both_ways(self, bench, pre):
        model = bpe(pre=pre)
        [finding] = endmark.check(bench.file(model), source=source_of(bench, model)).findings[:1]
        assert (finding.rule, finding.severity) == ("tokenizer-split", "error")
        assert """as "it|'|s| |(|see|)" and the source as "it|'s| (|see|)\"""" in finding.evidence
        assert bench.repair(model, source=source_of(bench, model)) == {"pre": "gpt-2"}

    def test_a_name_that_only_comes_close_is_not_written(self, bench):
        model = bpe(("ht", NORMAL), ("tp", NORMAL), pre=None)
        source = source_of(bench, model, pre_tokenizers.Sequence([pre_tokenizers.Split("ps:", "isolated"), BYTES]))
        assert "--set pre=" in endmark.check(bench.file(model), source=source).findings[0].cure
        assert (bench.repair(model, source=source), bench.remaining) == ({}, {"tokenizer-split"})

    def test_set(self, bench):
        model = bpe(pre="gpt-2")
        chosen = {"source": source_of(bench, model), "overrides": {"pre": "qwen2"}}
        assert (bench.errors(model, **chosen), bench.repair(model, **chosen)) == ({"tokenizer-split"}, {"pre": "qwen2"})
        with pytest.raises(endmark.EndmarkError, match="called qwen-2; try qwen2"):
            endmark.fix(bench.file(model), overrides={"pre": "qwen-2"})
        with pytest.raises(endmark.EndmarkError, match="fallback"):
            endmark.fix(bench.file(model), overrides={"pre": "default"})
        with pytest.raises(endmark.EndmarkError, match="only for a BPE"):
            endmark.fix(bench.file(bert()), overrides={"pre": "qwen2"})

    def test_without_a_source_an_unknown_vocabulary_is_a_doubt(self, bench):
        assert bench.findings(bpe(pre=None)) == {"tokenizer-split": "warning"}
        assert bench.repair(bpe(pre=None)) == {}

    @pytest.mark.parametrize(
        ("cutter", "pre"),
        [
            (BYTES, "olmo"),
            (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), BYTES]), "starcoder"),
            (split_by(GPT4 % r"\p{N}{1,3}"), "smaug-bpe"),
            (split_by(GPT4 % r"\p{N}{1,3}", "removed", invert=True), "dbrx"),
            (split_by((GPT4 % r"\p{N}").replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)", "'(?i:[sdmt]|ll|ve|re)")), "qwen2"),
        ],
    )
    def test_one_behaviour_has_many_spellings(self, bench, cutter, pre):
        source = source_of(bench, model := bpe(pre=pre), cutter)
        assert bench.findings(model, source=source) == {}
        assert bench.errors(bpe(pre="falcon"), source=source) == {"tokenizer-split"}

    def test_a_cut_that_no_token_lies_across_is_no_fault(self, bench):
        source = source_of(bench, bpe(), split_by(GPT4 % r"\p{N}"))
        assert bench.errors(bpe(pre="dbrx"), source=source) == {"tokenizer-split"}
        model = healthy_chat(pre="dbrx")
        assert bench.findings(model, source=source_of(bench, model, split_by(GPT4 % r"\p{N}"), merges=["y e"])) == {}

    def test_ignoring_merges_counts_where_a_word_is_beyond_them(self, bench):
        cutter, few = split_by(GPT4 % r"\p{N}{1,3}"), [merge for merge in MERGES if merge != "ye s"]
        model = bpe(pre="dbrx", merges=few, add_bos=False)
        assert bench.repair(model, source=source_of(bench, model, cutter, merges=few, ignore_merges=True)) == {
            "pre": "llama-bpe"
        }
        assert bench.findings(bpe(pre="dbrx"), source=source_of(bench, model, cutter, ignore_merges=True)) == {}

    def test_a_name_that_a_chosen_build_lacks_is_never_written(self, bench):
        marks = (GPT4 % r"\p{N}").replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
        model = bpe(("à¤¸à¥į", NORMAL), pre="qwen2")
        source = source_of(bench, model, split_by(marks))
        assert bench.repair(model, source=source) == {"pre": "qwen35"}
        assert bench.repair(model, source=source, engines=["llama.cpp", "llama.cpp@b5649"]) == {}
        assert bench.remaining == {"tokenizer-split"}

    def test_an_old_build_gets_an_old_name_for_the_same_behaviour(self, bench):
        assert bench.errors(bpe(pre="kormo"), engines=["llama.cpp@b5649"]) == {"tokenizer-unloadable"}
        assert bench.repair(bpe(pre="kormo"), engines=["llama.cpp@b5649"]) == {"pre": "qwen2"}

    def test_what_no_name_does_is_an_error_without_a_repair(self, bench):
        source = source_of(bench, model := bpe(), split_by("."))
        assert (bench.repair(model, source=source), bench.remaining) == ({}, {"tokenizer-split"})


class TestMerges:
    @pytest.mark.parametrize("merges", [MERGES[:3], MERGES[::-1]])
    @pytest.mark.parametrize("spelled", [MERGES, [merge.split() for merge in MERGES]])
    def test_they_are_restored(self, bench, merges, spelled):
        source = source_of(bench, bpe(), merges=spelled)
        assert bench.findings(bpe(), source=source) == {}
        assert bench.repair(bpe(merges=merges), source=source) == {"merges": MERGES}


class TestTokens:
    @pytest.mark.parametrize("kind", [NORMAL, CONTROL, 5])
    def test_a_tag_that_is_broken_up_or_hidden(self, bench, kind):
        source = source_of(bench, healthy := bpe(("<think>", USER_DEFINED)))
        assert bench.errors(bpe(("<think>", kind)), source=source) == {"tokenizer-types"}
        assert bench.repair(bpe(("<think>", kind)), source=source) == {"token_type": healthy.types}

    def test_an_added_token_that_was_converted_as_padding(self, bench):
        source = source_of(bench, healthy := bpe(("<think>", USER_DEFINED)))
        assert bench.repair(bpe(("[PAD267]", 5)), source=source) == {
            "tokens": healthy.tokens,
            "token_type": healthy.types,
        }

    def test_a_renamed_marker_is_left_alone(self, bench):
        source = source_of(bench, bpe("<|reserved|>"))
        assert bench.findings(bpe("<|tool|>"), source=source) == {"tokenizer-tokens": "warning"}
        assert bench.repair(bpe("<|tool|>"), source=source) == {}

    def test_a_pad_token_without_a_row(self, bench):
        model = bpe("<pad>", tensors={"token_embd.weight": (len(bpe().tokens), 4)})
        source = source_of(bench, model, parts={"files": {"config.json": {"vocab_size": len(bpe().tokens)}}})
        for checked in bench.file(model), source:
            [error] = [finding for finding in endmark.check(checked).findings if finding.rule == "tokenizer-rows"]
            assert (error.severity, "<pad> (267)" in error.evidence) == ("error", True)
        assert bench.repair(model, source=source) == {}

    def test_a_file_with_tokenizer_keys_and_no_tokens_is_broken(self, bench):
        (model := bpe()).tokens = []
        assert bench.errors(model) == {"tokenizer-unloadable"}

    def test_a_byte_that_is_none(self, bench):
        (model := bpe()).types[0] = BYTE
        assert bench.errors(model) == {"tokenizer-unloadable"}
        assert bench.repair(model, source=source_of(bench, bpe())) == {"token_type": bpe().types}

    def test_a_default_id_past_the_vocabulary(self, bench):
        model = bert(pooling=1, bos=1, sep=2, mask=4)
        model.tokens, model.types = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "▁a"], [CONTROL] * 5 + [NORMAL]
        source = bench.source(model, single="[CLS] $A [SEP]", unk_token="[UNK]")
        assert bench.errors(model) == {"tokenizer-unloadable"}
        assert bench.repair(model, source=source) == {"unknown_token_id": 3}

    @pytest.mark.parametrize(("model", "ids"), TINY_VOCABULARIES)
    def test_without_a_source_where_one_token_can_be_meant(self, bench, model, ids):
        assert bench.repair(model) == {f"{name}_token_id": token for name, token in ids.items()}
        assert bench.remaining == set()

    def test_a_bos_is_not_guessed_among_several(self, bench):
        model = tiny(Model(eos=4, add_bos=True), "a y e ye <s> <bos>", CONTROL)
        assert (bench.repair(model), "tokenizer-unloadable" in bench.remaining) == ({}, True)


class TestSpacesAndNormalizers:
    @pytest.mark.parametrize(
        ("cutter", "normalizer", "adds"),
        [
            (None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), True),
            (None, normalizers.Replace(" ", "▁"), False),
            (METASPACE | {"add_prefix_space": True}, None, True),
            (METASPACE | {"prepend_scheme": "always"}, None, True),
            (METASPACE | {"prepend_scheme": "first"}, None, True),
            (METASPACE | {"prepend_scheme": "never"}, None, False),
        ],
    )
    def test_the_space_prefix(self, bench, cutter, normalizer, adds):
        right, wrong = (
            Model(tokenizer="llama", raw={"tokenizer.ggml.add_space_prefix": (flag, T.BOOL)})
            for flag in (adds, not adds)
        )
        source = source_of(bench, right, cutter, normalizer, parts={"single": "<s> $A"}, merges=[])
        assert bench.errors(right, source=source) == set()
        assert bench.repair(wrong, source=source) == {"add_space_prefix": adds}

    @pytest.mark.parametrize(
        ("normalizer", "severity"), [(normalizers.NFC(), "warning"), (normalizers.Lowercase(), "error")]
    )
    def test_what_llama_cpp_cannot_do_for_bpe(self, bench, normalizer, severity):
        assert bench.findings(bpe(), source=source_of(bench, bpe(), BYTES, normalizer)) == {
            "tokenizer-normalizer": severity
        }

    def test_a_cased_wordpiece(self, bench):
        parts = {"single": "[CLS] $A [SEP]"}
        source = source_of(
            bench,
            model := bert(pooling=1),
            pre_tokenizers.BertPreTokenizer(),
            normalizers.BertNormalizer(lowercase=False),
            parts,
        )
        assert bench.repair(model, source=source) == {"normalizer.lowercase": False}
        assert bench.findings(model, source=source, engines=["llama.cpp@b9222"])["tokenizer-differs"] == "warning"


class TestDamagedSources:
    @pytest.mark.parametrize("merges", [[1, 2], [["a"], ["b", "c"]], "y e", [["a", None]]])
    def test_merges_of_another_shape(self, bench, merges):
        with pytest.raises(endmark.EndmarkError, match=r"model\.merges must be"):
            bench.errors(bpe(), source=source_of(bench, bpe(), merges=merges))

    def test_too_many_values(self, bench, monkeypatch):
        monkeypatch.setattr(files, "MAX_VALUES", 100)
        with pytest.raises(endmark.EndmarkError, match="past the limit of 100 values"):
            bench.errors(bpe(), source=source_of(bench, bpe()))

    @pytest.mark.parametrize(
        "cutter",
        [
            {"type": "Invented"},
            split_by(r"(\w|\w\w|.)*(.*)*(.*)*\d{9}"),
            pre_tokenizers.Sequence([BYTES] * (steps.MAX_STEPS + 1)),
        ],
    )
    def test_steps_that_cannot_be_run_are_a_skipped_check(self, bench, cutter, capfd):
        report = endmark.check(bench.file(bpe()), source=source_of(bench, bpe(), cutter))
        assert (report.ok, "tokenizer" in [skipped.check for skipped in report.skipped]) == (True, True)
        assert capfd.readouterr().err == ""


def test_infill_tokens_with_unusual_names(bench):
    model = bpe("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>")
    assert bench.repair(model) == {"fim_pre_token_id": 267, "fim_suf_token_id": 268, "fim_mid_token_id": 269}
    assert bench.findings(bpe("<fim_prefix>", "<fim_suffix>", "<fim_middle>")) == {}


@pytest.mark.parametrize("config", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_decoder_that_looks_both_ways(bench, config):
    model = qwen3_embedding(add_eos=True)
    source = bench.source(model, single="$A <|endoftext|>", pooling="lasttoken", files={"config.json": config})
    assert bench.errors(model, source=source) == {"tokenizer-attention"}
    assert bench.repair(model, source=source) == {"qwen3.attention.causal": False}


def test_markers_that_transformers_splits(bench):
    assert bench.findings(bpe("<｜User｜>"), engines=["transformers"]) == {"tokenizer-markers": "warning"}
    assert bench.findings(bpe("<|user|>"), engines=["transformers"]) == {}


def test_diff_goes_by_behaviour(bench):
    def fields(a, b):
        return {change.field for change in endmark.diff(a, b)} | {change.field for change in endmark.diff(b, a)}

    healthy, source = (
        bench.file(bpe()),
        source_of(
            bench,
            bpe(),
            BYTES,
            normalizers.NFC(),
            {"chat_template": bpe().values["tokenizer.chat_template"][0], "eos_token": "<|im_end|>"},
        ),
    )
    assert fields(healthy, bench.file(bpe(pre="olmo"))) == fields(healthy, source) == set()
    for spoiled in bpe(pre=None), bpe(merges=MERGES[:3]):
        assert fields(healthy, bench.file(spoiled)) == fields(source, bench.file(spoiled)) == {"tokenizer"}
