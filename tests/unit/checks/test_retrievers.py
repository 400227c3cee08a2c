"""The rules for embedders and rerankers: a faulty file, its repair, and a healthy near miss for each."""

import json
import shlex
from pathlib import Path

import pytest
from gguf import GGUFValueType as T
from jinja2 import Template

import endmark
from support.headers import Model, healthy_chat
from support.retrievers import HEAD, QWEN_TOKENS, bert, qwen3_embedding, qwen3_reranker, xlm_r
from support.sources import write_json, write_source


class TestSuffix:
    @pytest.mark.parametrize(
        "names",
        [{"name": "Qwen3 Embedding 0.6b"}, {"name": "x", "basename": "qwen3-embedding"}, {"name": "QWEN3_EMBEDDING"}],
    )
    def test_qwen3_embedding_needs_no_source(self, bench, names):
        assert bench.errors(qwen3_embedding(**names)) == {"suffix-missing"}
        assert bench.repair(qwen3_embedding(**names)) == {"add_eos_token": True}
        assert bench.findings(qwen3_embedding(add_eos=True, **names)) == {}

    def test_the_suffix_need_not_be_the_eos(self, bench):
        model = qwen3_embedding(eos="<|im_end|>", add_eos=True)
        assert bench.errors(model) == {"suffix-wrong"}
        assert bench.repair(model) == {"eos_token_id": 259, "eot_token_id": 261}

    def test_a_file_name_is_no_evidence(self, tmp_path):
        path = healthy_chat(arch="qwen3", name="Qwen3 0.6B").write(tmp_path / "Qwen3-Embedding-0.6B.gguf")
        assert (endmark.show(path).kind, endmark.check(path).findings) == ("chat", ())

    def test_another_last_token_embedder_is_a_doubt(self, bench):
        model = qwen3_embedding(name="other")
        assert bench.findings(model) == {"suffix-missing": "warning"}
        assert bench.repair(model) == {}
        assert bench.repair(model, source=bench.source(model, single="$A <|endoftext|>")) == {"add_eos_token": True}
        assert bench.findings(model, source=bench.source(model)) == {}

    def test_unwanted(self, bench):
        model = qwen3_embedding(name="other", add_eos=True)
        assert bench.repair(model, source=bench.source(model, pooling="lasttoken")) == {"add_eos_token": False}

    @pytest.mark.parametrize(
        "parts",
        [
            pytest.param(
                {"add_eos_token": True, "add_bos_token": False, "tokenizer_class": "LlamaTokenizer"},
                id="e5-mistral",
            ),
            pytest.param(
                {"add_eos_token": True, "tokenizer_class": "Qwen2Tokenizer", "auto_map": {"AutoTokenizer": ["a.B"]}},
                id="gte-Qwen2",
            ),
        ],
    )
    def test_a_source_that_appends_nothing_against_other_evidence_is_a_doubt(self, bench, parts):
        for adds, rule, suffix in (True, "suffix-unwanted", (259,)), (False, "suffix-missing", ()):
            model = qwen3_embedding(name="other", add_eos=adds)
            source = bench.source(model, pooling="lasttoken", **parts)
            assert bench.findings(model, source=source) == {rule: "warning"}
            assert bench.contract(model, source=source).suffix == suffix
            assert bench.repair(model, source=source) == {}
            assert bench.findings(model, source=source, overrides={"add_eos_token": adds}) == {}

    def test_a_known_family_with_its_early_tokenizer(self, bench):
        source = bench.source(qwen3_embedding(), pooling="lasttoken")
        assert bench.findings(qwen3_embedding(add_eos=True), source=source) == {}
        assert bench.errors(qwen3_embedding(eos="<|im_end|>", add_eos=True), source=source) == {"suffix-wrong"}
        model = qwen3_embedding(eos="<|im_end|>")
        assert bench.findings(model, source=source) == {"suffix-missing": "warning"}
        changed = bench.repair(model, source=source, overrides={"add_eos_token": True})
        assert changed == {"add_eos_token": True, "eos_token_id": 259, "eot_token_id": 261}

    def test_a_plain_language_model_as_the_source_takes_no_suffix_away(self, bench):
        model = qwen3_embedding(name="other", add_eos=True)
        assert bench.repair(model, source=bench.source(model)) == {}

    def test_files_beside_the_model_take_no_suffix_away(self, bench):
        write_source(bench.folder, qwen3_embedding(), pooling="lasttoken")
        assert bench.repair(qwen3_embedding(name="other", add_eos=True)) == {}
        assert bench.findings(qwen3_embedding(add_eos=True)) == {}
        assert bench.repair(qwen3_embedding()) == {"add_eos_token": True}

    def test_an_embedders_files_beside_an_apparent_chat_model_hold_the_repair_back(self, bench):
        model = healthy_chat(add_eos=True)
        assert bench.repair(model) == {"add_eos_token": False}
        write_source(bench.folder, model, single="$A <|im_end|>", pooling="lasttoken")
        assert bench.repair(model) == {}

    def test_a_reranker_named_after_its_embedder_is_left_alone(self, bench):
        assert bench.repair(qwen3_reranker(name="Qwen3 Embedding 0.6B ranker")) == {}

    def test_several_tokens_cannot_be_repaired(self, bench):
        model = qwen3_embedding()
        assert bench.repair(model, source=bench.source(model, single="$A <|im_end|> <|endoftext|>")) == {}
        assert bench.remaining == {"suffix-missing"}

    def test_wordpiece_takes_it_from_the_separator(self, bench):
        assert bench.repair(bert(pooling=1, sep="[MASK]")) == {"seperator_token_id": 102}
        assert bench.findings(bert(pooling=1, add_eos=False)) == {}

    def test_an_embedders_eos_may_differ_from_its_sources(self, bench):
        model = qwen3_embedding(add_eos=True, eot="<|im_end|>")
        source = bench.source(model, single="$A <|endoftext|>", eos_token="<|im_end|>", pooling="lasttoken")
        assert bench.findings(model, source=source, engines=["llama.cpp", "vllm"]) == {}


