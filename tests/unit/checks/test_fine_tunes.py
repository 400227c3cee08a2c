"""A saved fine-tune: untrained rows, adapters, files that disagree, and a generation prompt that differs."""

import json
import struct

import numpy as np
import pytest

import endmark
from support.bench import found
from support.command import run_json
from support.headers import CONTROL, Model, chatml, healthy_chat
from support.hub import Hub
from support.sources import write_json, write_source

MODEL = healthy_chat("<|spare|>")
END, START, TEXT_END = MODEL.ids("<|im_end|>", "<|im_start|>", "<|endoftext|>")


def write_tables(path, tables, dtype="F32"):
    index, data = {}, b""
    for name, table in tables.items():
        wide = table.astype("<f4")
        packed = {"F32": wide, "F16": wide.astype("<f2"), "BF16": (wide.view("<u4") >> 16).astype("<u2")}[dtype]
        index[name] = {"dtype": dtype, "shape": table.shape, "data_offsets": [len(data), len(data) + packed.nbytes]}
        data += packed.tobytes()
    header = json.dumps(index).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def table(end=None):
    rows = np.random.default_rng(0).normal(size=(len(MODEL.tokens), 256))
    rows[END] = rows[END] if end is None else end(rows)
    return rows


def copy_of_the_start(rows):
    return rows[START] * 1.01


def folder_of(path, rows, eos="<|im_end|>", dtype="F32", head=None, files=None, **settings):
    files = {"config.json": {"model_type": "llama", "eos_token_id": MODEL[eos]}} | (files or {})
    write_source(path, MODEL, files=files, **{"eos_token": eos, "chat_template": chatml()} | settings)
    tables = {"model.embed_tokens.weight": rows} | ({} if head is None else {"lm_head.weight": head})
    write_tables(path / "model.safetensors", tables, dtype)
    return path


def adapter_of(path, base, **config):
    files = {"adapter_config.json": {"base_model_name_or_path": str(base), **config}}
    return write_source(path, MODEL, files=files, eos_token="<|im_end|>", chat_template=chatml())


def findings(model, **options):
    return found(endmark.check(model, **options), "error", "warning", "note")


ENDS = {
    "zero": (lambda rows: 0, "error"),
    "a near copy": (copy_of_the_start, "error"),
    "the mean": (lambda rows: rows.mean(axis=0), "error"),
    "hardly moved": (lambda rows: rows[START] * 1.025, "warning"),
    "trained": (lambda rows: rows[START] * 1.1, None),
    "not a number": (lambda rows: np.nan, None),
}


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("name", ENDS)
def test_the_row_of_the_end_of_turn_token(tmp_path, name, dtype):
    end, severity = ENDS[name]
    folder = folder_of(tmp_path, table(end), dtype=dtype)
    assert (findings(folder).get("token-untrained"), endmark.fix(folder).edits) == (severity, ())


def test_the_output_table_counts_and_a_copy_of_a_stop_token_does_no_harm(tmp_path):
    assert findings(folder_of(tmp_path / "a", table(copy_of_the_start), head=table())) == {}
    assert findings(folder_of(tmp_path / "b", table(), head=table(copy_of_the_start))) == {"token-untrained": "error"}
    both = {"generation_config.json": {"eos_token_id": [END, TEXT_END]}}
    assert findings(folder_of(tmp_path / "c", table(lambda rows: rows[TEXT_END]), files=both)) == {}


def test_a_template_that_nobody_trained_for(tmp_path):
    shipped = folder_of(tmp_path / "one", table(copy_of_the_start), eos="<|endoftext|>")
    bare = folder_of(tmp_path / "two", table(copy_of_the_start), eos="<|endoftext|>", chat_template=None)
    assert (findings(shipped), findings(bare)) == ({"token-untrained": "note"}, {})
    assert findings(shipped, source=bare) == {"token-untrained": "error"}
    (shipped / "training_args.bin").touch()
    assert findings(shipped) == {"token-untrained": "warning"}
    assert findings(folder_of(tmp_path / "three", table(), eos="<|endoftext|>"))["stop-missing"] == "error"


