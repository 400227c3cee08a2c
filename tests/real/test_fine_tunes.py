"""Saved fine-tunes of SmolLM2: untrained rows, a changed tokenizer, the converter, and runs in transformers."""

import ast
import json
import re
import subprocess
import sys

import pytest
from peft import get_peft_model
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

import endmark
from endmark.models import converter
from support.bench import found, without_agent_notes
from support.command import run, run_anew, run_json
from support.engines import llama_cpp
from support.headers import chatml
from support.real_models import SMOL, SMOL_BASE, convert, editable_copy, llama_cpp_sources, snapshot
from support.sources import serialized
from support.trainers import base_with_chatml, lora, model_of, sft, tokenizer_of

NUMBERS = "if x:\n    return  10\n<|new|>"


def checks_of(*arguments):
    return {check["name"]: check for check in run_json("verify", *arguments)["checks"]}


def failed(checks):
    return {name for name, check in checks.items() if check["status"] == "fail"}


def test_a_base_model_that_ships_a_template_is_a_base_model(tmp_path):
    folder = editable_copy(SMOL_BASE, tmp_path / "model", tokenizer_config={"chat_template": chatml()})
    assert found(endmark.check(folder), "error", "warning", "note") == {"token-untrained": "note"}
    assert (endmark.show(folder).kind, endmark.fix(folder).edits) == ("base", ())
    assert endmark.check(SMOL).skipped == ()


def test_a_lora_with_frozen_embeddings_fails_in_transformers_and_in_llama_cpp(tmp_path):
    model, settings = model_of(SMOL_BASE, layers=30), {"max_steps": 25, "per_device_train_batch_size": 2}
    trainer = sft(tmp_path, tokenizer=base_with_chatml(), model=model, peft=lora(), learning_rate=2e-3, **settings)
    trainer.train()
    trainer.save_model(adapter := tmp_path / "adapter")
    trainer.model.merge_and_unload().save_pretrained(merged := tmp_path / "merged")
    trainer.processing_class.save_pretrained(merged)
    for folder, edits in (adapter, ()), (merged, ("config.json: rope_theta = 100000",)):
        assert (found(endmark.check(folder), "error"), endmark.fix(folder).edits) == (
            {"token-untrained": "error"},
            edits,
        )
    for runnable in adapter, convert(merged, tmp_path / "model.gguf", "--outtype", "q8_0"):
        checks = checks_of(runnable, "--max-tokens", 24)
        assert failed(checks) == {"token-trained", "answers-end"}
        assert "junk" in checks["answers-end"]["detail"] and "--set" not in json.dumps(checks)
    # At four bits the rows no longer show it, and the answers may end by chance.
    command = [llama_cpp("b9222") / "bin" / "llama-quantize", "--allow-requantize", "--token-embedding-type", "q4_0"]
    subprocess.run(
        [*command, tmp_path / "model.gguf", tmp_path / "coarse.gguf", "q8_0"], check=True, capture_output=True
    )
    checks = checks_of(tmp_path / "coarse.gguf", "--max-tokens", 24)
    assert (checks["token-trained"]["status"], "junk" in checks["answers-end"]["detail"]) == ("skip", True)


def test_a_healthy_adapter_without_a_tokenizer_passes_and_shows_its_answers(tmp_path):
    get_peft_model(model_of(SMOL, layers=30), lora()).save_pretrained(tmp_path)
    assert without_agent_notes(endmark.check(tmp_path)) == ()
    result = run_anew("verify", tmp_path, "--max-tokens", 40)  # Importing transformers must print nothing.
    assert (result.returncode, "Paris" in result.stdout, result.stderr) == (0, True, "")


def test_a_folder_that_lacks_its_stop_token_fails_until_it_is_repaired(tmp_path):
    folder = editable_copy(SMOL, tmp_path / "model", generation_config={"eos_token_id": 0})
    result = run("fix", folder, "-o", tmp_path / "fixed", "--verify", "--max-tokens", 40)
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    assert result.returncode == 0 and ["stop-set", "fail", "pass"] in rows and ["answers-end", "fail", "pass"] in rows