class TestPooling:
    def test_missing(self, bench):
        source = bench.source(bert(), single="[CLS] $A [SEP]", pooling="cls")
        assert bench.errors(bert(), source=source) == {"pooling-missing"}
        assert bench.repair(bert(), source=source) == {"bert.pooling_type": 2}
        assert bench.findings(bert(pooling=2), source=source) == {}

    def test_missing_without_a_source_is_a_doubt(self, bench):
        assert bench.findings(bert()) == {"pooling-missing": "warning"}
        assert bench.repair(bert()) == {}

    def test_a_named_source_makes_it_an_embedder(self, bench):
        model = healthy_chat()
        changed = bench.repair(model, source=bench.source(model, single="$A <|im_end|>", pooling="lasttoken"))
        assert changed == {"llama.pooling_type": 3, "add_eos_token": True}

    @pytest.mark.parametrize("pooling", ["max", {"pooling_mode": ["cls", "mean"]}])
    def test_unsupported(self, bench, pooling):
        source = bench.source(bert(), single="[CLS] $A [SEP]", pooling=pooling)
        assert bench.repair(bert(pooling=1), source=source) == {}
        assert bench.remaining == {"pooling-unsupported"}

    def test_dense_layers(self, bench):
        source = bench.source(bert(), single="[CLS] $A [SEP]", pooling="mean", dense=1)
        assert bench.errors(bert(pooling=1, tensors=["token_embd.weight"]), source=source) == {"dense-dropped"}
        assert bench.errors(bert(pooling=1, tensors=["dense_2.weight"]), source=source) == set()


class TestPair:
    @pytest.mark.parametrize(
        ("flags", "expected"),
        [
            ({}, {"add_eos_token": True, "add_sep_token": False}),
            ({"add_eos": True}, {"add_sep_token": False}),
            ({"add_eos": True, "add_sep": False}, {}),
        ],
    )
    def test_bert(self, bench, flags, expected):
        model = bert(pooling=4, tensors=HEAD, **flags)
        assert bench.errors(model) == ({"pair-layout"} if expected else set())
        assert bench.repair(model) == expected

    def test_roberta_has_two_separators(self, bench):
        flags = {"pooling": 4, "tensors": HEAD, "add_bos": True, "add_eos": True}
        assert bench.repair(xlm_r(**flags)) == {"add_sep_token": True}
        assert bench.findings(xlm_r(add_sep=True, **flags)) == {}

    def test_an_embedders_pair_does_not_matter(self, bench):
        assert bench.findings(bert(pooling=1)) == {}

    def test_an_old_build_has_one_layout(self, bench):
        model = bert(pooling=4, tensors=HEAD, add_eos=True, add_sep=False)
        assert bench.repair(model, engines=["llama.cpp@b5649"]) == {}
        assert bench.remaining == {"pair-layout"}


