"""Sources on the hub, through the real `huggingface_hub` client."""

import pytest

from support.command import assert_refused, run, run_json
from support.engines import free_port
from support.headers import Model
from support.hub import OLD_COMMIT, Hub


@pytest.fixture
def hub(bench, tmp_path):
    with Hub(tmp_path / "home") as hub:
        source = bench.source(Model("<e>"), single="$A <e>", pooling="lasttoken", files={"vocab.json": {}})
        (source / "model.safetensors").write_bytes(bytes(1000))
        hub.publish("org/embedder", source)
        hub.publish("org/embedder", bench.source(Model("<e>"), pooling="cls"), OLD_COMMIT)
        yield hub


def pooling(*arguments, env):
    return run_json("show", *arguments, env=env)["contract"]["pooling"]


def test_only_the_small_files_are_fetched_and_only_once(hub):
    assert pooling("org/embedder", env=hub.env) == pooling("org/embedder", env=hub.env) == "last"
    small = sorted(name for name in hub.downloads() if name != "model.safetensors")
    assert all("Range" in headers for method, path, headers in hub.log if method == "GET" and "safetensors" in path)
    assert small == ["config.json", "modules.json", "tokenizer.json", "tokenizer_config.json"]


def test_revisions(hub, bench):
    assert pooling("org/embedder", "--revision", "v1", env=hub.env) == "cls"
    assert pooling(bench.file(Model("<e>")), "--source", "org/embedder@v1", env=hub.env) == "cls"
    assert_refused(run("show", "org/embedder@v9", env=hub.env), "no revision v9")


def test_a_page_as_the_source(hub, bench):
    model = bench.file(Model("<e>"))
    assert pooling(model, "--source", "https://huggingface.co/org/embedder/tree/v1", env=hub.env) == "cls"
    assert pooling(model, "--source", f"{hub.url}/org/embedder", "--revision", "v1", env=hub.env) == "cls"
    assert_refused(run("show", model, "--source", "hf.co/org/embedder:Q8_0", env=hub.env), "a whole repository")
    assert_refused(run("show", model, "--source", "ftp://me:secret@host/a/b", env=hub.env), "ftp://host/a/b: not a")


def test_the_cache_serves_when_offline_or_unreachable(hub):
    offline, unreachable = {"HF_HUB_OFFLINE": "1"}, {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert_refused(run("show", "org/embedder", env=hub.env | offline), "HF_HUB_OFFLINE")
    assert_refused(run("show", "org/embedder", env=hub.env | unreachable), "unreachable")
    assert hub.log == []
    pooling("org/embedder", env=hub.env)
    assert (
        pooling("org/embedder", env=hub.env | offline) == pooling("org/embedder", env=hub.env | unreachable) == "last"
    )


def test_gated_and_absent_repositories(hub):
    hub.gated.add("org/embedder")
    assert_refused(run("check", "org/embedder", env=hub.env), "gated")
    assert_refused(run("check", "org/absent", env=hub.env), "no such repository")
    assert pooling("org/embedder", env=hub.env | {"HF_TOKEN": "secret"}) == "last"


@pytest.mark.parametrize("name", ["bert-base-cased", "gpt2", "Qwen2.5-0.5B", "Model-GGUF:Q4_K_M", "gpt2@main"])
def test_a_hub_name_without_its_organisation_gets_a_hint_and_no_request(hub, bench, tmp_path, name):
    for arguments in [name], [bench.file(Model("<e>")), "--source", name]:
        result = run("check", *arguments, env=hub.env, cwd=tmp_path)
        assert_refused(result, "needs the organisation, as in google-bert/bert-base-cased")
    assert hub.log == []


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "./model", ".model", "a/b/c", "model/", "C:model"])
def test_a_missing_path_gets_no_hint_about_the_hub(hub, bench, tmp_path, name):
    for arguments in [name], [bench.file(Model("<e>")), "--source", name]:
        result = run("check", *arguments, env=hub.env, cwd=tmp_path)
        assert (result.returncode, result.stderr.endswith("no such file or folder\n")) == (2, True)
    assert hub.log == []
