"""Engine profiles against the engines themselves."""

import pytest
from transformers import AutoTokenizer

import endmark
from endmark.engines.llama_cpp.builds import BUILDS
from support import engines, real_models
from support.headers import Model, healthy_chat
from support.profiles import compare, compare_generated
from support.real_models import converted

REPOS = [getattr(real_models, name) for name in ("SMOL", "MINILM", "E5", "MS_MARCO", "XLM_R", "ROBERTA", "FLAN")]


@pytest.fixture(params=engines.BUILDS)
def peer(request):
    prefix = engines.llama_cpp(request.param)
    build = next(build for build in BUILDS if build.name == request.param)
    return f"llama.cpp@{build.name}", build, engines.vocabulary_oracle(prefix / "include", prefix / "lib")


def test_corpus_vocabularies(corpus, peer):
    paths = sorted((corpus / "vocab").glob("*.gguf"))
    assert len(paths) >= 12
    for path in paths:
        assert compare(path, *peer), path.name
        assert endmark.check(path).ok, path.name


@pytest.mark.parametrize("repo", REPOS)
def test_real_models(repo, peer):
    assert compare(converted(repo), *peer)


def test_generated_headers(tmp_path, peer):
    compare_generated(tmp_path, *peer)


@pytest.mark.parametrize(
    "model",
    [
        healthy_chat(raw={"tokenizer.ggml.eos_token_id": (261, 5)}),
        healthy_chat(raw={"tokenizer.ggml.add_bos_token": (0, 0)}),
        healthy_chat(pre="glm4", add_bos=True),
    ],
)
def test_files_that_llama_cpp_refuses_load_after_the_repair(bench, peer, model):
    oracle = peer[2]
    assert oracle(bench.file(model)) is None
    bench.repair(model)
    assert oracle(bench.repaired)["stop"] == [259, 261]


@pytest.mark.parametrize("model", [healthy_chat("<x>", "<x>"), healthy_chat(name="Phi-3")])
def test_unloadable_vocabularies_really_are(bench, peer, model):
    assert peer[2](bench.file(model)) is None
    assert bench.errors(model) == {"vocabulary-unloadable"}


@pytest.mark.parametrize("repo", REPOS)
def test_a_sources_contract_is_what_its_tokenizer_does(repo):
    tokenizer = AutoTokenizer.from_pretrained(real_models.snapshot(repo))
    first, second = (tokenizer(text, add_special_tokens=False).input_ids for text in ("red", "apple"))
    for contract in endmark.show(repo).contract, endmark.show(converted(repo), source=repo).contract:
        assert [*contract.prefix, *first, *contract.suffix] == tokenizer("red").input_ids
        laid_out = [{"A": first, "B": second}.get(item, [item]) for item in contract.pair or "AB"]
        assert [token for part in laid_out for token in part] == tokenizer("red", "apple").input_ids


@pytest.mark.parametrize("repo", REPOS)
def test_fresh_conversions_raise_no_false_alarm(repo):
    expected = {"pooler-dropped", "segments-needed"} if repo == real_models.MS_MARCO else set()
    for source in None, repo:
        findings = endmark.check(converted(repo), source=source).findings
        assert {finding.rule for finding in findings if finding.severity == "error"} == expected
    assert endmark.check(repo).ok


def test_another_real_models_source_is_refused():
    with pytest.raises(endmark.EndmarkError, match="another model's source"):
        endmark.check(converted(real_models.SMOL), source=real_models.ROBERTA)


@pytest.mark.parametrize("add_eos", [None, False, True])
@pytest.mark.parametrize("add_bos", [None, False, True])
@pytest.mark.parametrize("tokenizer", ["gpt2", "llama"])
def test_transformers(tmp_path, tokenizer, add_bos, add_eos):
    flags = {name: flag for name, flag in {"add_bos": add_bos, "add_eos": add_eos}.items() if flag is not None}
    model = Model("<b>", "<e>", "<t>", tokenizer=tokenizer, bos="<b>", eos="<e>", eot="<t>", unk=0, **flags)
    model.values["tokenizer.ggml.scores"] = ([0.0] * len(model.tokens), 9, 6)
    applied = endmark.show(model.write(tmp_path / "model.gguf")).engines["transformers"]
    real = AutoTokenizer.from_pretrained(tmp_path, gguf_file="model.gguf")
    assert [*applied.prefix, *real("a", add_special_tokens=False).input_ids, *applied.suffix] == real("a").input_ids
    assert applied.stop == (real.eos_token_id,)
