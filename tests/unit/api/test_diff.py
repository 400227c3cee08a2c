"""How two models differ."""

import pytest

import endmark
from support.command import assert_refused, run, run_json
from support.headers import USER_DEFINED, chatml, healthy_chat, never_stops
from support.ollama import write_ollama_model
from support.retrievers import HEAD, bert, qwen3_embedding, qwen3_reranker
from support.sources import generation


def fields(a, b, **options):
    forward, backward = endmark.diff(a, b, **options), endmark.diff(b, a, **options)
    assert {(c.field, str(c.a), str(c.b)) for c in forward} == {(c.field, str(c.b), str(c.a)) for c in backward}
    return {change.field: (change.a, change.b) for change in forward}


def test_the_command(bench):
    broken, fixed = bench.file(never_stops()), bench.file(never_stops(eot="<|fertig|>"))
    document = run_json("diff", broken, fixed)
    assert "<|fertig|> (261)" in document["differences"][0].pop("message")
    assert document == {"schema": 1, "differences": [{"field": "stop", "a": [259], "b": [259, 261]}]}
    assert (run("diff", broken, fixed).returncode, run("diff", fixed, fixed).returncode) == (1, 0)
    assert_refused(run("diff", broken, bench.folder / "absent.gguf"), "no such file")
    assert_refused(run("diff", broken, fixed, "--engine", "vllm"), "--source")


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (healthy_chat(name="One"), healthy_chat(name="Two", tensors=["a"]), {}),
        (healthy_chat("<x>"), healthy_chat("<x>", fim_pad="<x>", eot="<|endoftext|>"), {}),
        (healthy_chat(), healthy_chat(eot=11), {"stop": ([259, 261], [11, 259, 261])}),
        (healthy_chat(), healthy_chat(eos=259), {"eos": (261, 259)}),
        (healthy_chat(), healthy_chat(bos=259, add_bos=True), {"prefix": ([], [259])}),
        (qwen3_embedding(), qwen3_embedding(add_eos=True), {"suffix": ([], [259])}),
        (bert(pooling=1), bert(pooling=2), {"pooling": ("mean", "cls")}),
        (
            bert(pooling=4, tensors=HEAD),
            bert(pooling=4, tensors=HEAD, add_eos=True, add_sep=False),
            {"pair": ([101, "A", 102, "B"], [101, "A", 102, "B", 102])},
        ),
        (qwen3_reranker(), qwen3_reranker(rerank=None), {"template": ('"{query}|{document}"', "none")}),
    ],
)
def test_two_files(bench, a, b, expected):
    assert fields(bench.file(a), bench.file(b)) == expected


def test_the_engine_matters(bench):
    a, b = bench.file(never_stops()), bench.file(never_stops(eot="<|fertig|>"))
    assert (fields(a, b, engine="transformers"), set(fields(a, b, engine="all"))) == ({}, {"stop"})


def test_a_healthy_gguf_and_its_source_are_the_same(bench):
    def model(**keys):
        return healthy_chat("<x>", "<y>", ("</s>", USER_DEFINED), **keys)

    source = bench.source(model(), eos_token="<|im_end|>", chat_template=chatml(), files=generation([261, 262]))
    assert fields(bench.file(model(eot="<x>")), source) == fields(bench.file(model(eot="<x>", eom="<y>")), source) == {}
    assert set(fields(bench.file(model()), source)) == {"stop"}
    source = bench.source(qwen3_embedding(), single="$A <|endoftext|>", pooling="lasttoken")
    assert fields(bench.file(qwen3_embedding(add_eos=True)), source) == {}
    assert fields(bench.file(qwen3_embedding()), source) == {"suffix": ([], [259])}


def test_two_folders_are_compared_in_the_engines_that_run_them(bench):
    settings = {"eos_token": "<|im_end|>", "chat_template": chatml()}
    a, b = (bench.source(healthy_chat(), files=generation(eos), **settings) for eos in ([259, 261], 259))
    assert fields(a, b) == {"stop": ([259, 261], [259])}


def test_an_ollama_model_with_its_stop_parameters(bench, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(bench.folder / "store"))
    write_ollama_model(bench.folder / "store", "m", never_stops(), params={"stop": ["<|fertig|>"]})
    assert fields(bench.file(never_stops()), "ollama:m") == {"stop": ([259], [259, 261])}
