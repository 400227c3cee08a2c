"""Repair in place, undo, and every way in which they can be interrupted."""

import errno
import hashlib
import json
import mmap
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, product
from pathlib import Path
from unittest.mock import patch

import gguf
import pytest
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

import endmark
from endmark.locate.record_paths import record_path
from endmark.repair import durable_io, guards
from endmark.repair.gguf import splice
from endmark.repair.gguf.in_place import InPlaceGguf, locked
from support.bench import found
from support.command import assert_refused, require_program, run
from support.headers import changed_keys, healthy_chat, never_stops, read_tensors

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
TENSORS = {"a": (30, 100), "b": (7, 3)}
# More than one sample of the data, which makes each step hash megabytes.
LARGE_TENSORS = {"a": (300, 100), "b": (7, 3)}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "models").mkdir()
    path = never_stops(tensors=TENSORS).write(tmp_path / "models" / "model.gguf")
    shutil.copy(path, tmp_path / "original.gguf")
    return path


@pytest.fixture(params=["as the file system allows", "by copying"])
def either_way(request, monkeypatch):
    if request.param == "by copying":
        monkeypatch.setattr(splice, "_resize", lambda *_: False)
    return request.param


def original(model):
    return model.parent.parent / "original.gguf"


def assert_repaired(model):
    changed = changed_keys(original(model), model)
    assert (changed.pop("eot_token_id"), set(changed) <= {"endmark.pad"}) == (261, True)
    assert read_tensors(model) == read_tensors(original(model))
    assert endmark.check(model).ok


def assert_restored(model):
    assert model.read_bytes() == original(model).read_bytes()
    assert list(model.parent.iterdir()) == [model]


def test_repair_and_undo(model, either_way):
    shutil.copy(never_stops(tensors=LARGE_TENSORS).write(model), original(model))
    model.chmod(0o640)
    if sys.platform != "win32" and os.geteuid() == 0:
        os.chown(model, 1234, 4321)
    before = model.stat()
    notes = endmark.fix(model, in_place=True).notes
    assert_repaired(model)
    assert either_way != "by copying" or "copied" in notes[0]
    endmark.undo(model)
    assert_restored(model)
    after = model.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_undo_goes_back_past_several_repairs(model):
    assert run("fix", model, "--in-place").returncode == 0
    before = model.stat()
    assert run("fix", model, "--in-place", "--set", "eom=<|im_start|>").returncode == 0
    assert model.stat().st_size == before.st_size
    assert model.stat().st_ino == before.st_ino or sys.platform != "linux"
    assert run("undo", model).returncode == 0
    assert_restored(model)
    assert_refused(run("undo", model), "nothing to undo")


@pytest.fixture
def without_flushing(monkeypatch):
    """For tests that repair hundreds of times. Only a power cut would show the difference."""

    def fsync(_):
        pass

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.usefixtures("without_flushing")
@pytest.mark.parametrize("alignment", [8, 32, 64, 8192])
def test_the_padding_key_fills_a_gap_of_any_size(tmp_path, alignment):
    tensors = read_tensors(healthy_chat(tensors=["a"]).write(tmp_path / "model.gguf"))
    for length in range(1, min(alignment, 32) + 2):
        source = healthy_chat(tokenizer="t5", add_eos=False, eot=99, eom=99, name="x" * length, tensors=["a"])
        source.values["general.alignment"] = (alignment, gguf.GGUFValueType.UINT32)
        path = source.write(tmp_path / "model.gguf")
        # The writer took no notice of the key, so pad the file by hand.
        data = path.read_bytes()
        table_end = data.index(b"\x01\0\0\0\0\0\0\0a\x02") + 41
        path.write_bytes(data[:table_end] + bytes(-table_end % alignment) + data[-32:])
        before = path.read_bytes()
        endmark.fix(path, in_place=True)
        assert (path.stat().st_size, read_tensors(path), endmark.check(path).ok) == (len(before), tensors, True)
        endmark.undo(path)
        assert path.read_bytes() == before


