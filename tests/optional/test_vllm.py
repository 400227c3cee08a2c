"""Real vLLM on a CPU: a GGUF whose EOS is 2 beside a folder that says 0. `run.sh` sets it up."""

import json
import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import anthropic
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

import endmark
from endmark.engines.registry import PROFILES
from endmark.formats.template import shapes
from endmark.formats.template.lenient import with_prelude
from endmark.formats.template.render import render_probes
from support.agent_chats import public_templates
from support.bench import found
from support.command import run, run_json
from support.engines import CACHE, endmark_server, free_port, running
from support.headers import chatml
from support.hub import OLD_COMMIT, Hub
from support.real_models import MINILM, MS_MARCO, SMOL, converted, editable_copy, snapshot
from support.texts import PASSAGES, QUERIES, TEXTS, cosines, embed, rerank

PYTHON = CACHE / "vllm" / "bin" / "python"
ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
OFF = {"ENDMARK_VLLM": "0"}
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
RIGHT_ANSWER = ("The capital of France is Paris.", "stop", 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    zero = {"eos_token_id": 0}
    changes = {"tokenizer_config": {"eos_token": "<|endoftext|>"}, "config": zero, "generation_config": zero}
    folder = editable_copy(SMOL, tmp_path_factory.mktemp("vllm") / "source", **changes)
    for name in "special_tokens_map.json", "model.safetensors":
        (folder / name).unlink()
    return folder


@contextmanager
def vllm(arguments, log, env=None, context=512):
    port = free_port()
    cpu = ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--max-model-len", context, "--enforce-eager"]
    command = [PYTHON, Path(__file__).with_name("cpu_patches.py"), "serve", *arguments, *cpu]
    with log.open("w") as output:
        options = {"env": os.environ | ENV | (env or {}), "stdout": output, "stderr": output, "seconds": 900}
        with running(command, port, **options) as server:
            yield server


def answer(server, **fields):
    reply = server.post("/v1/chat/completions", json=QUESTION | {"max_tokens": 16} | fields).json()
    choice = reply["choices"][0]
    return choice["message"]["content"], choice["finish_reason"], reply["usage"]["completion_tokens"]


def probe(server, *source, model=None):
    found = run_json("probe", server.url, "--model", model or converted(SMOL, "f16"), *source)["checks"]
    return {check["name"]: check["status"] for check in found}


class TestBehindServe:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, folder, tmp_path_factory):
        model = converted(SMOL, "f16")
        with (
            vllm([model, "--tokenizer", folder], tmp_path_factory.mktemp("behind") / "log", OFF) as engine,
            endmark_server(model, "--source", folder, "--upstream", engine.url) as server,
        ):
            server.engine = engine
            yield server

    def test_serve_fixes_the_wrong_eos(self, server, folder):
        assert answer(server.engine)[2] > RIGHT_ANSWER[2]
        assert answer(server) == RIGHT_ANSWER
        assert {name for name, status in probe(server, "--source", folder).items() if status == "fail"} == {"ids"}

    @pytest.mark.parametrize(
        ("path", "prompt"), [("/v1/chat/completions", QUESTION), ("/v1/completions", {"prompt": "One, two, one, two,"})]
    )
    def test_its_own_fields(self, server, path, prompt):
        def both(**fields):
            """Our reply, once it is seen to be the engine's own."""
            body = prompt | {"max_tokens": 5, "temperature": 0, "return_token_ids": True} | fields
            ours, its = (each.post(path, json=body).json() for each in (server, server.engine))
            choice = ours["choices"][0]
            assert (choice["token_ids"], ours.keys()) == (its["choices"][0]["token_ids"], its.keys())
            return ours | choice | {"text": choice.get("text") or choice["message"]["content"]}

        plain = both()
        assert both(repetition_penalty=2.0)["token_ids"] != plain["token_ids"]
        word = plain["text"].split()[1]
        assert both(stop=word, include_stop_str_in_output=True)["text"] == both(stop=word)["text"] + word
        assert len(both(prompt_logprobs=1)["prompt_logprobs"]) == len(plain["prompt_token_ids"])
        assert both(truncate_prompt_tokens=3)["usage"]["prompt_tokens"] == 3

    def test_the_other_dialects(self, server):
        client = anthropic.Anthropic(base_url=server.url, api_key="none")
        request = {"model": "any", "messages": QUESTION["messages"]}
        greedy = {"max_tokens": 16, "extra_body": {"temperature": 0}}
        with client.messages.stream(**request, **greedy) as stream:
            counted = next(iter(stream)).message.usage.input_tokens
            said = stream.get_final_message()
        assert (said.content[0].text, said.stop_reason, said.usage.output_tokens) == (RIGHT_ANSWER[0], "end_turn", 8)
        assert client.messages.count_tokens(**request).input_tokens == counted
        assert client.messages.create(**request, **greedy, stop_sequences=[" of"]).stop_sequence == " of"
        reply = server.post("/v1/responses", json={"input": QUESTION["messages"], "temperature": 0}).json()
        assert (reply["output"][0]["content"][0]["text"], reply["status"]) == (RIGHT_ANSWER[0], "completed")

    def test_what_agents_send(self, server, folder, tmp_path):
        overlong = {"input": "a " * 600, "stream": True}
        assert '"code":"context_length_exceeded"' in server.post("/v1/responses", json=overlong).text
        # With this template endmark takes the model for one that reasons, and matches stop strings itself.
        (template := tmp_path / "t.jinja").write_text(chatml() + "{# </think> #}")
        model = endmark.fix(converted(SMOL, "f16"), template=template, output=tmp_path / "m.gguf").output
        with endmark_server(model, "--source", folder, "--upstream", server.engine.url) as other:
            assert answer(other, stop=" France") == answer(server, stop=" France") == ("The capital of", "stop", 4)

    def test_the_other_routes(self, server):
        assert server.post("/apply-template", json=QUESTION).json()["prompt"].endswith("<|im_start|>assistant\n")
        assert "vllm:" in server.get("/metrics").text
        assert (server.get("/").status_code, server.get("/slots").status_code) == (404, 404)
        assert server.post("/infill", json={"input_prefix": "", "input_suffix": ""}).status_code == 501


