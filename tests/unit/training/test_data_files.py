"""`check --data`: each kind of row, each fault, and files as users save them."""

import json

import pyarrow
import pytest
from pyarrow import parquet

import endmark
from endmark.formats.data import records
from support.bench import found
from support.command import assert_refused, run, run_anew
from support.headers import BYTE_LEVEL, Model, chatml, healthy_chat

CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
MESSAGES = {"messages": CHAT}
PROMPT = "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n"
TEXT = f"{PROMPT}Me.<|im_end|>\n"
ALPACA = "### Instruction:\nWho?\n\n### Response:\nMe."
SHAREGPT = [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Me."}]
CHATML = healthy_chat("<s>", pad="<|im_end|>")
WITH_BOS = healthy_chat("<s>", bos="<s>", add_bos=True, template=chatml(lead="{{ bos_token }}"))
BASE = Model("<|endoftext|>", "<s>", eos="<|endoftext|>", bos="<s>", add_bos=True, pad="<|endoftext|>")


def ids_of(text, model=CHATML, split=False):
    ids = []
    while text:
        special = next((token for token in model.tokens[len(BYTE_LEVEL) + 3 :] if text.startswith(token)), None)
        piece = special if special and not split else text[0]
        ids.append(model[{" ": "Ġ", "\n": "Ċ"}.get(piece, piece)])
        text = text.removeprefix(piece)
    return ids


def tokenized(*parts, model=CHATML, **further):
    """A part in a list is masked out of the loss."""
    each = [(ids_of("".join(part), model), isinstance(part, list)) for part in parts]
    labels = [-100 if is_masked else token for ids, is_masked in each for token in ids]
    return {"input_ids": [token for ids, _ in each for token in ids], "labels": labels, **further}


def by_id(text, *columns):
    """As a collator gives it that takes every pad token for padding."""
    ids, pad = ids_of(text), CHATML["<|im_end|>"]
    masked = {"labels": [-100 if i == pad else i for i in ids], "attention_mask": [int(i != pad) for i in ids]}
    return {"input_ids": ids, "labels": ids} | {column: masked[column] for column in columns}


@pytest.fixture
def check(bench):
    def check(rows, model=CHATML, **options):
        data = bench.folder / "data.jsonl"
        data.write_bytes(rows if isinstance(rows, bytes) else "\n".join(map(json.dumps, rows)).encode())
        report = endmark.check(bench.file(model), data=data, **options)
        return endmark.Report(model="m", findings=tuple(f for f in report.findings if f.rule.startswith("training-")))

    return check


def rules(report):
    return {rule.removeprefix("training-"): severity for rule, severity in found(report, "error", "warning").items()}


HEALTHY = {
    "messages": {"messages": CHAT},
    "a bare list": CHAT,
    "messages as a string": {"messages": json.dumps(CHAT)},
    "ShareGPT": {"conversations": SHAREGPT, "system": "Be brief."},
    "prompt and completion": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "Alpaca": {"instruction": "Who?", "input": "", "output": "Me."},
    "text": {"text": TEXT},
    "ids": {"input_ids": ids_of(TEXT)},
    "completion-only": tokenized([PROMPT], "Me.<|im_end|>", ["\n"]),
    "only the last answer": tokenized([TEXT + PROMPT], "Me.<|im_end|>"),
    "right padding": tokenized(TEXT, ["<|im_end|>" * 5]),
    "left padding": tokenized(["<|im_end|>" * 5], TEXT),
    "an attention mask by id": by_id((TEXT * 2).strip(), "attention_mask"),
    "floats": {"input_ids": list(map(float, ids_of(TEXT)))},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_rows(check, name):
    assert check([HEALTHY[name]] * 3, max_length=200).findings == ()


FAULTS = {
    "masked by id": (tokenized(f"{PROMPT}Me.", ["<|im_end|>"], "\n"), "eos-masked"),
    "masked by position": (tokenized([PROMPT], "Me.", ["<|im_end|>\n"]), "eos-masked"),
    "a completion mask": (
        {"input_ids": (i := ids_of(TEXT)), "completion_mask": [1] * (len(i) - 2) + [0, 0]},
        "eos-masked",
    ),
    "absent": (tokenized(f"{PROMPT}Me."), "eos-missing"),
    "absent from a text": ({"text": f"{PROMPT}Me."}, "eos-missing"),
    "masked by id, in attention too": (by_id(TEXT * 2, "labels", "attention_mask"), "eos-masked"),
    "split": ({"input_ids": ids_of(TEXT, split=True)}, "eos-split"),
    "Alpaca's prompt": ({"text": f"{ALPACA}<|im_end|>"}, "format"),
    "a bare completion": ({"prompt": "Who?", "completion": " Me."}, "format"),
    "a lost line break": (tokenized(TEXT.replace("<|im_end|>\n", "<|im_end|>")), "format"),
    "other roles": (tokenized(TEXT.replace("user", "human").replace("assistant", "gpt")), "format"),
    "no loss": (tokenized([TEXT]), "no-loss"),
    "loss on the prompt": (tokenized(PROMPT, ["Me.<|im_end|>"]), "no-loss"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_an_error_in_most_rows_and_a_warning_in_a_few(check, name):
    row, rule = FAULTS[name]
    assert rules(check([HEALTHY["ids"], row, row])) == {rule: "error"}
    (finding,) = check([HEALTHY["ids"], HEALTHY["ids"], row]).findings
    assert (finding.severity, finding.summary[-14:], finding.evidence[:7]) == ("warning", "in 1 of 3 rows", "line 3:")


def test_truncation(check):
    length = len(ids_of(TEXT)) - 1
    for row in HEALTHY["messages"], HEALTHY["text"], HEALTHY["ids"]:
        assert rules(check([row], max_length=length)) == {}
        assert (
            rules(check([row], max_length=length - 1))
            == rules(check([row], max_length=8))
            == {"eos-truncated": "error"}
        )
    assert rules(check([{"messages": CHAT * 2}], max_length=2 * length - 1)) == {"eos-truncated": "warning"}
    already = {"input_ids": ids_of(PROMPT + "a" * 99)[:32]}
    assert rules(check([already, already, HEALTHY["ids"]])) == {"eos-truncated": "error"}


def test_two_causes_that_together_touch_most_rows(check):
    masked, absent = FAULTS["masked by id"][0], FAULTS["absent"][0]
    rows = [masked, masked, absent, HEALTHY["ids"], HEALTHY["ids"]]
    assert rules(check(rows)) == {"eos-masked": "error", "eos-missing": "warning"}


def test_packed_rows_are_told_apart(check):
    first, second = ids_of(f"{PROMPT}Me."), ids_of(TEXT)
    packed = {"input_ids": first + second}
    for marks in {"seq_lengths": [len(first), len(second)]}, {"attention_mask": [1] * len(first) + [2] * len(second)}:
        assert [each.summary[-11:] for each in check([packed | marks]).findings] == ["1 of 2 rows"]


def test_an_end_that_the_chosen_engine_does_not_stop_on(check):
    model = healthy_chat(eos="<|endoftext|>")
    assert rules(check([MESSAGES], model)) == {}
    assert rules(check([MESSAGES], model, engines=["transformers"])) == {"eos-missing": "error"}


def test_bos_is_held_against_what_the_engine_sends(check):
    assert rules(check([CHAT, {"text": TEXT}], WITH_BOS)) == {}
    assert rules(check([{"text": f"<s>{TEXT}"}], WITH_BOS)) == {"bos-doubled": "error"}
    assert rules(check([HEALTHY["ids"]], WITH_BOS)) == {"bos-missing": "error"}
    assert rules(check([tokenized(f"<s>{TEXT}")])) == {"bos-unwanted": "warning"}
    only_added = healthy_chat("<s>", bos="<s>", add_bos=True)
    assert rules(check([MESSAGES], only_added)) == {"bos-missing": "error"}
    assert rules(check([MESSAGES], only_added, engines=["transformers"])) == {}


def test_plain_text(check):
    def ids(*parts):
        return tokenized(*parts, model=BASE)

    assert rules(check([{"text": "Rain."}, {"prompt": "Who?", "completion": "Me."}], BASE, max_length=50)) == {}
    assert rules(check([ids("<s>Rain.<|endoftext|><s>Sn"), ids("ow falls"), ids("and falls")], BASE)) == {}
    assert rules(check([ids("<s>Rain.")], BASE)) == {"eos-missing": "warning"}
    assert rules(check([ids("<s>Rain.", ["<|endoftext|>"])], BASE)) == {"eos-masked": "error"}
    assert rules(check([ids(f"<s>{ALPACA}")], BASE)) == {"eos-missing": "error"}
    assert rules(check([{"text": "Rain."}])) == {"format": "warning"}
    assert rules(check([MESSAGES], BASE)) == {"format": "error"}


def test_a_role_that_the_template_leaves_out(check):
    template = chatml().replace("in messages", "in messages if m.role != 'system'")
    report = check([{"messages": [{"role": "system", "content": "Who?"}, *CHAT]}], healthy_chat(template=template))
    assert (rules(report), '"system"' in report.findings[0].summary) == ({"role-dropped": "error"}, True)


def test_reasoning_that_the_template_strips(check):
    model = healthy_chat(template=chatml().replace("m.content", "m.content.split('</think>')[-1]"))
    thinking = {"role": "assistant", "content": "<think>Hm.</think>Me."}
    assert rules(check([{"messages": [CHAT[0], thinking]}], model)) == {"role-dropped": "warning"}
    assert rules(check([{"messages": [CHAT[0], thinking, *CHAT]}], model)) == {}


def test_a_generation_prompt_with_an_eos_after_it(check):
    assert rules(check([tokenized(f"{TEXT}<|im_start|>assistant\n<|im_end|>")])) == {"empty-answer": "warning"}


def test_what_a_trainer_may_not_do_to_a_row_is_said(bench):
    (data := bench.folder / "data.jsonl").write_text(json.dumps(HEALTHY["ShareGPT"]))
    assert "assumed that your code renames" in str(endmark.check(bench.file(CHATML), data=data))


def test_a_sentencepiece_vocabulary(check):
    model = Model("<|im_start|>", "<|im_end|>", tokenizer="llama", eos="<|im_end|>", template=chatml(lead="<s>"))
    assert rules(check([MESSAGES], model, max_length=100)) == {}
    assert rules(check([MESSAGES], model, max_length=28)) == {"eos-truncated": "error"}


def test_bad_rows_are_named_and_the_rest_are_checked(check):
    good = json.dumps(FAULTS["absent"][0]).encode()
    bad = [b"{", b'{"messages": []}', b'{"text": "\xff"}', b'{"a": 1}', b"3", b'{"input_ids": [9999]}']
    bad += [b'{"messages": [{"role": "user", "content": "Hi"}]}', b'{"input_ids": [1], "labels": []}']
    report = check(b"\n".join([*bad, *[good] * 9]))
    assert rules(report) == {"eos-missing": "error", "bad-row": "warning"}
    assert all(f"line {number}" in report.findings[1].evidence for number in range(1, 9))


ROWS = [{"messages": CHAT}, {"text": f"{PROMPT}Mé."}, {"messages": CHAT}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "BOM and CRLF": ("\ufeff" + JSONL.replace("\n", "\r\n"), "line 2"),
    "empty lines": ("\n" + JSONL.replace("\n", "\n \n"), "line 4"),
    "an array on one line": (json.dumps(ROWS), "row 2"),
    "an indented array": (json.dumps(ROWS, indent=2), "line 14"),
    "indented objects": ("\n".join(json.dumps(row, indent=1) for row in ROWS), "line 13"),
    "under a key": (json.dumps({"version": 1, "data": ROWS}, indent=1), "row 2"),
}


@pytest.mark.parametrize("block", [1 << 20, 64])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_users_save_it(check, monkeypatch, name, block):
    monkeypatch.setattr(records, "_BLOCK", block)
    (finding,) = check(SAVED[name][0].encode()).findings
    assert (finding.summary[-11:], finding.evidence.startswith(SAVED[name][1])) == ("1 of 3 rows", True)


def test_a_broken_row_in_an_array_spoils_only_itself(check):
    report = check(json.dumps([ROWS[0], *ROWS], indent=2).replace('"Who?"', "Who", 1).encode())
    assert [each.summary for each in report.findings][1:] == ["1 of 4 rows cannot be used"]


def test_parquet(check, tmp_path):
    rows = [{"messages": None, "text": None} | row for row in ROWS]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    content = (tmp_path / "rows.parquet").read_bytes()
    assert [each.evidence[:6] for each in check(content).findings] == ["row 2:"]
    with pytest.raises(endmark.EndmarkError, match="not a valid Parquet file"):
        check(content[:-20])


def test_a_row_past_the_limit_is_skipped(check, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 300)
    (finding,) = check([{"text": "a" * 999}, CHAT, CHAT]).findings
    assert finding.evidence.startswith("line 1: it is past the limit")


def test_a_template_that_loops_on_one_row_names_it(check):
    loop = "{% if messages[0].content == 'x' %}{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}{% endif %}"
    with pytest.raises(endmark.EndmarkError, match="cannot be run on line 2: it runs out of memory"):
        check([CHAT, [{"role": "user", "content": "x"}, CHAT[1]]], healthy_chat(template=chatml(lead=loop)))


def test_the_command(bench):
    model, data = bench.file(CHATML), bench.folder / "data.jsonl"
    data.write_text(json.dumps({"text": f"{PROMPT}\x1b[2J語"}))
    result = run_anew("check", model, "--data", data, "--max-length", 500, env={"PYTHONPROFILEIMPORTTIME": "1"})
    lines = result.stdout.splitlines()
    assert (result.returncode, "\x1b" in result.stdout, "| torch" in result.stderr) == (1, False, False)
    assert lines[2].index("^") == len(lines[1]) + 1  # The last character is two columns wide.
    assert_refused(run("check", model, "--max-length", 5), "needs --data")
    assert_refused(run("check", model, model, "--data", data), "name one")
    assert_refused(run("check", model, "--data", bench.folder / "absent"), "cannot read")
    for content, cause in (b"", "no rows"), (b"a,b\n1,2", "line 1"), (JSONL.encode("utf-16"), "UTF-8"):
        data.write_bytes(content)
        assert_refused(run("check", model, "--data", data), cause)
