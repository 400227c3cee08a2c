"""`check --data` beside transformers' `apply_chat_template`, and its memory on ten times the rows. Needs Linux."""

import json
import random
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import pyarrow
from measure import ENDMARK, once, row
from pyarrow import parquet
from transformers import AutoTokenizer

from support.real_models import SMOL, snapshot

CHATS = 100_000
ROUNDS = 3
# Nearly every chat has more bytes than this, so endmark tokenizes it. Some have more tokens, and are truncated.
MAX_LENGTH = 256


def chats(count):
    """One to three exchanges, of common words."""
    vocabulary = json.loads((snapshot(SMOL) / "vocab.json").read_text(encoding="utf-8"))
    words = [text[1:] for text in vocabulary if text.startswith("Ġ") and text[1:].isascii()][:20_000]
    chance = random.Random(0)

    def message(role, most):
        return {"role": role, "content": " ".join(chance.choices(words, k=chance.randint(5, most))) + "."}

    for _ in range(count):
        exchanges = ((message("user", 40), message("assistant", 120)) for _ in range(chance.randint(1, 3)))
        yield {"messages": [each for exchange in exchanges for each in exchange]}


def write(path, count):
    rows = chats(count)
    if path.suffix == ".parquet":
        with parquet.ParquetWriter(path, pyarrow.Table.from_pylist([*chats(1)]).schema) as writer:
            while group := list(islice(rows, 10_000)):
                writer.write_table(pyarrow.Table.from_pylist(group))
        return path
    start, between, end = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w", encoding="utf-8") as file:
        file.writelines((between if number else start) + json.dumps(each) for number, each in enumerate(rows))
        file.write(end)
    return path


def seconds_of_transformers(tokenizer, path):
    """In batches, which is its fastest way. Its imports and the loading of the tokenizer are not counted."""
    start = time.perf_counter()
    with path.open(encoding="utf-8") as lines:
        while batch := [json.loads(line)["messages"] for line in islice(lines, 1000)]:
            tokenizer.apply_chat_template(batch, tokenize=True)
    return time.perf_counter() - start


def check(path, *options):
    return once([ENDMARK, "check", snapshot(SMOL), "--data", path, *options])


def main(folder):
    tokenizer, data = AutoTokenizer.from_pretrained(snapshot(SMOL)), write(folder / "chats.jsonl", CHATS)
    limited = "--max-length", MAX_LENGTH
    rounds = [
        (seconds_of_transformers(tokenizer, data), check(data).wall, check(data, *limited).wall) for _ in range(ROUNDS)
    ]
    for column, name in (1, "`check --data`"), (2, "The same with `--max-length`"):
        ratio = statistics.median(each[column] / each[0] for each in rounds)
        seconds = statistics.median(each[column] for each in rounds)
        row(f"{name} / `apply_chat_template`, {CHATS:,} chats, wall time", f"{ratio:.2f} ({seconds:.1f} s)", "1")
    for suffix, options in (".jsonl", ("--max-length", 2048)), (".json", ()), (".parquet", ()):
        small, large = (check(write(folder / f"rows{suffix}", count), *options) for count in (CHATS, 10 * CHATS))
        result = f"{large.megabytes / small.megabytes:.2f} ({large.megabytes:.0f} MB)"
        row(
            f"Memory, {10 * CHATS:,} / {CHATS:,} chats, `{suffix}`{' with `--max-length`' * bool(options)}",
            result,
            "1.1",
        )


if __name__ == "__main__":
    print("| Measure | Result | Bound |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
