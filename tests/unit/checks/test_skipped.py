"""What could not be compared is said, once."""

import pytest
from gguf import GGUFValueType as T

import endmark
from support.command import run, run_json
from support.headers import Model, chatml, healthy_chat
from support.ollama import write_ollama_model
from support.retrievers import HEAD, bert, qwen3_embedding, qwen3_reranker
from support.sources import write_source
from support.templates import GEMMA

CHAT = {"eos_token": "<|im_end|>", "chat_template": chatml()}


def reasons(report):
    return {each.check: each.reason for each in report.skipped}


def test_a_tokenizer_that_ollama_may_not_take_from_the_keys(bench, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(bench.folder / "store"))
    for architecture, is_skipped in ("qwen3", True), ("llama", False):
        write_ollama_model(bench.folder / "store", "m", model := healthy_chat(arch=architecture))
        report = endmark.check("ollama:m", source=write_source(bench.folder / "source", model, **CHAT))
        assert ("the tokenizer" in reasons(report).get("ollama", "")) == is_skipped


def test_a_reason_that_holds_for_several_engines_takes_one_line(bench):
    folder = bench.source(qwen3_embedding(), single="$A <|endoftext|>", pooling="lasttoken", dense=1)
    (line,) = (line for line in run("check", folder).stdout.splitlines() if line.startswith("skipped"))
    assert line.startswith("skipped[vllm, transformers, mlx-lm, sglang] could not verify the dense layers")
    assert len(endmark.check(folder).skipped) == 4


def test_diff_shows_a_doubled_bos_and_its_repair(bench):
    model = Model("<start_of_turn>", "<end_of_turn>", tokenizer="llama", bos=1, eos="<end_of_turn>", template=GEMMA)
    repair = endmark.fix(file := bench.file(model), engines=["ollama"], output=bench.folder / "fixed.gguf")
    assert [finding.rule for finding in repair.before.findings if finding.fixable] == ["prefix-doubled"]
    (change,) = endmark.diff(file, repair.output, engine="ollama")
    assert (change.field, change.a.count("<s>"), change.b.count("<s>")) == ("prefix", 2, 1)
    assert endmark.diff(file, repair.output) == []


def test_diff_says_what_it_could_not_compare(bench):
    file = bench.file(healthy_chat())
    assert "the tokenizer" in run_json("diff", file, file, "--engine", "transformers")["skipped"][0]["reason"]
    assert "skipped" not in run_json("diff", file, file)


def test_diff_shows_a_rerankers_head(bench):
    without_pooler = {name: shape for name, shape in HEAD.items() if name != "cls.weight"}
    files = (bench.file(bert(pooling=4, tensors=tensors)) for tensors in (HEAD, without_pooler))
    assert [change.field for change in endmark.diff(*files)] == ["rerank"]


def test_diff_shows_a_template_that_fails(bench):
    (change,) = endmark.diff(bench.file(healthy_chat(template="{% if")), bench.file(healthy_chat()))
    assert (change.field, "does not parse" in change.a, change.b) == ("template", True, "can chat")


def test_one_pooling_key_is_one_difference(bench):
    changes = endmark.diff(bench.file(healthy_chat()), bench.file(healthy_chat(pooling=1)), engine="ollama")
    assert [(change.a, change.b) for change in changes if change.field == "pooling"] == [(None, "mean")]


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_a_healthy_reranker_and_its_source_are_the_same(bench, engine):
    model = Model(
        tokenizer="bert",
        arch="modern-bert",
        pooling=4,
        tensors=HEAD,
        add_eos=True,
        add_sep=False,
    )
    config = {"config.json": {"model_type": "modernbert", "architectures": ["ModernBertForSequenceClassification"]}}
    source = bench.source(model, single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B [SEP]", files=config)
    assert endmark.diff(bench.file(model), source, engine=engine) == []


def test_the_order_of_a_yes_no_head(bench):
    def labelled(*labels):
        return qwen3_reranker(raw={"qwen3.classifier.output_labels": (list(labels), T.ARRAY, T.STRING)})

    assert (bench.errors(labelled("yes", "no")), bench.errors(labelled("no", "yes"))) == (
        set(),
        {"rerank-head-differs"},
    )
    assert "the order of yes and no" in reasons(endmark.check(bench.file(qwen3_reranker())))["llama.cpp"]