def test_the_plugin_fixes_the_wrong_eos(folder, tmp_path):
    with vllm([converted(SMOL, "f16"), "--tokenizer", folder], tmp_path / "log") as engine:
        assert answer(engine) == RIGHT_ANSWER
        assert answer(engine, ignore_eos=True)[1:] == ("length", 16)
        for end in "0", "2":
            assert answer(engine, min_tokens=4, logit_bias={end: 100})[1:] == ("stop", 5)
    assert (tmp_path / "log").read_text().count("endmark: the GGUF's EOS is <|im_end|> (2)") == 1


def test_export_fixes_the_wrong_eos(folder, tmp_path):
    printed = run("export", converted(SMOL, "f16"), "--source", folder, "-o", tmp_path / "out").stdout
    with vllm(shlex.split(printed.splitlines()[-1])[2:], tmp_path / "log", OFF) as engine:
        assert answer(engine) == RIGHT_ANSWER
        passed = (
            "answers-stop",
            "stop-ids",
            "ignore-eos",
            "min-tokens",
            "stop-token-ids",
            "one-bos",
            "token-id-prompt",
        )
        failed = ("special-stop-string", "user-text-stays-text")
        assert probe(engine).items() >= (dict.fromkeys(passed, "pass") | dict.fromkeys(failed, "fail")).items()
        # transformers 5 drops the step of SmolLM2's pre-tokenizer that splits digits.
        assert probe(engine, model=SMOL).items() >= {"ids": "fail", "chats": "pass", "logprobs": "pass"}.items()


