"""A source is proved by its sizes and weights, and looked up by a model card, the hub's cache and the header."""

import shutil

import pytest

import endmark
from support.bench import found
from support.command import assert_refused, run, run_anew, run_json
from support.headers import chatml
from support.hub import Hub
from support.weights import random_weights, verdict, with_lora, write_folder, write_gguf

OWN, OTHER = random_weights(), random_weights(seed=2)
MERGED = with_lora(OWN)
NO_BASE = {"rope.freq_base": None}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "ggufs").mkdir()
    return lambda weights=OWN, name="m", **options: write_gguf(tmp_path / "ggufs" / f"{name}.gguf", weights, **options)


@pytest.mark.parametrize("quantization", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0"])
@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_own_weights_and_a_lora_merge_in_any_precision(tmp_path, model, quantization, dtype):
    file = model(MERGED, quantization=quantization)
    sources = [write_folder(tmp_path / str(n), each, dtype) for n, each in enumerate((MERGED, OWN, OTHER))]
    assert [verdict(file, source) for source in sources] == ["own", "relative", "relative"]


@pytest.mark.parametrize("target", ["attn_q", "attn_output", "ffn_down"])
def test_a_lora_on_one_kind_of_matrix(tmp_path, model, target):
    assert verdict(model(with_lora(OWN, targets=[target])), write_folder(tmp_path / "base", OWN)) == "relative"


def test_norms_alone_prove_nothing(tmp_path, model):
    assert verdict(model(quantization="TQ2_0"), write_folder(tmp_path / "own", OWN)) == "unproved"


def test_an_unknown_architecture_may_have_its_weights_scaled_by_the_converter(tmp_path, model):
    scaled = model({place: each * 3 for place, each in OWN.items()}, arch="novel", keys={"block_count": 8})
    assert verdict(scaled, write_folder(tmp_path / "own", OWN)) == "own"
    assert verdict(model(MERGED, arch="novel"), tmp_path / "own") == "relative"


@pytest.mark.parametrize("size", ["hidden_size", "num_hidden_layers", "num_attention_heads", "num_local_experts"])
def test_another_model(tmp_path, model, size):
    source, cause = write_folder(tmp_path / "other", OTHER, config={size: 2}), f"its {size} is 2, and the GGUF's"
    for command in "check", "fix", "show":
        assert_refused(run(command, model(), "--source", source), cause)
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    assert_refused(run("check", model(), "--source", source), cause)
    # Without weights it is used for its tokenizer, and its hyperparameters are not.
    (source / "pytorch_model.bin").unlink()
    repair = endmark.fix(model(keys=NO_BASE), source=source)
    assert (repair.edits, [each.check for each in repair.after.skipped if cause in each.reason]) == (
        (),
        ["source", "source-unproved"],
    )


@pytest.mark.parametrize("content", [None, b"version https://git-lfs", b"\x02" + bytes(7) + b"{}", "truncated"])
def test_a_source_without_usable_weights_is_used_and_listed(tmp_path, model, content):
    weights = write_folder(tmp_path / "source", OWN) / "model.safetensors"
    weights.write_bytes(
        weights.read_bytes()[:9000] if content == "truncated" else content
    ) if content else weights.unlink()
    assert verdict(file := model(keys=NO_BASE), weights.parent) == "unproved"
    assert endmark.fix(file, source=weights.parent).edits == ("llama.rope.freq_base = 500000",)


def test_a_relative_gives_no_pooling_or_dense_layers_without_force(tmp_path, model):
    file = model(keys={"pooling_type": 2})
    source = write_folder(tmp_path / "relative", MERGED, pooling="mean")
    repair = endmark.fix(file, source=source)
    assert (repair.edits, found(repair.before, "error", "warning")) == ((), {"source-relative": "warning"})
    assert endmark.fix(file, source=source, force=True).edits == ("llama.pooling_type = 1 (mean)",)
    assert endmark.show(model(), source=source).kind == "chat"


def test_a_relative_of_another_kind_says_nothing_of_an_appended_eos(tmp_path, model):
    embedder = write_folder(
        tmp_path / "embedder", MERGED, pooling="lasttoken", single="$A <|endoftext|>", chat_template=None
    )
    base = endmark.show(model(has_template=False), source=embedder)
    assert (base.kind, base.contract.suffix) == ("base", ())
    assert endmark.show(model(keys={"pooling_type": 3}), source=embedder).contract.suffix == (259,)


def test_from_a_relative_needs_force(model):
    file, template = model(MERGED, quantization="Q4_0"), chatml(lead="Hello")
    assert endmark.fix(file, from_model=model(MERGED, "again", quantization="Q8_0", template=template)).edits
    base = model(OWN, "base", quantization="Q4_0", template=template)
    assert_refused(run("fix", file, "--from", base), "is a relative")
    assert endmark.fix(file, from_model=base, force=True).edits


class TestLookUp:
    @pytest.fixture
    def hub(self, tmp_path, model):
        with Hub(tmp_path / "home") as hub:
            hub.publish("org/base", write_folder(tmp_path / "base", OWN))
            hub.publish("org/tuned", write_folder(tmp_path / "tuned", MERGED, is_sharded=True))
            hub.publish("org/tuned-GGUF", model(MERGED, quantization="Q4_0", keys=NO_BASE).parent)
            yield hub

    def check(self, hub, *arguments):
        """The source that was found, whether that showed the fault, and the skipped line about the source."""
        (report,) = run_json("check", *arguments, env=hub.env)["models"]
        messages = {each["rule"]: each["message"] for each in report["findings"]}
        name = messages.get("source-found", "").removeprefix("the source is ").partition(",")[0]
        assert ("hyperparameter-rope-base" in messages) == bool(name)
        return name or next(each["reason"] for each in report["skipped"] if each["check"] == "source")

    @pytest.mark.parametrize("stated", ["org/tuned", ["org/absent", "org/base", "org/tuned"]])
    def test_the_card_is_tried_unasked(self, hub, stated):
        hub.cards["org/tuned-GGUF"] = {"base_model": stated}
        assert self.check(hub, "org/tuned-GGUF") == "org/tuned"
        assert "the source is org/tuned" in run_anew("show", "org/tuned-GGUF", env=hub.env).stderr

    def test_little_is_read(self, hub, model):
        assert run("check", model(MERGED), "--source", "org/tuned", env=hub.env).returncode == 0
        assert (hub.sent < 500_000, "model.safetensors.index.json" in hub.downloads()) == (True, False)

    @pytest.mark.parametrize(
        ("stated", "cause"),
        [("org/base", "org/base is a relative"), ("org/absent", "HTTP 401"), ("../tuned", "auto"), ([3, {}], "auto")],
    )
    def test_a_failed_lookup_is_a_skip(self, hub, stated, cause):
        hub.cards["org/tuned-GGUF"] = {"base_model": stated}
        assert cause in self.check(hub, "org/tuned-GGUF")
        assert "tokenizer.json" not in hub.downloads()

    @pytest.mark.parametrize(
        "general",
        [
            {"source.repo_url": "https://huggingface.co/org/tuned"},
            {"base_model.0.repo_url": "https://huggingface.co/org/base", "name": "tuned"},
        ],
    )
    def test_the_header_is_tried_only_when_asked(self, hub, model, general):
        file = model(MERGED, keys=NO_BASE, general=general)
        assert ("try --source auto" in self.check(hub, file), hub.log) == (True, [])
        assert self.check(hub, file, "--source", "auto") == "org/tuned"

    def test_a_header_names_no_folder(self, hub, model, tmp_path):
        file = model(MERGED, keys=NO_BASE, general={"source.url": str(tmp_path / "tuned")})
        assert ("has a model to try" in self.check(hub, file, "--source", "auto"), hub.log) == (True, [])

    def test_the_cache_needs_no_request(self, hub, model, tmp_path):
        for name in "base", "tuned":
            shutil.copytree(tmp_path / name, tmp_path / f"home/hub/models--me--{name}/snapshots/{'c' * 40}")
        assert (self.check(hub, model(MERGED, keys=NO_BASE), "--source", "auto"), hub.log) == ("me/tuned", [])

    def test_a_source_folder_that_is_called_auto(self, tmp_path, model):
        write_folder(tmp_path / "auto", OWN)
        assert run("check", model(keys=NO_BASE), "--source", "auto", cwd=tmp_path).returncode == 1