def test_a_file_without_tensors(tmp_path):
    path = never_stops(tensors=[]).write(tmp_path / "model.gguf")
    before = path.read_bytes()
    assert endmark.fix(path, in_place=True).after.ok and endmark.check(path).ok
    endmark.undo(path)
    assert path.read_bytes() == before


def test_a_healthy_file_is_not_touched(tmp_path):
    path = healthy_chat().write(tmp_path / "model.gguf")
    assert run("fix", path, "--in-place").returncode == 0
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("offset", [200, -5000, None])
def test_undo_refuses_a_file_that_has_changed(model, offset):
    never_stops(tensors=LARGE_TENSORS).write(model)
    endmark.fix(model, in_place=True)
    data = bytearray(model.read_bytes())
    if offset is None:
        data += b"\0"
    else:
        data[offset] ^= 1
    model.write_bytes(data)
    assert_refused(run("undo", model), "has changed since")
    assert model.read_bytes() == data


def test_records_of_earlier_files_of_that_name_are_kept_and_not_used(model):
    records = []
    for name in "another", "a third":
        endmark.fix(model, in_place=True)
        records.append(record_path(model, "undo").read_bytes())
        shutil.copy(never_stops(name=name, tensors=TENSORS).write(model), original(model))
    assert "model.gguf.endmark-undo-old-2" in endmark.fix(model, in_place=True).notes[-1]
    for role, record in zip(("undo-old", "undo-old-2"), records, strict=True):
        assert record_path(model, role).read_bytes() == record
        record_path(model, role).unlink()
    endmark.undo(model)
    assert_restored(model)


def test_a_journal_is_not_applied_to_a_file_that_replaced_the_interrupted_one(model):
    endmark.fix(model, in_place=True)
    record_path(model, "journal").touch()
    newer = never_stops(eos="<|fertig|>", tensors=TENSORS).write(model).read_bytes()
    for command in ("undo",), ("fix", "--in-place"):
        assert_refused(run(*command, model), "has changed since")
    assert model.read_bytes() == newer


def test_an_undo_without_space_leaves_the_file_as_it_was(model, monkeypatch):
    endmark.fix(model, in_place=True)
    usage = shutil.disk_usage(model)._replace(free=10)
    monkeypatch.setattr(splice, "_resize", lambda *_: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(endmark.EndmarkError, match="no space left"):
        endmark.undo(model)
    assert_repaired(model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda data: data[:-1], "damaged"), (lambda data: data.replace(b"undo 1", b"undo 2"), "later format")],
)
def test_undo_refuses_a_damaged_or_newer_record(model, damage, cause):
    endmark.fix(model, in_place=True)
    record = record_path(model, "undo")
    record.write_bytes(damage(record.read_bytes()))
    assert_refused(run("undo", model), cause)
    assert_repaired(model)


def test_format_1_as_documented_still_opens(model):
    old = model.read_bytes()
    data_start = gguf.GGUFReader(model).data_offset
    endmark.fix(model, output=model.with_name("new"))
    new = model.with_name("new").replace(model).read_bytes()

    def entry(data, **more):
        return {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), **more}

    document = {
        "old_size": len(old),
        "old_header": entry(old[:data_start]),
        "headers": [entry(new[: data_start - len(old)])],
        "samples": [entry(old[data_start + 64 :][:100], offset=64)],
    }
    record = b"endmark-undo 1\n" + json.dumps(document).encode() + b"\n" + old[:data_start]
    model.with_name("model.gguf.endmark-undo").write_bytes(record)
    endmark.undo(model)
    assert_restored(model)


def uploaded(folder):
    """What `hf upload` and `upload_folder` would send."""
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return list(filter_repo_objects(files, ignore_patterns=DEFAULT_IGNORE_PATTERNS))


