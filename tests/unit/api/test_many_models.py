"""Split files, folders and other programs' caches."""

import gc
import json
import sys

import pytest

import endmark
from endmark.contract.vocabulary import Vocabulary
from endmark.locate import ollama_stores
from support.bench import found
from support.command import assert_refused, run, run_json
from support.headers import healthy_chat, never_stops, read_tensors, write_other, write_split
from support.ollama import LATER, write_ollama_model
from support.retrievers import qwen3_reranker
from support.sources import write_json


@pytest.fixture
def parts(tmp_path):
    return write_split(never_stops(tensors=["a", "b", "c"]), tmp_path / "model.gguf")


def test_any_part_names_the_set(parts):
    assert len(parts) == 3
    assert {endmark.check(part) for part in parts} == {endmark.check(parts[0])}
    assert not endmark.check(parts[2]).ok


def test_tensors_are_looked_for_in_every_part(tmp_path):
    parts = write_split(qwen3_reranker(tensors=["a", "cls.output.weight"]), tmp_path / "model.gguf")
    assert endmark.check(parts[0]).findings == ()


@pytest.mark.parametrize("gone", [0, 1])
def test_a_missing_part_is_named(parts, gone):
    parts[gone].unlink()
    assert_refused(run("check", parts[2]), f"missing: {parts[gone]}")


def test_only_the_first_part_is_edited(parts, tmp_path):
    before = [part.read_bytes() for part in parts]
    output = endmark.fix(parts[1], output=tmp_path / "fixed.gguf").output
    assert (output.name, endmark.check(output).ok) == ("fixed-00001-of-00003.gguf", True)
    assert [path.read_bytes() for path in sorted(tmp_path.glob("fixed-*"))][1:] == before[1:]
    assert endmark.fix(parts[1], output=tmp_path / "fixed.gguf", force=True).output == output
    endmark.fix(parts[2], in_place=True)
    assert [part.read_bytes() == old for part, old in zip(parts, before, strict=True)] == [False, True, True]
    endmark.undo(parts[1])
    assert parts[0].read_bytes() == before[0]


@pytest.fixture
def fleet(tmp_path):
    folder = tmp_path / "fleet"
    (folder / "deep" / "er").mkdir(parents=True)
    never_stops().write(folder / "deep" / "er" / "broken.gguf")
    healthy_chat().write(folder / "healthy.GGUF")
    write_split(healthy_chat(tensors=["a", "b"]), folder / "split.gguf")
    write_other(folder / "mmproj.gguf", "clip")
    write_other(folder / "lora.gguf", "llama", type="adapter")
    return folder


def rules_by_file(document):
    names = (entry["model"].replace("\\", "/").rpartition("/")[2] for entry in document["models"])
    errors = ([f["rule"] for f in entry["findings"] if f["severity"] == "error"] for entry in document["models"])
    return dict(zip(names, errors, strict=True))


def test_a_folder(fleet):
    clean = dict.fromkeys(["healthy.GGUF", "split-00001-of-00002.gguf", "mmproj.gguf", "lora.gguf"], [])  # noqa: RUF024
    assert rules_by_file(run_json("check", fleet)) == clean | {"broken.gguf": ["stop-missing"]}
    assert run("check", fleet).stdout.endswith("5 models, 1 with errors\n")
    assert run("check", fleet / "mmproj.gguf").returncode == 0
    assert_refused(run("show", fleet), "name one")


