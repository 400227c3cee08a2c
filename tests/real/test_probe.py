"""`probe` against real servers, and `verify`'s comparison of log-probabilities."""

import json
import re
import shlex
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from transformers import AutoTokenizer

from support import real_models
from support.architectures import tiny
from support.command import assert_refused, checks, failed, run
from support.engines import endmark_server, free_port, llama_server, newest_llama_server
from support.headers import chatml
from support.hub import LoopbackServer
from support.real_models import E5, SMOL, converted, editable_copy, quantized, rewrite

BASE = "llama.rope.freq_base"
STOCK_LLAMA_SERVER = {"min-tokens", "stop-token-ids", "special-stop-string", "user-text-stays-text"}


def faults(found):
    return {name for name in failed(found) if not found[name].get("lacking_feature")}


def statuses(found):
    return [found[name]["status"] for name in ("ids", "chats", "logprobs")]


@contextmanager
def with_only_chat(server):
    """The same server as those that have nothing but OpenAI's chat route, and give tokens as text."""

    class Front(LoopbackServer):
        def answer(self, request):
            if request.path not in ("/v1/models", "/v1/chat/completions"):
                return 404, {}, b""
            reply = httpx.request(request.command, server.url + request.path, content=request.body, trust_env=False)
            without_ids = json.loads(
                reply.content, object_hook=lambda it: {k: it[k] for k in it if k != "id" or "logprob" not in it}
            )
            return reply.status_code, {}, json.dumps(without_ids).encode()

    with Front() as front:
        yield front


def test_probe_tells_servers_apart():
    model = converted(SMOL, "q8_0")
    for build, status in ("b5649", "fail"), ("b9222", "pass"):
        with llama_server(model, build=build) as server:
            found = checks("probe", server.url, "--model", model)
            assert (found["ignore-eos"]["status"], found["min-tokens"]["status"]) == (status, "fail")
            assert checks("probe", server.url)["ignore-eos"]["status"] == "skip"
    with endmark_server(model, "-c", 512, "--api-key", "key") as server:
        assert_refused(run("probe", server.url), "401")
        found = checks("probe", f"{server.url}/v1", "--model", model, "--api-key", "key")
    assert [check["status"] for check in found.values()] == ["skip"] * 3 + ["pass"] * 9 + ["skip"] * 4
    assert_refused(run("probe", f"http://127.0.0.1:{free_port()}"), "does not answer")


def test_probe_an_embedder(tmp_path):
    model, source = real_models.last_token_smol(), ("--source", real_models.last_token_source(tmp_path / "source"))
    with llama_server(model, "--embeddings") as server:
        assert failed(checks("probe", server.url, "--model", model, *source)) == {"embedding-suffix"}
    with endmark_server(model, "-c", 64, *source) as server:
        found = checks("probe", server.url, "--model", model, *source)
    assert [check["status"] for check in found.values()] == ["pass"] + ["skip"] * 11 + ["pass"] * 4


@pytest.mark.parametrize(("pooling", "wrong"), [("mean", set()), ("cls", {"pooling"})])
def test_a_wrong_pooling(pooling, wrong):
    with llama_server(converted(E5, "f16"), "--embeddings", "--pooling", pooling) as server:
        for model in converted(E5, "f16"), E5:
            found = checks("probe", server.url, "--model", model)
            assert (failed(found), found["embedding-suffix"]["status"]) == (wrong, "pass")
            assert "cosine" in found["pooling"]["detail"]


