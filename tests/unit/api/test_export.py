"""The files that `export` writes."""

import json

import pytest

import endmark
from support.command import assert_refused, run
from support.folders import everything_in
from support.headers import chatml, healthy_chat
from support.retrievers import qwen3_embedding

FILES = {"config.json": {"model_type": "llama"}, "generation_config.json": {"eos_token_id": 259, "top_k": 7}}


@pytest.mark.parametrize("theirs", ["<|endoftext|>", None])
def test_the_folder_agrees_with_the_gguf(bench, tmp_path, theirs):
    model, folder = bench.file(healthy_chat()), tmp_path / "out dir"
    source = bench.source(healthy_chat(), eos_token=theirs, chat_template=chatml(), files=FILES)
    assert "endmark export" in run("check", model, "--source", source, "--engine", "vllm").stdout
    result = run("export", model, "--source", source, "-o", folder)
    assert result.stdout.splitlines()[-1].startswith("vllm serve ")
    assert json.loads((folder / "generation_config.json").read_text()) == {"eos_token_id": [261, 259], "top_k": 7}
    assert endmark.check(model, source=folder, engines=["vllm"]).findings == ()
    assert_refused(run("export", model, "--source", source, "-o", folder), "--force")
    assert_refused(run("export", model, "--source", source, "-o", source, "--force"), "source's own files")


def test_the_post_processor_follows_the_contract(bench, tmp_path):
    source = bench.source(qwen3_embedding(), files=FILES)
    endmark.export(bench.file(qwen3_embedding()), tmp_path / "out", source=source, overrides={"add_eos": True})
    single = json.loads((tmp_path / "out" / "tokenizer.json").read_text())["post_processor"]["single"]
    assert [item["id"] for entry in single for item in entry.values()] == ["A", "<|endoftext|>"]


def test_a_template_that_would_not_stop_gives_way_to_the_ggufs(bench, tmp_path):
    model = healthy_chat("<z>")
    source = bench.source(model, eos_token="<|endoftext|>", chat_template=chatml("<z>"), files=FILES)
    endmark.export(bench.file(model), tmp_path / "out", source=source)
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == chatml()
    assert endmark.check(tmp_path / "out").ok


@pytest.mark.parametrize("pooling", [None, "lasttoken", "mean"])
def test_the_pooling_goes_along(bench, tmp_path, pooling):
    source = bench.source(qwen3_embedding(), pooling=pooling, dense=1, files=FILES | {"2_Dense/config.json": {}})
    model, overrides = bench.file(qwen3_embedding(add_eos=True)), {"pooling": "last"}
    endmark.export(model, tmp_path / "out", source=source, overrides=overrides)
    written = endmark.show(tmp_path / "out")
    assert (written.kind, written.contract.pooling, written.contract.suffix) == ("embedding", "last", (259,))
    assert (tmp_path / "out" / "2_Dense" / "config.json").exists() == bool(pooling)
    assert endmark.check(model, source=tmp_path / "out", engines=["vllm"]).ok


def test_an_unhealthy_folder_is_refused(bench, tmp_path):
    source = bench.source(healthy_chat(), files=FILES | {"config.json": {"model_type": "llama", "vocab_size": 200}})
    assert_refused(run("export", bench.file(healthy_chat()), "--source", source, "-o", tmp_path / "out"), "healthy")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "stale",
    [
        *("model.safetensors", "adapter_config.json", "special_tokens_map.json", "chat_template.json"),
        "additional_chat_templates/default.jinja",
    ],
)
def test_force_refuses_another_models_files_and_deletes_nothing(bench, tmp_path, stale):
    model, source = bench.file(healthy_chat()), bench.source(healthy_chat(), files=FILES)
    for _ in range(2):
        endmark.export(model, folder := tmp_path / "out", source=source, force=True)
    (folder / stale).parent.mkdir(exist_ok=True)
    (folder / stale).write_text("{}")
    before = everything_in(folder)
    assert_refused(run("export", model, "--source", source, "-o", folder, "--force"), f"{stale} is not part")
    assert everything_in(folder) == before
