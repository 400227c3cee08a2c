"""`check` and `fix` beside llama-tokenize, gguf-dump and cp. Needs Linux and 20 GB of scratch space."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from measure import ENDMARK, once, row, side_by_side

from support.engines import llama_cpp
from support.headers import finish
from support.real_models import llama_cpp_sources

GEMMA_4 = llama_cpp_sources() / "models" / "ggml-vocab-gemma-4.gguf"


def write_model(path, vocabulary, template, times=1, gibibytes=0.0):
    """Gemma's tokens in Gemma 3's form, without merges, which is the quickest for llama.cpp to load."""
    tokens, types = vocabulary
    extra = [f"{text}~{copy}" for copy in range(1, times) for text in tokens]
    writer = gguf.GGUFWriter(path, "gemma3")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text.replace("<turn|>", "<fertig|>") for text in tokens] + extra)
    writer.add_token_types(types + [1] * len(extra))
    writer.add_token_scores([0.0] * (len(tokens) + len(extra)))
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(1)
    writer.add_chat_template(template.replace("<turn|>", "<fertig|>"))
    block = np.random.default_rng(0).random((1024, 4096), dtype=np.float32)
    for number in range(round(gibibytes * 64)):
        writer.add_tensor(f"blk.{number}.ffn_up.weight", block)
    finish(writer)
    return path


def checking(folder, write):
    tokenize = llama_cpp() / "bin" / "llama-tokenize"
    plain = write(folder / "plain.gguf")
    for name, path in ("without merges", plain), ("with Gemma 4's merges", GEMMA_4):
        costs = side_by_side({"check": [ENDMARK, "check", path], "peer": [tokenize, "-m", path, "-p", "a"]})
        dump = once([Path(sys.executable).with_name("gguf-dump"), path])
        check, peer = costs["check"], costs["peer"]
        row(f"`check` / `llama-tokenize`, CPU, {name}", f"{check.cpu / peer.cpu:.2f} ({check.cpu:.2f} s)", "1")
        row(f"`check` / `gguf-dump`, CPU, {name}", f"1/{dump.cpu / check.cpu:.0f}", "1/20")
        row(f"`check`, peak memory, {name}", f"{check.megabytes:.0f} MB", "120 MB")
    larger = {"plain": plain, "tenfold": write(folder / "tenfold.gguf", times=10)}
    larger["heavy"] = write(folder / "heavy.gguf", gibibytes=4)
    costs = side_by_side({name: [ENDMARK, "check", path] for name, path in larger.items()})
    row("`check`, CPU, ten times the vocabulary", f"{costs['tenfold'].cpu / costs['plain'].cpu:.1f} times", "10")
    row("`check`, CPU, with 4 GiB of tensors", f"{costs['heavy'].cpu / costs['plain'].cpu:.2f} times", "about 1")


def copying(folder):
    heavy, output = folder / "heavy.gguf", folder / "output.gguf"
    commands = {
        "fix": [ENDMARK, "fix", heavy, "-o", output],
        "cp": ["cp", heavy, output],
        "check": [ENDMARK, "check", heavy],
        "small": [ENDMARK, "fix", folder / "plain.gguf", "-o", output],
    }
    costs = side_by_side(commands, runs=9, before=lambda _: output.unlink(missing_ok=True))
    fix, copy = costs["fix"], costs["cp"]
    ratio = (fix.wall - costs["check"].wall) / copy.wall
    row("(`fix -o` less one `check`) / `cp`, wall time, 4 GiB", f"{ratio:.2f} (`cp`: {copy.wall:.1f} s)", "1.2")
    row("`fix -o`, peak memory, 4 GiB and no tensors", f"{fix.megabytes:.0f} and {costs['small'].megabytes:.0f} MB")
    heavy.unlink()
    output.unlink(missing_ok=True)


def repairing_in_place(folder, write):
    paths = {
        "small": write(folder / "small.gguf", gibibytes=1 / 64),
        "large": write(folder / "large.gguf", gibibytes=8),
    }

    def restore(name):
        once([ENDMARK, "undo", paths[name]], statuses=(0, 2))

    def evict_and_restore(name):
        with paths[name].open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        restore(name)

    def restore_and_read(name):
        restore(name)
        once(["cksum", paths[name]])

    for state, before in ("on disk", evict_and_restore), ("all in the page cache", restore_and_read):
        costs = side_by_side({name: [ENDMARK, "fix", path, "--in-place"] for name, path in paths.items()}, 3, before)
        ratio = f"{costs['large'].wall / costs['small'].wall:.2f} ({costs['large'].wall:.2f} s)"
        row(f"`fix --in-place`, adding a key, 8 GiB / 16 MiB, wall time, {state}", ratio, "2")
    paths["large"].unlink()


def checking_a_folder(folder):
    (fleet := folder / "fleet").mkdir()
    paths = [shutil.copy(folder / "small.gguf", fleet / f"{number}.gguf") for number in range(100)]
    separate = sum(once([ENDMARK, "check", path]).cpu for path in paths)
    row("`check` of a folder of 100 / 100 runs, CPU", f"1/{separate / once([ENDMARK, 'check', fleet]).cpu:.0f}", "1/5")


if __name__ == "__main__":
    fields = gguf.GGUFReader(GEMMA_4).fields
    *vocabulary, template = (
        fields[f"tokenizer.{key}"].contents() for key in ("ggml.tokens", "ggml.token_type", "chat_template")
    )
    del fields

    def write(path, **sizes):
        return write_model(path, vocabulary, template, **sizes)

    with tempfile.TemporaryDirectory() as scratch:
        print("| Measure | Result | Bound |\n|---|---|---|")
        checking(Path(scratch), write)
        copying(Path(scratch))
        repairing_in_place(Path(scratch), write)
        checking_a_folder(Path(scratch))
