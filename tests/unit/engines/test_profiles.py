"""Engine profiles: each is one file, and nothing else asks which engine it has."""

import re
import runpy
from pathlib import Path

import pytest
from gguf import GGUFValueType as T

import endmark
from endmark.engines.registry import PROFILES
from support.command import run, run_json
from support.headers import Model, chatml, healthy_chat, never_stops
from support.retrievers import qwen3_embedding
from support.sources import generation
from support.templates import turns

# An engine of which we know only that it stops on the EOS key.
MADE_UP = """
from endmark.contract.values import AppliedContract, AppliedStops
from endmark.engines.profile import EngineView, Profile
from endmark.formats.gguf import keys

def read(model, kind):
    eos = model.metadata.token(keys.EOS)
    stops = AppliedStops((eos,), reads_only_eos_key=True)
    return EngineView(AppliedContract({"stop": stops, "eos": eos}), id_keys=(keys.EOS,))

PROFILE = Profile(name="made-up", read=read)
"""


def test_a_new_engine_is_one_file(bench, monkeypatch):
    (bench.folder / "made_up.py").write_text(MADE_UP)
    monkeypatch.setitem(PROFILES, "made-up", runpy.run_path(bench.folder / "made_up.py")["PROFILE"])
    model, fixed = bench.file(healthy_chat(eos="<|endoftext|>")), bench.folder / "fixed.gguf"
    assert run_json("show", model)["engines"]["made-up"]["stop"] == [259]
    assert "made-up" in run("check", "--help").stdout
    for engine in "made-up", "all":
        findings = run_json("check", model, "--engine", engine)["models"][0]["findings"]
        (finding,) = (finding for finding in findings if "made-up" in finding["engines"])
        assert (finding["rule"], finding["severity"]) == ("stop-missing", "error")
    (skipped, _) = endmark.check(model, engines=["made-up"]).skipped
    assert (skipped.check, "whether EOS is appended" in skipped.reason) == ("made-up", True)
    assert run("fix", model, "--engine", "made-up", "-o", fixed).returncode == 0
    assert run_json("diff", model, fixed, "--engine", "made-up")["differences"][0]["b"] == [261]


def test_no_name_of_an_engine_steers_logic_outside_its_own_file():
    source = Path(endmark.__file__).parent
    named = re.compile(rf"""(==|!=| in) [(\[{{]?["']({"|".join(map(re.escape, PROFILES))})["']|is_vllm|flavour""")
    others = (
        path for path in source.rglob("*.py") if path.parent.name not in ("engines", "llama_cpp", "backends", "plugins")
    )
    assert [path.name for path in others if named.search(path.read_text(encoding="utf-8"))] == []


def test_one_repair_for_all_engines(bench):
    model = Model(
        "<e>", "<a>", "<turn|>", arch="qwen3", eos="<e>", sep="<e>", pooling=0, template=chatml("<turn|>", "<a>")
    )
    assert bench.errors(model) == set()
    bench.repair(model, engines=["all"])
    assert [name for name in PROFILES if not endmark.check(bench.repaired, engines=[name]).ok] == []
    assert endmark.show(bench.repaired).engines["llama.cpp@b5649"].stop == (259, 261)


def test_vllm_loses_an_embedders_suffix(bench):
    model, vllm = qwen3_embedding(add_eos=True), {"engines": ["vllm"]}
    assert bench.errors(model, source=bench.source(model, pooling="lasttoken"), **vllm) == {"suffix-missing"}
    assert (
        bench.errors(model, source=bench.source(model, single="$A <|endoftext|>", pooling="lasttoken"), **vllm) == set()
    )
    model, parts = (
        qwen3_embedding(name="e5", add_eos=True),
        {"add_eos_token": True, "tokenizer_class": "LlamaTokenizer"},
    )
    assert bench.errors(model, source=bench.source(model, pooling="lasttoken", **parts), **vllm) == {"suffix-missing"}
    own_code = bench.source(model, pooling="lasttoken", auto_map={"AutoTokenizer": ["a.B"]}, **parts)
    assert bench.errors(model, source=own_code, **vllm) == set()


def test_a_separator_between_turns_is_no_end(bench):
    body = "{{ m.role }}: {{ m.content }}{{ CLOSER if m.role == 'assistant' else '\\n' }}"
    default = "{% if sep_token is not defined %}{% set sep_token = '<|sep|>' %}{% endif %}"
    by_variable = turns(body.replace("CLOSER", "sep_token"), "assistant: ", lead=default)
    assert bench.errors(Model("<|sep|>", tokenizer="llama", eos=2, template=by_variable)) == set()
    spelled = turns(body.replace("CLOSER", "'<|end_of_sentence|>'"), "assistant: ")
    ernie = Model("<|begin_of_sentence|>", "<|end_of_sentence|>", tokenizer="llama", eos=2, template=spelled)
    assert (
        bench.errors(ernie)
        == bench.errors(ernie, source=bench.source(ernie, files=generation(2), single="<s> $A"))
        == set()
    )
    assert bench.errors(Model("<|end_of_sentence|>", tokenizer="llama", eos=2, template=spelled)) == {"stop-missing"}


@pytest.mark.parametrize(
    ("tags", "rules"),
    [
        (["retrieval-augmented-generation"], set()),
        (["text-generation", "information-retrieval"], set()),
        (["retrieval"], {"pooling-missing"}),
        (["text-generation", "sentence-similarity"], {"pooling-missing"}),
    ],
)
def test_tags_that_speak_of_retrieval(bench, tags, rules):
    assert set(bench.findings(healthy_chat(raw={"general.tags": (tags, T.ARRAY, T.STRING)}))) == rules


def test_a_model_that_is_not_causal_keeps_its_suffix(bench):
    model = healthy_chat(add_eos=True, raw={"llama.attention.causal": (False, T.BOOL)})
    assert (endmark.show(bench.file(model)).kind, bench.repair(model)) == ("embedding", {})
    diffusion = healthy_chat(arch="llada", raw={"llada.attention.causal": (False, T.BOOL)})
    assert (endmark.show(bench.file(diffusion)).kind, bench.findings(diffusion)) == ("chat", {})


def test_ollama_corrects_the_tokenizer_of_its_own_gemma_4(bench):
    settings = {"bos": "<bos>", "eos": "<eos>", "add_bos": False, "pre": "gemma4"}
    model = Model("<bos>", "<eos>", tokenizer="llama", arch="gemma4", **settings)
    report = endmark.check(bench.file(model), engines=["ollama"])
    assert (report.ok, [finding for finding in report.findings if "ollama" in finding.engines]) == (True, [])
    assert bench.errors(model) == {"prefix-missing"}


@pytest.mark.parametrize("kept", ["dense_2.weight", "dense_3.weight"])
def test_an_embedder_with_only_some_dense_layers(bench, kept):
    model = Model(tokenizer="llama", arch="gemma-embedding", name="Embeddinggemma 300m", pooling=1, tensors=[kept])
    assert bench.errors(model) == {"dense-dropped"}


def test_a_folder_is_checked_for_the_engines_that_run_one(bench):
    settings = {"eos_token": "<|endoftext|>", "chat_template": chatml("<|fertig|>")}
    assert not endmark.check(bench.source(never_stops(), files=generation(259), **settings)).ok
    assert endmark.check(bench.source(never_stops(), files=generation([259, 261]), **settings)).ok