def test_configurations_without_loading_weights(folder, tmp_path):
    """A remote model, a tokenizer without EOS, a model that is no GGUF, and a header that cannot be read."""
    script = """
import json, sys
from vllm.engine.arg_utils import EngineArgs
for options in json.loads(sys.argv[1]):
    print("ENDS", EngineArgs(**options).create_model_config().try_get_generation_config()["eos_token_id"])
"""
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "m-F16.gguf").symlink_to(converted(SMOL, "f16"))
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    null = editable_copy(SMOL, tmp_path / "null", tokenizer_config={"eos_token": None})
    (null / "special_tokens_map.json").unlink()
    cases = [
        {"model": "org/repo:F16", "tokenizer": str(folder), "revision": "v1", "download_dir": str(tmp_path / "dl")},
        {"model": str(converted(SMOL, "f16")), "tokenizer": str(null)},
        {"model": str(folder)},
        {"model": str(tmp_path / "broken.gguf"), "tokenizer": str(folder)},
    ]
    with Hub(tmp_path / "home") as hub:
        hub.publish("org/repo", folder)
        hub.publish("org/repo", tmp_path / "repo", OLD_COMMIT)
        command = [PYTHON, "-c", script, json.dumps(cases)]
        result = subprocess.run(command, env=os.environ | ENV | hub.env, capture_output=True, text=True)
    printed = result.stdout + result.stderr
    assert [line[5:] for line in printed.splitlines() if line.startswith("ENDS")] == ["[0, 2]", "[2]", "0", "0"], (
        printed[-3000:]
    )
    assert ("EOS was None" in printed, printed.count("runs as before"), hub.sent < 10 << 20) == (True, 1, True)


def test_an_embedder_behind_serve(tmp_path):
    texts, model = list(TEXTS.values()), converted(MINILM, "f16")
    right = SentenceTransformer(str(snapshot(MINILM)), device="cpu").encode(texts)
    with vllm([snapshot(MINILM), "--runner", "pooling"], tmp_path / "log", context=256) as engine:
        expected = {"embedding-suffix": "pass", "token-id-input": "pass", "truncation-keeps-suffix": "skip"}
        assert probe(engine, model=model).items() >= expected.items()
        with endmark_server(model, "--source", MINILM, "--upstream", engine.url, "--truncate") as server:
            assert cosines(embed(server, texts), right).min() > 0.999


def test_a_reranker_behind_serve(tmp_path):
    right = CrossEncoder(str(snapshot(MS_MARCO)), device="cpu").predict([(QUERIES[0], text) for text in PASSAGES])
    with (
        vllm([snapshot(MS_MARCO), "--runner", "pooling"], tmp_path / "log") as engine,
        endmark_server(converted(MS_MARCO), "--source", MS_MARCO, "--upstream", engine.url, "--truncate") as server,
    ):
        assert abs(rerank(server, QUERIES[0], PASSAGES) - right).max() < 0.05


def test_the_flags_for_a_yes_no_reranker(tmp_path):
    folder, tokenizer = tmp_path / "Qwen3-Reranker-Tiny", AutoTokenizer.from_pretrained(snapshot(SMOL))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32, "vocab_size": 49152}
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert found(endmark.check(folder), "warning")["rerank-prompt-missing"] == "warning"
    printed = run("fix", folder, "--engine", "vllm", env={"ENDMARK_CACHE": str(tmp_path / "cache")}).stdout
    flags = shlex.split(printed.partition("start vllm with: ")[2].splitlines()[0])
    contract = endmark.show(folder).contract

    def probability_of_yes(document):
        prompt = contract.prompt.replace("{query}", QUERIES[0]).replace("{document}", document)
        logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1, list(contract.answers)]
        return logits.softmax(0)[0].item()

    right = list(map(probability_of_yes, PASSAGES[:4]))
    with vllm([folder, *flags], tmp_path / "log") as engine:
        assert rerank(engine, QUERIES[0], PASSAGES[:4]) == pytest.approx(right, abs=1e-3)
    assert max(right) - min(right) > 0.02


_CONTENT_FORMATS = """
import json, sys
from vllm.renderers.hf import _detect_content_format, _detect_developer_role_support
for template in json.load(sys.stdin):
    print("#", _detect_content_format(template, default="string") == "openai", _detect_developer_role_support(template))
"""


def test_which_shapes_it_passes_on():
    templates = [{"default": text} for text in public_templates(None).values()]
    templates += [with_prelude(each, render_probes(each)) for each in templates]
    texts = [each["default"] for each in templates]
    printed = subprocess.run([PYTHON, "-c", _CONTENT_FORMATS], input=json.dumps(texts), capture_output=True, text=True)
    passed_on = [set(PROFILES["vllm"].passes_on(each["default"], render_probes(each))) for each in templates]
    predicted = [f"# {shapes.USER_PARTS in each} {shapes.DEVELOPER in each}" for each in passed_on]
    assert [line for line in printed.stdout.splitlines() if line.startswith("#")] == predicted