def test_records_stay_out_of_uploads_and_out_of_git(model):
    endmark.fix(model, in_place=True)
    assert record_path(model, "undo").is_file()
    assert uploaded(model.parent) == ["model.gguf"]
    assert uploaded(model.parent.parent) == ["models/model.gguf", "original.gguf"]
    require_program("git")
    git = ["git", "-C", model.parent, "-c", f"core.excludesFile={os.devnull}"]
    subprocess.run([*git, "init", "-q"], check=True)
    assert subprocess.check_output([*git, "status", "--porcelain", "-uall"]) == b"?? model.gguf\n"


def test_undo_leaves_other_files_in_the_cache_folder(model):
    other = Path(shutil.copy(model, model.with_name("other.gguf")))
    download = model.parent / ".cache" / "huggingface" / "download"
    download.mkdir(parents=True)
    before = state_of(model.parent)
    for path in model, other:
        endmark.fix(path, in_place=True)
    for path in model, other:
        endmark.undo(path)
    assert state_of(model.parent) == before


@linux_only
@pytest.mark.parametrize("obstacle", ["link", "file"])
def test_records_go_beside_the_model_if_dot_cache_is_a_link_or_a_file(model, tmp_path, obstacle):
    (tmp_path / "elsewhere").mkdir()
    cache = model.with_name(".cache")
    cache.symlink_to(tmp_path / "elsewhere") if obstacle == "link" else cache.touch()
    endmark.fix(model, in_place=True)
    assert (record_path(model, "undo").parent, list((tmp_path / "elsewhere").iterdir())) == (model.parent, [])
    endmark.undo(model)
    cache.unlink()
    assert_restored(model)


def test_a_folder_has_records_of_its_own(model):
    durable_io.write_durably(model.parent, "undo", b"record")
    assert (record_path(model.parent, "undo").read_bytes(), uploaded(model.parent)) == (b"record", ["model.gguf"])
    assert not record_path(model, "undo").exists()
    durable_io.remove(model.parent, "undo")
    durable_io.clean_up(model.parent)
    assert_restored(model)


@pytest.mark.parametrize("then", [[], ["--in-place"], ["--in-place", "--set", "eom=<|im_start|>"]])
@pytest.mark.parametrize("left", ["repaired", "interrupted"])
def test_records_that_the_first_release_wrote_still_open(model, left, then):
    """Written by commit eaa7dfd. The interrupted repair was killed once it had made room for the header."""
    stored = Path(__file__).parents[2] / "data" / "undo-1"
    shutil.copy(stored / "original.bin", original(model))
    shutil.copytree(stored / left, model.parent, dirs_exist_ok=True)
    model.with_name("model.bin").replace(model)
    assert ("repair-interrupted" in found(endmark.check(model), "error")) == (left == "interrupted")
    if then:
        assert run("fix", model, *then).returncode == 0
        assert endmark.check(model).ok
    if "--set" in then:
        assert uploaded(model.parent) == ["model.gguf"]
    assert run("undo", model.parent).returncode == 0
    assert_restored(model)


def signalling(number, call):
    def signalled(*arguments):
        os.kill(os.getpid(), number)
        return call(*arguments)

    return signalled


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_during_a_copy_leaves_nothing_and_says_so(model, monkeypatch, name):
    number, before = getattr(signal, name), state_of(model.parent)
    monkeypatch.setattr(splice, "_resize", lambda *_: False)
    monkeypatch.setattr(os, "copy_file_range", signalling(number, os.copy_file_range))
    for where in ["--in-place"], ["-o", model.with_name("out.gguf")]:
        result = run("fix", model, *where)
        assert (result.returncode, state_of(model.parent)) == (128 + number, before)
        assert result.stderr.startswith("endmark: interrupted: ")
        assert result.stderr.endswith(f"{model} is unchanged\n")


@linux_only
def test_ctrl_c_once_the_header_is_written(model, monkeypatch):
    monkeypatch.setattr(splice, "_resize", lambda *_: False)
    monkeypatch.setattr(splice, "sync_folder", signalling(signal.SIGINT, splice.sync_folder))
    assert "is intact and repaired" in run("fix", model, "--in-place").stderr
    assert_repaired(model)
    assert "may be half written" in run("undo", model).stderr
    assert "repair-interrupted" in found(endmark.check(model), "error")
    endmark.undo(model)
    assert_restored(model)