class TestReranker:
    def test_healthy(self, bench):
        assert bench.findings(qwen3_reranker()) == {}
        assert bench.contract(qwen3_reranker()).answers == (257, 258)

    @pytest.mark.parametrize("prompt", [None, "no place for the inputs"])
    def test_without_its_prompt(self, bench, prompt):
        assert bench.errors(qwen3_reranker(rerank=prompt)) == {"rerank-prompt-missing"}
        written = bench.repair(qwen3_reranker(rerank=prompt))["tokenizer.chat_template.rerank"]
        assert "<Query>: {query}\n<Document>: {document}<|im_end|>\n" in written
        assert written.endswith("<|im_start|>assistant\n<think>\n\n</think>\n\n")

    def test_without_its_pooling(self, bench):
        assert bench.errors(qwen3_reranker(pooling=None)) == {"pooling-missing"}
        assert bench.repair(qwen3_reranker(pooling=3)) == {"qwen3.pooling_type": 4}

    def test_a_pair_reranker_is_served_with_a_flag_that_sets_the_pooling(self, bench):
        model = xlm_r(tensors=HEAD, add_bos=True, add_eos=True, add_sep=True)
        assert bench.findings(model) == {"pooling-missing": "warning"}

    def test_without_its_head(self, bench):
        assert bench.errors(qwen3_reranker(tensors=["token_embd.weight"])) == {"rerank-head-missing"}
        assert endmark.check(bench.file(qwen3_reranker(tensors=[]))).skipped[0].check == "rerank-head-missing"

    def test_an_unknown_one_without_any_layout_is_a_doubt(self, bench):
        model = Model(*QWEN_TOKENS, eos="<|im_end|>", pooling=4, tensors=["cls.output.weight"])
        assert bench.findings(model) == {"rerank-prompt-missing": "warning"}

    @pytest.mark.parametrize("pooling", [4, None])
    def test_its_parent_embedder_as_the_source_leaves_it_a_reranker(self, bench, pooling):
        model = xlm_r(tensors=HEAD, add_bos=True, add_eos=True, add_sep=True, **({"pooling": 4} if pooling else {}))
        source = bench.source(model, single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", pooling="cls")
        assert bench.findings(model, source=source)["source-disagrees"] == "warning"
        assert bench.repair(model, source=source) == ({} if pooling else {"bert.pooling_type": 4})

    def test_a_cross_encoder_that_pools_is_no_embedder(self, bench):
        model = xlm_r(pooling=2, tensors=["token_embd.weight"], add_bos=True, add_eos=True, add_sep=True)
        files = {"config_sentence_transformers.json": {"model_type": "CrossEncoder"}}
        source = bench.source(
            model, single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", pooling="cls", dense=1, files=files
        )
        assert "rerank-head-missing" in bench.errors(model, source=source)
        assert bench.repair(model, source=source) == {}

    def test_what_bert_loses(self, bench):
        flags = {"pooling": 4, "add_eos": True, "add_sep": False}
        segments = {"token_types.weight": (2, 4)}
        assert bench.errors(bert(tensors=["cls.output.weight"], **flags)) == {"pooler-dropped"}
        assert bench.errors(bert(tensors=HEAD | segments, **flags)) == {"segments-needed"}
        assert bench.errors(bert(tensors=HEAD | {"token_types.weight": (1, 4)}, **flags)) == set()
        assert bench.errors(bert(tensors=segments, pooling=1)) == set()

    def test_distilberts_head(self, bench):
        model = bert(tensors=HEAD, pooling=4, add_eos=True, add_sep=False)
        for model_type, errors in ("distilbert", {"rerank-head-differs"}), ("bert", set()):
            files = {"config.json": {"model_type": model_type}}
            source = bench.source(model, single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B [SEP]", files=files)
            assert bench.errors(model, source=source) == errors


@pytest.mark.parametrize(
    ("lowercase", "key", "engine", "severity"),
    [
        (True, None, "llama.cpp", "note"),
        (False, False, "llama.cpp", "note"),
        (False, False, "llama.cpp@b9222", "warning"),
    ],
)
def test_a_cased_model_in_an_engine_that_lowercases(bench, lowercase, key, engine, severity):
    model = bert(pooling=1, raw={} if key is None else {"tokenizer.ggml.normalizer.lowercase": (key, T.BOOL)})
    source = bench.source(model, single="[CLS] $A [SEP]")
    document = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    write_json(source / "tokenizer.json", document | {"normalizer": {"type": "BertNormalizer", "lowercase": lowercase}})
    assert bench.findings(model, source=source, engines=[engine]) == {"tokenizer-differs": severity}


@pytest.mark.parametrize(("engine", "errors"), [("ollama", {"tokenizer-normalizer"}), ("ollama@0.30", set())])
def test_the_embedder_that_ollama_does_not_lowercase_for(bench, engine, errors):
    nomic = Model(tokenizer="bert", arch="nomic-bert", pooling=1)
    assert (bench.errors(nomic, engines=[engine]), bench.errors(bert(pooling=1), engines=[engine])) == (errors, set())


def test_a_yes_no_reranker_in_vllm_needs_launch_flags(bench, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(bench.folder / "cache"))
    prompt = "{{ 7 * 7 }} '\\ \u00e9\n{document}|{query}\n"
    model = qwen3_reranker(rerank=prompt)
    model.tokens[-5:-3] = "yes", "no"
    assert bench.findings(model, engines=["vllm"]) == {"rerank-prompt-missing": "warning"}
    assert (
        bench.findings(model),
        bench.findings(bert(tensors=HEAD), engines=["vllm"]).get("rerank-prompt-missing"),
    ) == ({}, None)
    shown, flags = endmark.fix(bench.file(model), engines=["vllm"]).notes
    template = Path(shlex.split(flags)[-1]).read_text()
    assert (shown.endswith(template), '"classifier_from_token": ["no", "yes"]' in flags) == (True, True)
    assert Template(template).render(messages=[{"content": "q"}, {"content": "d"}]) == prompt.replace(
        "{document}|{query}", "d|q"
    )