@pytest.mark.parametrize(
    ("config", "is_trained"),
    [
        ({}, False),
        ({"modules_to_save": ["lm_head"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, True),
        ({"trainable_token_indices": [END]}, True),
        ({"trainable_token_indices": {"embed_tokens": [START]}}, False),
    ],
)
def test_an_adapter_is_judged_by_its_bases_rows(tmp_path, config, is_trained):
    base = folder_of(tmp_path / "base", table(copy_of_the_start), eos="<|endoftext|>", chat_template=None)
    expected = {"stop-missing": "warning"} if is_trained else {"token-untrained": "error"}
    assert findings(adapter_of(tmp_path / "adapter", base, **config)) == expected


def test_an_adapter_whose_base_has_moved(tmp_path):
    adapter = adapter_of(tmp_path / "adapter", tmp_path / "gone")
    assert {"base", "weights"} <= {each.check for each in endmark.check(adapter).skipped}
    base = folder_of(tmp_path / "base", table(copy_of_the_start))
    assert findings(adapter, source=base) == {"token-untrained": "error"}


def test_only_a_few_rows_are_fetched_from_the_hub(tmp_path):
    rows = np.concatenate([table(copy_of_the_start), np.random.default_rng(1).normal(size=(20_000, 256))])
    with Hub(tmp_path / "home") as hub:
        hub.publish("org/base", folder_of(tmp_path / "base", rows))
        report = run_json("check", adapter_of(tmp_path / "adapter", "org/base"), env=hub.env)
    assert "token-untrained" in json.dumps(report)
    assert hub.sent < rows.size * 4 // 20


DISAGREEMENTS = {
    "added_tokens_decoder has": {"added_tokens_decoder": {str(START): {"content": "<|im_end|>", "special": True}}},
    "special_tokens_map.json says": {
        "files": {"special_tokens_map.json": {"pad_token": "a"}},
        "pad_token": "<|spare|>",
    },
    "the post-processor adds": {
        "post": {
            "type": "TemplateProcessing",
            "single": [{"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {"x": {"id": "x", "ids": [5], "tokens": ["<|spare|>"]}},
        }
    },
}


@pytest.mark.parametrize("evidence", DISAGREEMENTS)
def test_files_that_contradict_each_other(tmp_path, evidence):
    report = endmark.check(folder_of(tmp_path, table(), **DISAGREEMENTS[evidence]))
    assert any(each.rule == "source-disagrees" and evidence in each.evidence for each in report.findings)


def test_two_different_templates(tmp_path):
    (folder_of(tmp_path, table()) / "chat_template.jinja").write_text(chatml() + "\n")
    assert findings(tmp_path) == {}
    (tmp_path / "chat_template.jinja").write_text(chatml(lead="Hi"))
    assert findings(tmp_path) == {"source-disagrees": "warning"}


@pytest.mark.parametrize("wrong", [{"type": "Metaspace", "replacement": "▁"}, None])
def test_a_decoder_that_does_not_fit_is_restored_from_the_base(tmp_path, wrong):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    for name, decoder in ("base", byte_level), ("tuned", wrong):
        path = folder_of(tmp_path / name, table(), tokenizer_class="TokenizersBackend") / "tokenizer.json"
        write_json(path, json.loads(path.read_text()) | {"pre_tokenizer": byte_level, "decoder": decoder})
    assert (findings(tmp_path / "tuned"), endmark.fix(tmp_path / "tuned").edits) == ({"source-tokenizer": "error"}, ())
    before = (tmp_path / "tuned/tokenizer.json").read_bytes()
    assert endmark.fix(tmp_path / "tuned", source=tmp_path / "base", in_place=True).after.findings == ()
    endmark.undo(tmp_path / "tuned")
    assert (tmp_path / "tuned/tokenizer.json").read_bytes() == before


def test_another_models_tokenizer_is_no_base(tmp_path, bench):
    with pytest.raises(endmark.EndmarkError, match="not the base model of"):
        endmark.check(folder_of(tmp_path / "model", table()), source=bench.source(Model(tokenizer="bert")))


def test_a_word_as_a_special_token(bench):
    model = healthy_chat(("Hamlet", CONTROL), ("<tag>", CONTROL), ("eng_Latn", CONTROL))
    (finding,) = endmark.check(bench.source(model, eos_token="<|im_end|>", chat_template=chatml())).findings
    assert (finding.rule, finding.evidence.split()[0]) == ("tokenizer-special-word", '"Hamlet"')


@pytest.mark.parametrize(
    ("trained", "prompted", "differs"),
    [("Answer: ", "Reply: ", True), ("", "Sure, ", True), ("A:", "A: ", False), ("", "<think>\n", False)],
)
def test_a_generation_prompt_that_is_no_prefix_of_the_answer(bench, trained, prompted, differs):
    template = chatml(body=f"{{{{ '{trained}' if m.role == 'assistant' }}}}{{{{ m.content }}}}")
    template = template.replace("assistant\n{% endif", f"assistant\n{prompted}{{% endif")
    assert ("template-prompt-differs" in bench.findings(healthy_chat(template=template))) == differs


def test_an_architecture_that_the_converter_lacks(tmp_path):
    config = {"config.json": {"architectures": ["MyOwnForCausalLM"], "eos_token_id": END}}
    folder = folder_of(tmp_path, table(), files=config)
    assert findings(folder) == {"conversion-refused": "warning"}
    assert findings(folder, engines=["ollama"]) == {"conversion-refused": "error"}


@pytest.mark.parametrize("adds_bos", [None, True])
def test_a_sentencepiece_class_over_a_byte_level_tokenizer_stays_if_only_it_adds_bos(tmp_path, adds_bos):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|spare|>", "add_bos_token": adds_bos}
    path = folder_of(tmp_path, table(), **settings) / "tokenizer.json"
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    write_json(path, json.loads(path.read_text()) | {"pre_tokenizer": byte_level, "decoder": byte_level})
    (finding,) = (each for each in endmark.check(tmp_path).findings if each.rule == "source-tokenizer")
    assert finding.fixable == (not adds_bos)