def test_a_wrong_template_and_tokenizer_are_told_from_features(tmp_path):
    (tmp_path / "other.jinja").write_text(chatml())
    wrong = ("--chat-template-file", tmp_path / "other.jinja", "--override-kv", "tokenizer.ggml.pre=str:llama-bpe")
    # The context is too short for `logprobs`, which would take most of the time.
    with llama_server(converted(SMOL), "-c", 256, *wrong) as server:
        printed = run("probe", server.url, "--model", SMOL).stdout
        parts = [set(re.findall(r"^([\w-]+) +fail", part, re.MULTILINE)) for part in printed.split("\n\n")]
        assert parts == [{"ids", "chats"}, STOCK_LLAMA_SERVER, set()], printed
        assert re.search(r'in \[user\] the engine gives "<\|im_start\|>\|user.*source "<\|im_start\|>\|system', printed)
        with with_only_chat(server) as front:
            found = checks("probe", front.url, "--model", SMOL)
        assert statuses(found) == ["fail", "fail", "skip"]
        assert "part at the default system message" in found["chats"]["detail"]


@pytest.mark.parametrize(("flags", "logprobs"), [((), "pass"), (("--rope-freq-base", 10000), "fail")])
def test_a_server_with_only_a_chat_route(flags, logprobs):
    with llama_server(converted(SMOL), "-c", 1024, *flags) as server, with_only_chat(server) as front:
        assert statuses(checks("probe", front.url, "--model", SMOL)) == ["pass", "pass", logprobs]


def test_a_server_that_tokenizes_with_transformers(tmp_path):
    """As vLLM does. The advice is tried too."""

    class Tokenizing(LoopbackServer):
        def answer(self, request):
            text = json.loads(request.body or "{}").get("prompt")
            reply = (
                {"tokens": tokenizer.encode(text)} if request.path == "/tokenize" and text else {"data": [{"id": "m"}]}
            )
            return 200, {}, json.dumps(reply).encode()

    generic = editable_copy(SMOL, tmp_path / "generic", tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast"})
    for folder, detail in (
        (SMOL, 'set tokenizer_class to "PreTrainedTokenizerFast"'),
        (generic, "gives the source's ids"),
    ):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        with Tokenizing() as server:
            assert detail in checks("probe", server.url, "--model", SMOL)["ids"]["detail"]


def test_an_old_build_takes_ids_only_on_its_own_route():
    model, source = tiny("qwen2")
    with llama_server(model, build="b5649") as server:
        assert checks("probe", server.url, "--model", source)["logprobs"]["status"] == "pass"


def test_it_is_worse_on_this_server(tmp_path):
    """The README's row, on a quantized file."""
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    row = next(line for line in readme.splitlines() if line.startswith("| It is worse on this server"))
    probe, fix = re.findall("`endmark ([^`]+)`", row.replace("org/model", SMOL))
    broken = rewrite(quantized(SMOL, "Q4_K_M"), tmp_path / "model.gguf", {BASE: None})
    with newest_llama_server(broken) as server:
        assert faults(checks(*shlex.split(probe.replace("http://127.0.0.1:8080", server.url)))) == {"logprobs"}
    assert run(*shlex.split(fix), cwd=tmp_path).returncode == 0
    with newest_llama_server(fixed := tmp_path / "fixed.gguf") as server:
        found = checks("probe", server.url, "--model", fixed, "--source", SMOL)
    assert (statuses(found), faults(found)) == (["pass"] * 3, set())


@pytest.mark.parametrize(
    ("name", "key", "weights"),
    [
        ("gemma3_text", "gemma3.attention.sliding_window", "GGUF's own"),
        ("glm4", "glm4.rope.dimension_count", "source's"),
    ],
)
def test_verify_compares_log_probabilities(tmp_path, name, key, weights):
    (model, source), options = tiny(name), ("--backend", "embedded", "--max-tokens", 1)
    healthy = checks("verify", model, "--source", source, *options)["logprobs"]
    assert (healthy["status"], f"with the {weights} weights" in healthy["detail"]) == ("pass", True), healthy
    broken = checks("verify", rewrite(model, tmp_path / "m.gguf", {key: None}), "--source", source, *options)[
        "logprobs"
    ]
    assert (broken["status"], "see hyperparameter-" in broken["detail"]) == ("fail", True)
