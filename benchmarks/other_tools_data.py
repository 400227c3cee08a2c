"""`check --data` beside `ftgate data`, on SmolLM2-135M-Instruct. The argument is the `bin` folder that has ftgate."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import ENDMARK, side_by_side
from other_tools import verdict
from training import write
from transformers import AutoTokenizer

import endmark
from support.real_models import SMOL, snapshot

MODEL, MAX_LENGTH, ROWS = snapshot(SMOL), 256, 20
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": PARAMETERS}}]


def chat(number, question=None, answer=None):
    question = f"What comes after {number}?" if question is None else question
    answer = f"That is {number + 1}." if answer is None else answer
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def with_call(number, **arguments):
    question, answer = chat(number)
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    steps = [{"role": "assistant", "content": "I ask.", "tool_calls": [call]}, {"role": "tool", "content": "Rain."}]
    return {"messages": [question, *steps, answer], "tools": TOOLS}


def faults():
    """For each fault, a function from a row's number to the row."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def masked(number):
        ids = tokenizer.apply_chat_template(chat(number))["input_ids"]
        return {"input_ids": ids, "labels": [-100 if token == tokenizer.eos_token_id else token for token in ids]}

    return {
        "`max_length` truncates the answer": lambda n: {"messages": chat(n, answer=f"{n} and" * MAX_LENGTH)},
        "`max_length` ends the row in the prompt": lambda n: {"messages": chat(n, question=f"{n} and" * MAX_LENGTH)},
        "The answer is empty": lambda n: {"messages": chat(n, answer="")},
        "The labels mask the EOS": masked,
        "A `text` column is in another format": lambda n: {"text": f"### Instruction:\nSay {n}.\n\n### Response:\n{n}"},
        "The chat template drops the tool calls": lambda n: with_call(n, city="Bern"),
        "A tool call lacks a required argument": with_call,
        "Rows are duplicates": lambda _: {"messages": chat(0)},
        "`chosen` equals `rejected`": lambda n: {"chosen": chat(n), "rejected": chat(n)},
    }


def ours(path):
    try:
        report = endmark.check(MODEL, data=path, max_length=MAX_LENGTH)
    except endmark.EndmarkError:
        return None
    return {(each.rule, each.severity) for each in report.findings}


def ftgate(tools, path):
    return [tools / "ftgate", "data", path, "--model", MODEL, "--max-seq-len", str(MAX_LENGTH), "--format", "json"]


def theirs(tools, path):
    report = json.loads(subprocess.run(ftgate(tools, path), capture_output=True).stdout)
    return None if report["format"] == "unknown" else {(each["code"], each["level"]) for each in report["issues"]}


def compare(path, tools):
    def findings(row):
        path.write_text("".join(json.dumps(row(number)) + "\n" for number in range(ROWS)))
        return ours(path), theirs(tools, path)

    healthy = findings(lambda number: {"messages": chat(number)})
    print("In the healthy rows:", *map(sorted, healthy))
    print("\n| Fault, in every row | endmark | ftgate |\n|---|---|---|")
    for name, row in faults().items():
        # Any tool call is a fault with this chat template, so a wrong one is held against a right one.
        usual = findings(lambda number: with_call(number, city="Bern")) if row is with_call else healthy
        pairs = zip(findings(row), usual, strict=True)
        cells = ["does not read such rows" if found is None else verdict(found - known) for found, known in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    write(path, 10_000)
    commands = {"endmark": [ENDMARK, "check", MODEL, "--data", path, "--max-length", MAX_LENGTH]}
    for tool, cost in side_by_side(commands | {"ftgate": ftgate(tools, path)}, 3).items():
        print(f"{tool}, 10,000 chats: {cost.wall:.1f} s, {cost.megabytes:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch) / "train.jsonl", Path(sys.argv[1]))