@linux_only
def test_a_repair_under_nohup_goes_on(model, monkeypatch):
    monkeypatch.setattr(splice, "sync", signalling(signal.SIGHUP, splice.sync))
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert run("fix", model, "--in-place").returncode == 0
    finally:
        signal.signal(signal.SIGHUP, usual)


WRITE_STEPS = {"write", "flush", "replace", "unlink", "open", "chown", "copy_file_range", "mkdir", "rmdir"}


@contextmanager
def at_every_write_step(hook):
    """Calls `hook` just before and just after each call that writes."""

    def watch(frame, event, called):
        if event in ("call", "return"):
            if frame.f_code.co_name in ("_resize", "fsync"):
                hook()
        elif event != "c_exception" and called.__name__ in WRITE_STEPS:  # noqa: SIM102
            if any(part in frame.f_code.co_filename for part in ("endmark/repair", "pathlib")):
                hook()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def state_of(folder):
    """Each file's bytes, and None for each folder."""
    return tuple((path, path.read_bytes() if path.is_file() else None) for path in sorted(folder.rglob("*")))


def put_back(folder, state):
    if state_of(folder) == state:
        return
    shutil.rmtree(folder)
    folder.mkdir()
    for path, data in state:
        path.mkdir() if data is None else path.write_bytes(data)


def left_by_a_kill(folder, action):
    """A kill runs no handler and flushes no buffer, so it leaves just what is on the disk at that moment."""
    states = []
    with at_every_write_step(lambda: states.append(state_of(folder))):
        action()
    return states


def left_by_a_full_disk(folder, action):
    start, states = state_of(folder), []
    for step in count():
        steps = count()

        def fail_once():
            if next(steps) == step:  # noqa: B023
                raise OSError(errno.ENOSPC, "No space left on device")

        put_back(folder, start)
        with suppress(endmark.EndmarkError), at_every_write_step(fail_once):
            action()
        states.append(state_of(folder))
        if next(steps) <= step:
            break
    return states


@linux_only
@pytest.mark.usefixtures("without_flushing")
@pytest.mark.parametrize("left_by_the_fault", [left_by_a_kill, left_by_a_full_disk])
@pytest.mark.parametrize("action", ["fix", "undo"])
def test_a_fault_at_every_write_step(model, either_way, action, left_by_the_fault, monkeypatch):
    monkeypatch.setattr(guards, "_lease", lambda _: True)  # A lease would keep this test from reading the file.
    actions = {"fix": lambda: endmark.fix(model, in_place=True), "undo": lambda: endmark.undo(model)}
    with patch.object(InPlaceGguf, "repair", autospec=True, side_effect=InPlaceGguf.repair) as repair:
        actions["fix"]()

    def write_as_planned():
        """Planning anew for each step would be most of this test's time."""
        with locked(model) as file:
            file.repair(*repair.call_args.args[1:], **repair.call_args.kwargs)

    assert_repaired(model)
    whole_files = original(model).read_bytes(), model.read_bytes()
    if action == "fix":
        actions["undo"]()
    states = left_by_the_fault(model.parent, write_as_planned if action == "fix" else actions["undo"])
    interruptions = 0
    for state, recovery in product(dict.fromkeys(states), actions):
        put_back(model.parent, state)
        assert uploaded(model.parent) == ["model.gguf"]
        if recovery == "fix":
            interrupted = "repair-interrupted" in found(endmark.check(model), "error")
            interruptions += interrupted
            assert interrupted or model.read_bytes() in whole_files
            actions["fix"]()
            assert model.read_bytes() == whole_files[1]
        try:
            actions["undo"]()
        except endmark.EndmarkError as error:
            assert "nothing to undo" in str(error)
        assert_restored(model)
    assert len(states) > 10
    assert interruptions or left_by_the_fault is left_by_a_full_disk