def test_an_unreadable_file_does_not_end_the_run(fleet):
    (fleet / "a.gguf").write_bytes(b"GGUF")
    reports = {report.model: found(report, "error") for report in endmark.check_all([fleet])}
    assert (len(reports), reports[str(fleet / "a.gguf")]) == (6, {"unreadable": "error"})
    result = run("check", fleet)
    assert (result.returncode, "stop-missing" in result.stdout, "a.gguf: truncated" in result.stderr) == (2, True, True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_odd_entries_do_not_end_the_run(tmp_path):
    (tmp_path / "loop.gguf").symlink_to("loop.gguf")
    healthy_chat().write(tmp_path / f"{'a' * 245}.gguf")
    assert [found(report, "error") for report in endmark.check_all([tmp_path])] == [{}, {"unreadable": "error"}]
    assert "skipped" in run("check", tmp_path, "--ignore", "unreadable").stdout


def test_sharing_between_files_changes_no_result(tmp_path):
    models = [healthy_chat(), never_stops(), healthy_chat(), healthy_chat(eos=11), healthy_chat()]
    models[2].types[260] = 1
    models[4].tokens[0] = "longer"
    paths = [model.write(tmp_path / f"{number}.gguf") for number, model in enumerate(models)]
    assert endmark.check_all([tmp_path]) == [endmark.check(path) for path in paths]


def test_quantizations_that_disagree(tmp_path):
    for name in "Q4", "Q5":
        healthy_chat(name="One").write(tmp_path / f"{name}.gguf")
    healthy_chat(name="One", bos=259, add_bos=True).write(tmp_path / "Q8.gguf")
    healthy_chat(name="Two", bos=260, add_bos=True).write(tmp_path / "other.gguf")
    findings = [(report.model, finding) for report in endmark.check_all([tmp_path]) for finding in report.findings]
    assert [(name, finding.rule) for name, finding in findings] == [
        (str(tmp_path / "Q8.gguf"), "quantizations-disagree")
    ]
    assert "prefix: this file gets <|endoftext|> (259) before an input, and that" in findings[0][1].message


def test_a_source_that_was_given_is_not_asked_for(bench, tmp_path):
    models = [healthy_chat(name="One"), healthy_chat(name="One", bos=259, add_bos=True)]
    paths = [model.write(tmp_path / f"{number}.gguf") for number, model in enumerate(models)]
    for source in None, bench.source(models[0]):
        findings = endmark.check_all(paths, source=source)[0].findings
        (cure,) = (finding.cure for finding in findings if finding.rule == "quantizations-disagree")
        assert ("--source" in cure) == (source is None)


def test_fix_and_undo_take_a_folder(fleet):
    broken = fleet / "deep" / "er" / "broken.gguf"
    before, tensors = broken.read_bytes(), read_tensors(broken)
    assert (run("fix", fleet).returncode, broken.read_bytes()) == (1, before)
    assert run("fix", fleet, "--in-place").returncode == run("check", fleet).returncode == 0
    assert read_tensors(broken) == tensors
    assert (run("undo", fleet).returncode, broken.read_bytes()) == (0, before)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The errors of each model that is found on a machine whose every place is under `tmp_path`."""
    monkeypatch.setattr(ollama_stores, "_UNIT_FOLDERS", (str(tmp_path / "etc"), str(tmp_path / "lib")))
    monkeypatch.setattr(ollama_stores, "_SERVICE_STORES", (str(tmp_path / "service"),))
    places = dict.fromkeys(["HOME", "USERPROFILE"], ".") | dict.fromkeys(["XDG_CONFIG_HOME", "APPDATA"], "config")
    places |= {"HF_HUB_CACHE": "hf/hub", "LLAMA_CACHE": "llama", "OLLAMA_MODELS": "ollama"}
    env = {key: str(tmp_path / path) for key, path in places.items()}
    return lambda: rules_by_file(json.loads(run("check", "--installed", "--format", "json", env=env).stdout))


def write_into(folder, name):
    folder.mkdir(parents=True)
    never_stops().write(folder / name)


def test_installed(tmp_path, installed):
    places = {"hub": "hf/hub/models--a--b/snapshots/1", "llama": "llama", "studio": ".lmstudio/models/a/b"}
    for name, folder in places.items():
        write_into(tmp_path / folder, f"{name}.gguf")
    write_ollama_model(tmp_path / "ollama", "mine", never_stops(), config=LATER)
    names = ["hub.gguf", "llama.gguf", "studio.gguf", "ollama:mine:latest"]
    assert installed() == {name: ["stop-missing"] for name in names}


@pytest.mark.skipif(sys.platform == "darwin", reason="its settings are elsewhere")
@pytest.mark.parametrize("home", [".lmstudio", ".cache/lm-studio", "moved", "config/LM Studio"])
def test_lm_studios_chosen_folder(tmp_path, installed, home):
    write_into(tmp_path / "disk" / "a" / "b", "m.gguf")
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'moved'}\n")
    write_json(tmp_path / ".lmstudio" / "settings.json", ["damaged"])
    write_json(tmp_path / home / "settings.json", {"downloadsFolder": str(tmp_path / "disk")})
    assert installed() == {"m.gguf": ["stop-missing"]}


@pytest.mark.skipif(sys.platform != "linux", reason="needs systemd's paths")
@pytest.mark.parametrize(
    "override",
    [
        'Environment="A=b" \\\n "OLLAMA_MODELS=HERE/big disk/.ollama/models"\n#Environment=OLLAMA_MODELS=HERE/old',
        'Environment=\nEnvironment="HOME=HERE/big disk"',
        "EnvironmentFile=-HERE/absent\nEnvironmentFile=HERE/defaults",
    ],
)
def test_the_store_of_ollamas_service(tmp_path, installed, override):
    files = {
        "lib/ollama.service": "[Service]\nEnvironment=OLLAMA_MODELS=HERE/old",
        "etc/ollama.service.d/override.conf": f"[Service]\n{override}",
        "defaults": "OLLAMA_MODELS='HERE/big disk/.ollama/models'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.replace("HERE", str(tmp_path)))
    for store, name in ("old", "stale"), ("big disk/.ollama/models", "named"), ("service", "usual"):
        write_ollama_model(tmp_path / store, name, healthy_chat(), config=LATER)
    assert installed() == {"ollama:named:latest": [], "ollama:usual:latest": []}


def test_one_name_in_two_stores(tmp_path, installed):
    write_ollama_model(tmp_path / "ollama", "m", healthy_chat(), config=LATER)
    write_ollama_model(tmp_path / "service", "m", never_stops(), config=LATER)
    assert installed() == {"ollama:m:latest": [], "latest": ["stop-missing"]}


def test_a_bad_digest_spoils_only_its_own_model(tmp_path, installed):
    write_ollama_model(tmp_path / "ollama", "good", never_stops(), config=LATER)
    digests = ["sha256:" + "a" * 300, "sha256:\0", "sha256:../../x", 7, "sha256:" + "0" * 64]
    manifests = [{"config": {"digest": digest}, "manifests": [{"digest": digest}]} for digest in digests]
    for number, manifest in enumerate([*manifests, {"layers": "x"}, None]):
        write_json(tmp_path / "ollama/manifests/registry.ollama.ai/library/bad" / str(number), manifest)
    unreadable = {f"ollama:bad:{number}": ["unreadable"] for number in range(6)}
    assert installed() == unreadable | {"ollama:bad:6": [], "ollama:good:latest": ["stop-missing"]}


def test_a_model_is_freed_once_it_is_checked(bench):
    """The command line rarely collects garbage, so a reference cycle would keep every model's vocabulary."""

    def count():
        return sum(type(each) is Vocabulary for each in gc.get_objects())

    files = [bench.file(healthy_chat(f"<{number}>", name="One")) for number in range(12)]
    gc.disable()
    try:
        before = count()
        endmark.check_all(files)
        assert count() - before < 4
    finally:
        gc.enable()
