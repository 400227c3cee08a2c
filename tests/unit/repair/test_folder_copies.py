"""A repaired copy of a source folder, and folders that hold several models."""

import json
import os
import shlex
import stat
import sys

import pytest

import endmark
from support.command import assert_refused, run
from support.folders import everything_in, never_stopping_folder, write_weights
from support.headers import never_stops
from support.hub import Hub

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")


@pytest.fixture
def folder(tmp_path):
    folder = never_stopping_folder(tmp_path / "model")
    write_weights(folder / "model.safetensors", 262)
    return folder


def modes(folder):
    return {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@posix
class TestCopy:
    @pytest.mark.parametrize("link", ["a-link", "latest"])
    @pytest.mark.parametrize("is_absolute", [False, True])
    def test_a_link_to_one_of_its_folders(self, folder, tmp_path, link, is_absolute):
        step = never_stopping_folder(folder / "checkpoints" / "step-500")
        (folder / link).symlink_to(step if is_absolute else "checkpoints/step-500")
        (folder / "empty").mkdir()
        copy = endmark.fix(folder, output=tmp_path / "copy").output
        assert everything_in(copy).keys() == everything_in(folder).keys()
        assert (copy / link).resolve() == copy / "checkpoints" / "step-500"
        assert everything_in(copy / link) == everything_in(step)

    def test_links_that_lead_out_or_in_a_circle(self, folder, tmp_path):
        (elsewhere := tmp_path / "elsewhere").mkdir()
        (elsewhere / "notes.md").write_text("mine")
        for link, destination in ("out", elsewhere), ("out/back", folder), ("up", ".."), ("self", "."):
            (folder / link).symlink_to(destination)
        repair = endmark.fix(folder, output=(copy := tmp_path / "copy"))
        assert repair.notes == ("Kept as links to a parent folder: up.",)
        assert ((copy / "out").is_symlink(), (copy / "out" / "notes.md").read_text()) == (False, "mine")
        assert [(copy / link).resolve() for link in ("out/back", "self", "up")] == [copy, copy, tmp_path]

    def test_a_dangling_link(self, folder, tmp_path):
        (folder / "debug.log").symlink_to("gone")
        os.mkfifo(folder / "pipe")
        assert "debug.log and pipe" in endmark.fix(folder, output=tmp_path / "copy").notes[-1]

    @pytest.mark.parametrize("name", ["model.safetensors", "modeling_mine.py", "2_Normalize"])
    def test_a_dangling_link_to_a_part_of_the_model(self, folder, tmp_path, name):
        (folder / "modules.json").write_text(json.dumps([{"type": "Normalize", "path": "2_Normalize"}]))
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("gone")
        assert_refused(run("fix", folder, "-o", tmp_path / "copy"), f"{name} is a link to gone")
        assert list(tmp_path.iterdir()) == [folder]

    def test_ggufs_beside_the_folder_are_not_reached_through_a_link_to_its_parent(self, folder, tmp_path):
        (folder / "up").symlink_to("..")
        before = never_stops().write(tmp_path / "another.gguf").read_bytes()
        assert "another.gguf" not in run("fix", folder, "--in-place").stdout
        assert (tmp_path / "another.gguf").read_bytes() == before

    def test_a_gguf_that_the_copy_would_leave_unrepaired(self, folder, tmp_path):
        (exports := tmp_path / "exports").mkdir()
        never_stops().write(exports / "model.gguf")
        (folder / "exports").symlink_to(exports)
        assert_refused(run("fix", folder, "-o", exports / "copy"), "model.gguf needs a repair")
        assert not (exports / "copy").exists()

    def test_permissions(self, folder, tmp_path):
        (folder / "private").mkdir(0o700)
        (folder / "run.sh").touch(0o755)
        for name in "model.safetensors", "generation_config.json":
            (folder / name).chmod(0o600)
        folder.chmod(0o700)
        assert modes(endmark.fix(folder, output=tmp_path / "copy").output) == modes(folder)

    @pytest.mark.parametrize("mode", [0o755, 0o1777])
    def test_a_private_model_stays_private_in_a_shared_folder(self, folder, tmp_path, mode):
        (folder / "logs").mkdir(0o755)
        folder.chmod(0o700)
        (shared := tmp_path / "shared").mkdir()
        shared.chmod(mode)
        copied = modes(endmark.fix(folder, output=shared).output)
        assert (copied.pop("."), copied.pop("logs"), set(copied.values())) == (mode, 0o700, {0o600})


class TestForce:
    @pytest.mark.parametrize(
        "stale",
        [
            *("adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"),
            *("model-00001-of-00002.safetensors", "modules.json", "additional_chat_templates/rag.jinja"),
        ],
    )
    def test_what_would_be_loaded_with_the_copy(self, folder, tmp_path, stale):
        (path := tmp_path / "out" / stale).parent.mkdir(parents=True)
        path.write_text("{}")
        before = everything_in(tmp_path)
        assert_refused(run("fix", folder, "-o", tmp_path / "out", "--force"), f"{stale} is not part of this model")
        assert everything_in(tmp_path) == before

    def test_an_earlier_copy_and_the_users_notes(self, folder, tmp_path):
        copy = endmark.fix(folder, output=tmp_path / "out").output
        (copy / "results.json").write_text("{}")
        before = everything_in(copy)
        assert (endmark.fix(folder, output=copy, force=True).after.ok, everything_in(copy)) == (True, before)


def test_a_repositorys_only_weights_for_a_module_are_copied(folder, tmp_path):
    for name in "pytorch_model.bin", "tf_model.h5", "2_Dense/pytorch_model.bin", "sparse_linear.pt":
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    with Hub(tmp_path / "home") as hub:
        hub.publish("org/repo", folder)
        result = run("fix", "org/repo", "-o", tmp_path / "copy", env=hub.env)
    assert everything_in(folder).keys() - everything_in(tmp_path / "copy").keys() == {
        "pytorch_model.bin",
        "tf_model.h5",
    }
    assert "pytorch_model.bin and tf_model.h5" in result.stdout


@pytest.mark.parametrize("place", ["model.gguf", "exports/gguf/model.gguf"])
class TestWithGgufs:
    @pytest.fixture(autouse=True)
    def gguf(self, folder, place):
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        return never_stops().write(folder / place)

    def are_healthy(self, folder, place):
        return [endmark.check(folder / name).ok for name in ("config.json", place)]

    def test_a_healthy_gguf_does_not_hide_the_source(self, folder, gguf, tmp_path):
        endmark.fix(gguf, in_place=True)
        result = run("check", folder)
        assert (result.returncode, endmark.check(folder).ok, "not checked" in result.stdout) == (1, False, False)
        assert run("check", folder, "--source", folder).returncode == 1
        advised = shlex.split(result.stdout.partition("To repair: endmark")[2].partition("\n")[0])
        assert (run(*advised, cwd=tmp_path).returncode, run("check", tmp_path / "fixed").returncode) == (0, 0)

    @pytest.mark.parametrize("by_command", [False, True])
    def test_in_place(self, folder, place, by_command):
        before = everything_in(folder)
        assert run("fix", folder).returncode == 1 if by_command else endmark.fix(folder).after.ok
        assert everything_in(folder) == before
        assert run("fix", folder, "--in-place").returncode == 0 if by_command else endmark.fix(folder, in_place=True)
        assert self.are_healthy(folder, place) == [True, True]
        assert run("undo", folder).returncode == 0 if by_command else endmark.undo(folder) is None
        assert everything_in(folder) == before

    def test_a_copy(self, folder, place, tmp_path):
        assert run("fix", folder, "-o", tmp_path / "copy").returncode == 0
        assert [self.are_healthy(each, place) for each in (folder, tmp_path / "copy")] == [[False] * 2, [True] * 2]

    def test_a_ggufs_name_as_the_output_means_the_gguf(self, folder, tmp_path):
        result = run("fix", folder, "-o", tmp_path / "one.gguf")
        assert ((tmp_path / "one.gguf").is_file(), result.stdout.count(f"name {folder / 'config.json'}")) == (True, 1)

    def test_on_the_hub(self, folder, place, tmp_path):
        with Hub(tmp_path / "home") as hub:
            hub.publish("org/repo", folder)
            models = json.loads(run("check", "org/repo", "--format", "json", env=hub.env).stdout)["models"]
            assert run("fix", "org/repo/config.json", "-o", tmp_path / "copy", env=hub.env).returncode == 0
        assert [each["model"] for each in models] == ["org/repo/config.json", f"org/repo/{place}"]
        assert endmark.check(tmp_path / "copy").ok


def test_checkpoints_that_are_left_alone_are_named(folder, tmp_path):
    checkpoint = never_stopping_folder(folder / "checkpoint-500")
    never_stopping_folder(folder / "onnx")
    for words in ["check"], ["fix", "-o", tmp_path / "copy"], ["fix", "--in-place"]:
        assert f"neither checked nor repaired: {checkpoint}\n" in run(*words, folder).stdout
    assert not endmark.check(checkpoint).ok
    never_stops().write(folder / "model.gguf")
    assert all(str(checkpoint) in run(command, folder).stdout for command in ("check", "fix"))
    never_stopping_folder(tmp_path / "runs" / "checkpoint-9")
    assert_refused(run("check", tmp_path / "runs"), "so name one: checkpoint-9")