@linux_only
def test_check_knows_an_interrupted_repair_whose_magic_is_gone(model):
    script = """
        import os, sys, endmark
        from endmark.repair.gguf import splice
        def torn(model, file, header, *_, **_options):
            file.seek(0)
            file.write(bytes(100))
            os.kill(os.getpid(), 9)
        splice.replace_header = torn
        endmark.fix(sys.argv[1], in_place=True)
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script), model]).returncode == -9
    result = run("check", model)
    assert (model.read_bytes()[:4], result.returncode, "was interrupted" in result.stdout) == (bytes(4), 1, True)
    assert f"`endmark fix {model} --in-place` finishes it, and `endmark undo {model}`" in result.stdout
    assert_refused(run("show", model), "was interrupted")
    assert "interrupted repair was finished" in run("fix", model, "--in-place").stdout
    assert_repaired(model)


def assert_advises_a_copy(path, cause):
    before = Path(path).read_bytes()
    result = run("fix", path, "--in-place", "--engine", "ollama")
    assert_refused(result, cause)
    assert "--engine ollama -o fixed.gguf" in result.stderr
    assert Path(path).read_bytes() == before


@linux_only
@pytest.mark.parametrize("held", ["open", "mapped"])
def test_a_file_in_use_is_refused(model, held):
    with model.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if held == "mapped" else None
        if mapping:
            file.close()
        assert_advises_a_copy(model, "open in another process")


@linux_only
def test_where_there_are_no_leases_processes_are_searched(model, monkeypatch):
    monkeypatch.setattr(guards, "_lease", lambda _: None)
    with model.open("rb") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]):  # noqa: SIM117
        with pytest.raises(endmark.EndmarkError, match="open in another process"):
            endmark.fix(model, in_place=True)
    endmark.fix(model, in_place=True)
    assert_repaired(model)


@linux_only
def test_without_leases_a_memory_mapped_file_keeps_its_bytes(model, monkeypatch):
    endmark.fix(model, in_place=True)  # From now on a new header fits.
    monkeypatch.setattr(guards, "_lease", lambda _: None)
    monkeypatch.setattr(guards, "_is_seen_open", lambda _: False)
    for change in partial(endmark.fix, in_place=True, overrides={"pad": 1}), endmark.undo:
        before = model.read_bytes()
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            change(model)
            assert mapping[:] == before != model.read_bytes()
    assert_restored(model)


@linux_only
def test_a_process_that_opens_the_file_during_a_repair_waits_for_it(model, monkeypatch):
    readers, sync = [], splice.sync

    def open_meanwhile(file):
        readers.append(subprocess.Popen(["head", "-c4", model], stdout=subprocess.PIPE))
        with pytest.raises(subprocess.TimeoutExpired):
            readers[0].wait(0.3)
        sync(file)

    monkeypatch.setattr(splice, "sync", open_meanwhile)
    endmark.fix(model, in_place=True)
    assert readers[0].communicate()[0] == b"GGUF"


def test_shared_and_read_only_files_are_refused(model, tmp_path):
    blob = tmp_path / "models--org--repo" / "blobs" / "abc"
    blob.parent.mkdir(parents=True)
    assert_advises_a_copy(shutil.copy(model, blob), "hub's cache")
    assert_advises_a_copy(shutil.copy(model, tmp_path / f"sha256-{'0' * 64}"), "Ollama blob")
    os.link(model, tmp_path / "twin.gguf")
    assert_advises_a_copy(model, "hard links")
    (tmp_path / "twin.gguf").unlink()
    model.chmod(0o444)
    assert_advises_a_copy(model, "read-only")


def test_repairs_at_once_do_not_interleave(model):
    settings = ["pad=1", "unk=2", "mask=3", "fim_pre=4"]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda setting: run("fix", model, "--in-place", "--set", setting), settings))
    assert [result.returncode for result in results] == [0] * 4
    assert len(changed_keys(original(model), model).keys() - {"endmark.pad"}) == 5
    endmark.undo(model)
    assert_restored(model)
