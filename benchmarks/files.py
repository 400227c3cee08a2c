"""`check`, `diff` and `fix` on large files. Needs Linux. Name sections to run only those.

`copying` and `in-place` need 20 GB of scratch space.
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from measure import ENDMARK, in_turns, median_cost, once, ratio, row, side_by_side

from support.engines import llama_cpp
from support.headers import CONTROL, NORMAL, USER_DEFINED, finish
from support.hub import COMMIT, Hub
from support.real_models import llama_cpp_sources
from support.sources import write_json
from support.spoiling import Original
from support.vocabularies import vocabulary

SIZE = 262_144
TEMPLATE = (llama_cpp_sources() / "models" / "templates" / "Qwen3.5-4B.jinja").read_text(encoding="utf-8")
# Each has a test vocabulary of llama.cpp's, its `tokenizer.ggml.model`, and the markers whose place ChatML's take.
FORMS = {
    "without merges": ("gemma-4", "llama", "<|turn>", "<turn|>"),
    "with merges": ("gemma-4", "gemma4", "<|turn>", "<turn|>"),
    "byte-level BPE": ("command-r", "gpt2", "<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
}


def vocabulary_of(form, end):
    name, _, *markers = FORMS[form]
    original, renamed = Original(vocabulary(name)), dict(zip(markers, ("<|im_start|>", end), strict=True))
    tokens = [renamed.get(text, text) for text in map(bytes.decode, original["tokens"].data)]
    types = [
        CONTROL if text in renamed.values() else kind
        for text, kind in zip(tokens, original["token_type"].data, strict=True)
    ]
    return tokens, types, original


def write_model(path, form="without merges", end="<|fertig|>", times=1, gibibytes=0.0):
    """With the default `end`, its answers never stop, so that `fix` has work to do."""
    tokens, types, original = vocabulary_of(form, end)
    extra = [f"{tokens[number % len(tokens)]}~{number}" for number in range(SIZE * times - len(tokens))]
    writer = gguf.GGUFWriter(path, "gemma3")
    writer.add_tokenizer_model(FORMS[form][1])
    writer.add_token_list(tokens + extra)
    writer.add_token_types(types + [NORMAL] * len(extra))
    if "scores" in original:
        writer.add_token_scores([-float(rank) for rank in range(SIZE * times)])
    if "pre" in original:
        writer.add_tokenizer_pre(original["pre"].data)
    if form != "without merges":
        writer.add_token_merges(list(original["merges"].data))
    writer.add_add_space_prefix(False)
    writer.add_bos_token_id(original["bos_token_id"].data)
    writer.add_eos_token_id(1)
    writer.add_chat_template(TEMPLATE.replace("<|im_end|>", end))
    block = np.random.default_rng(0).random((1024, 4096), dtype=np.float32)
    for number in range(round(gibibytes * 64)):
        writer.add_tensor(f"blk.{number}.ffn_up.weight", block)
    finish(writer)
    return path


def write_source(folder):
    """Gemma 4's tokenizer.json, indented as transformers saves it."""
    from tokenizers import AddedToken, Tokenizer, models, normalizers

    tokens, types, original = vocabulary_of("with merges", "<|fertig|>")
    merges = [tuple(merge.decode().split(" ")) for merge in original["merges"].data]
    ids = {text: token for token, text in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    whole = [(text, kind) for text, kind in zip(tokens, types, strict=True) if kind in (CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(text, special=kind == CONTROL, normalized=False) for text, kind in whole])
    template = TEMPLATE.replace("<|im_end|>", "<|fertig|>")
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|fertig|>", "chat_template": template})
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def shown(cost):
    return f"{cost.cpu:.2f} s, {cost.megabytes:.0f} MB"


def growth(small, large):
    return f"{large.cpu / small.cpu:.1f} and {large.megabytes / small.megabytes:.1f} times"


def checking(folder):
    tokenize = llama_cpp() / "bin" / "llama-tokenize"
    for form in FORMS:
        path = write_model(folder / "model.gguf", form)
        commands = [tokenize, "-m", path, "-p", "a"], [ENDMARK, "check", path]
        costs = in_turns(45, *(partial(once, command) for command in commands))
        cpu = [{number: cost.cpu for number, cost in each.items()} for each in costs]
        result = f"{ratio(cpu, 1)}; {shown(median_cost(each[1] for each in costs))}"
        row(f"`check` / `llama-tokenize`, CPU, {form}", result, "0.7, 80 MB")


def growing(folder):
    commands = {}
    for times in 1, 10:
        a = write_model(folder / f"a{times}.gguf", times=times)
        # One other token, so that the two share no work.
        b = folder / f"b{times}.gguf"
        b.write_bytes(a.read_bytes().replace(b"<|fertig|>", b"<|beende|>"))
        commands |= {("check", times): [ENDMARK, "check", a], ("diff", times): [ENDMARK, "diff", a, b]}
    costs = side_by_side(commands, runs=3)
    row("`diff` of two files whose vocabularies differ", shown(costs["diff", 1]))
    for name in "check", "diff":
        row(f"`{name}`, CPU and memory, ten times the vocabulary", growth(costs[name, 1], costs[name, 10]), "10")


def with_a_source(folder):
    tokenizer = write_source(folder / "source")
    check = [ENDMARK, "check", write_model(folder / "model.gguf", "with merges"), "--source", tokenizer.parent]
    load = [sys.executable, "-c", f"import tokenizers; tokenizers.Tokenizer.from_file({json.dumps(str(tokenizer))})"]
    costs, size = side_by_side({"check": check, "peer": load}, runs=3), tokenizer.stat().st_size
    result = f"{costs['check'].cpu / costs['peer'].cpu:.2f} ({shown(costs['check'])})"
    row(f"`check --source` / loading it in `tokenizers`, CPU, a `tokenizer.json` of {size / 1e6:.0f} MB", result)
    with tokenizer.open("ab") as file:
        file.write(b" " * 9 * size)
    row("`check --source`, that file padded to ten times its size", f"refused ({shown(once(check, statuses=(2,)))})")


def on_a_hub(folder):
    header, costs = write_model(folder / "model.gguf").read_bytes(), {}
    with Hub(folder / "home") as hub:
        for count in 1, 20, 200:
            hub.repos[f"org/m{count}", COMMIT] = {f"m-{number}-Q4_0.gguf": header for number in range(count)}
            costs[count] = once(["env", *map("=".join, hub.env.items()), ENDMARK, "check", f"org/m{count}"])
    row("`check` of a hub repository on loopback, 1 quantization", shown(costs[1]))
    row("The same with 20", shown(costs[20]))
    row("The same with 200 / with 20, CPU and memory", growth(costs[20], costs[200]), "10")


def copying(folder):
    heavy, output = write_model(folder / "heavy.gguf", gibibytes=4), folder / "output.gguf"
    plain = write_model(folder / "plain.gguf")
    commands = {
        "fix": [ENDMARK, "fix", heavy, "-o", output],
        "cp": ["cp", heavy, output],
        "check": [ENDMARK, "check", heavy],
        "plain": [ENDMARK, "check", plain],
        "small": [ENDMARK, "fix", plain, "-o", output],
    }
    costs = side_by_side(commands, runs=9, before=lambda _: output.unlink(missing_ok=True))
    fix, copy = costs["fix"], costs["cp"]
    share = (fix.wall - costs["check"].wall) / copy.wall
    row("(`fix -o` less one `check`) / `cp`, wall time, 4 GiB", f"{share:.2f} (`cp`: {copy.wall:.1f} s)", "1.2")
    row("`fix -o`, peak memory, 4 GiB and no tensors", f"{fix.megabytes:.0f} and {costs['small'].megabytes:.0f} MB")
    row("`check`, CPU, with 4 GiB of tensors", f"{costs['check'].cpu / costs['plain'].cpu:.2f} times", "about 1")


def repairing_in_place(folder):
    paths = {
        "small": write_model(folder / "small.gguf", gibibytes=1 / 64),
        "large": write_model(folder / "large.gguf", gibibytes=8),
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
        result = f"{costs['large'].wall / costs['small'].wall:.2f} ({costs['large'].wall:.2f} s)"
        row(f"`fix --in-place`, adding a key, 8 GiB / 16 MiB, wall time, {state}", result, "2")


def checking_a_folder(folder):
    (fleet := folder / "fleet").mkdir()
    small = write_model(folder / "small.gguf", gibibytes=1 / 64)
    paths = [shutil.copy(small, fleet / f"{number}.gguf") for number in range(100)]
    separate = sum(once([ENDMARK, "check", path]).cpu for path in paths)
    row("`check` of a folder of 100 / 100 runs, CPU", f"1/{separate / once([ENDMARK, 'check', fleet]).cpu:.0f}", "1/5")


SECTIONS = {
    "check": checking,
    "growth": growing,
    "source": with_a_source,
    "hub": on_a_hub,
    "folder": checking_a_folder,
    "copying": copying,
    "in-place": repairing_in_place,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(SECTIONS):
        sys.exit(f"the sections are {', '.join(SECTIONS)}")
    print("| Measure | Result | Bound |\n|---|---|---|")
    for section in sys.argv[1:] or SECTIONS:
        with tempfile.TemporaryDirectory() as scratch:
            SECTIONS[section](Path(scratch))