def test_a_tokenizer_that_saving_has_changed_is_restored_with_its_added_tokens(tmp_path):
    tokenizer = tokenizer_of(SMOL, as_it_is=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|new|>"]})
    tokenizer.save_pretrained(saved := tmp_path / "saved")
    original = Tokenizer.from_file(str(snapshot(SMOL) / "tokenizer.json"))
    original.add_special_tokens(["<|new|>"])
    assert AutoTokenizer.from_pretrained(saved).encode(NUMBERS) != original.encode(NUMBERS).ids
    assert found(endmark.check(saved), "error", "warning") == {"source-tokenizer": "warning"}
    assert endmark.fix(saved).edits == ()

    repair = endmark.fix(saved, source=SMOL, output=tmp_path / "fixed")
    assert "trained with the tokenizer that it saved" in repair.before.findings[0].evidence
    assert without_agent_notes(repair.after) == without_agent_notes(endmark.check(tmp_path / "fixed")) == ()
    assert AutoTokenizer.from_pretrained(tmp_path / "fixed").encode(NUMBERS) == original.encode(NUMBERS).ids


def test_a_garbled_tokenizer_is_restored(tmp_path):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    changes = {"pre_tokenizer": metaspace, "decoder": metaspace}
    named = {"tokenizer_class": "LlamaTokenizer"}
    folder = editable_copy(SMOL, tmp_path / "model", tokenizer=changes, tokenizer_config=named)
    repair = endmark.fix(folder, source=SMOL, output=tmp_path / "fixed")
    assert (found(repair.before, "error"), without_agent_notes(repair.after)) == ({"source-tokenizer": "error"}, ())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "fixed")
    assert tokenizer.decode(tokenizer.encode("two words")) == "two words"


ADDS_BOS = serialized(processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]))
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
CONVERSIONS = {
    "an unknown architecture": (False, {"config": {"architectures": ["MyOwnForCausalLM"]}}),
    "an added BOS": (False, {"tokenizer": {"post_processor": ADDS_BOS}, "tokenizer_config": GENERIC}),
    "a normalizer": (False, {"tokenizer": {"normalizer": {"type": "Lowercase"}}, "tokenizer_config": GENERIC}),
    "the generic class": (True, {"tokenizer_config": GENERIC}),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_the_converter_refuses_what_check_says_it_will(tmp_path, name):
    converts, changes = CONVERSIONS[name]
    folder = editable_copy(SMOL, tmp_path / "model", **changes)
    command = [sys.executable, llama_cpp_sources() / "convert_hf_to_gguf.py", folder, "--vocab-only"]
    result = subprocess.run([*command, "--outfile", tmp_path / "model.gguf"], capture_output=True, text=True)
    assert (result.returncode == 0) == converts
    assert converts or re.search("is not supported|was not recognized", result.stderr)
    report = endmark.check(folder, engines=["llama.cpp"])
    assert found(report, "error") == ({} if converts else {"conversion-refused": "error"})
    assert converts or not any("once converted" in finding.summary for finding in report.findings)


def test_the_tables_are_those_of_the_converter():
    base, package = ((llama_cpp_sources() / "conversion" / name).read_text() for name in ("base.py", "__init__.py"))
    assert ast.literal_eval(re.search(r"chktxt = (.*)", base)[1]) == converter.HASHED_TEXT
    assert set(re.findall(rf'chkhsh == "(\w{{{converter.HASH_LENGTH}}})', base)) == converter.KNOWN_HASHES
    names = ast.literal_eval(re.search(r"TEXT_MODEL_MAP[^=]*= (\{.*?\})", package, re.DOTALL)[1])
    assert set(names) == converter.ARCHITECTURES_WITH_HASH | converter.ARCHITECTURES_WITHOUT_HASH
