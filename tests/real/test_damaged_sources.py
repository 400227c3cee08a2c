"""Sources that saving has damaged, with real transformers and real llama.cpp as the judges."""

import json
from codecs import BOM_UTF8

import pytest
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, ProcessorMixin

import endmark
from endmark.contract.pre_tokenization import TEXTS
from endmark.formats.gguf.values import string
from support import sweep
from support.bench import found
from support.command import run
from support.real_models import MINILM, SMOL, SMOL_VLM, editable_copy, snapshot, tokenizer_of, without_weights
from support.spoiling import Original, strings
from support.tokenizing import token_ids

CHAT = [{"role": "user", "content": "Count to 12."}]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def ids_of(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for loader in AutoTokenizer, AutoConfig, GenerationConfig:
        loader.from_pretrained(tokenizer_of(SMOL)).save_pretrained(folder)
    assert ids_of(folder) != ids_of(tokenizer_of(SMOL)), "transformers no longer drops the Digits step"
    return folder


def test_a_source_that_lost_a_step_changes_no_gguf(saved):
    repair = endmark.fix(sweep.shrunk(SMOL), source=saved)
    assert (repair.edits, found(repair.before, "error", "warning")) == ((), {"source-tokenizer": "warning"})
    assert run("verify", sweep.shrunk(SMOL), "--source", saved).stdout.count("may be damaged") == 3


def test_the_user_settles_what_the_evidence_does_not(saved, tmp_path):
    bare = Original(sweep.shrunk(SMOL)).write(tmp_path / "bare.gguf", pre=None)
    repair = endmark.fix(bare, source=saved)
    assert (repair.edits, repair.before.ok, "--set pre=smollm" in repair.before.findings[0].cure) == ((), False, True)
    for name, right in ("smollm", tokenizer_of(SMOL)), ("gpt-2", saved):
        fixed = endmark.fix(bare, source=saved, overrides={"pre": name}, output=tmp_path / f"{name}.gguf")
        assert (found(fixed.after, "error", "warning"), token_ids(fixed.output, TEXTS)) == ({}, ids_of(right))


def test_the_base_model_repairs_a_gguf_that_followed_a_damaged_source(tmp_path):
    harmed = Original(sweep.shrunk(SMOL)).write(tmp_path / "harmed.gguf", pre=string("gpt-2"))
    fixed = endmark.fix(harmed, source=tokenizer_of(SMOL), output=tmp_path / "fixed.gguf").output
    assert token_ids(fixed, TEXTS) == ids_of(tokenizer_of(SMOL))


def test_truncated_merges_in_transformers(tmp_path):
    def ids_in_transformers(path):
        return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name).encode("committee")

    original, options = Original(sweep.shrunk(SMOL)), {"source": tokenizer_of(SMOL), "engines": ["transformers"]}
    truncated = original.write(tmp_path / "truncated.gguf", merges=strings(list(original["merges"].data)[:2000]))
    repair = endmark.fix(truncated, output=tmp_path / "fixed.gguf", **options)
    assert (found(repair.before, "error"), repair.after.ok) == ({"tokenizer-merges": "error"}, True)
    right = AutoTokenizer.from_pretrained(tokenizer_of(SMOL)).encode("committee")
    assert [ids_in_transformers(path) == right for path in (truncated, repair.output)] == [False, True]
    assert [each.check for each in repair.after.skipped] == ["transformers", "source", "source-unproved"]


def test_a_byte_level_vocabulary_under_metaspace(tmp_path):
    folder = editable_copy(SMOL, tmp_path / "model", tokenizer={"pre_tokenizer": METASPACE, "decoder": METASPACE})
    garbling = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert garbling.decode(garbling.encode("a b").ids) == "ab"
    assert found(endmark.check(folder), "error") == {"source-tokenizer": "error"}
    repair = endmark.fix(sweep.shrunk(SMOL), source=without_weights(folder))
    assert (repair.edits, found(repair.before, "error", "warning")) == ((), {"source-tokenizer": "warning"})


def with_bom(data):
    return BOM_UTF8 + data


def with_points(data):
    return json.dumps(json.loads(data, parse_int=float)).encode()


def as_text(data):
    return data.replace(b": 8192", b': "8192"')


def as_generator(folder):
    tokenizer, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    ends = GenerationConfig.from_pretrained(folder).eos_token_id
    return tokenizer.apply_chat_template(CHAT, return_dict=False), tokenizer.encode("a"), config.vocab_size, repr(ends)


def as_embedder(folder):
    return SentenceTransformer(str(folder)).encode("[PAD] one").tolist()


def loaded(load, folder):
    try:
        return load(folder)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    ("repo", "file", "spoil"),
    [
        *(
            (SMOL, f"{stem}.json", with_bom)
            for stem in ("generation_config", "config", "tokenizer_config", "tokenizer")
        ),
        *((SMOL, name, with_bom) for name in ("chat_template.jinja", "vocab.json", "merges.txt")),
        (SMOL, "chat_template.jinja", lambda data: b""),
        (SMOL, "chat_template.jinja", lambda data: b"\r\n"),
        (SMOL, "merges.txt", lambda data: data + b"\n\n"),
        (SMOL, "config.json", with_points),
        (SMOL, "generation_config.json", with_points),
        (SMOL, "tokenizer_config.json", as_text),
        *((MINILM, name, with_bom) for name in ("modules.json", "1_Pooling/config.json", "vocab.txt")),
        (MINILM, "sentence_bert_config.json", with_points),
    ],
)
def test_a_file_that_transformers_trips_on(tmp_path, repo, file, spoil):
    folder, load = editable_copy(repo, tmp_path / "model"), as_generator if repo == SMOL else as_embedder
    if file.startswith(("vocab", "merges")):
        (folder / "tokenizer.json").unlink()
    if file.endswith(".jinja"):
        (folder / file).write_text(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
    right, spoiled = load(folder), spoil((folder / file).read_bytes())
    (folder / file).unlink()
    (folder / file).write_bytes(spoiled)
    assert (loaded(load, folder) == right, found(endmark.check(folder), "error")) == (
        False,
        {"source-malformed": "error"},
    )
    assert (endmark.fix(folder, in_place=True).after.ok, load(folder)) == (True, right)
    endmark.undo(folder)
    assert (folder / file).read_bytes() == spoiled


def test_a_chosen_template_goes_into_the_file_that_transformers_prefers(tmp_path):
    folder = editable_copy(SMOL, tmp_path / "model")
    right = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "right.jinja").write_text(right)
    (folder / "additional_chat_templates").mkdir()
    for name in "chat_template.jinja", "additional_chat_templates/default.jinja":
        (folder / name).write_text(name + right)
    assert AutoTokenizer.from_pretrained(folder).get_chat_template().startswith("additional")
    endmark.fix(folder, template=tmp_path / "right.jinja", in_place=True)
    assert AutoTokenizer.from_pretrained(folder).get_chat_template() == right


def test_a_processor_and_a_tokenizer_each_take_their_own_template(tmp_path):
    theirs = json.loads((snapshot(SMOL_VLM) / "chat_template.json").read_text())["chat_template"]
    changed = {"chat_template": theirs.replace("<end_of_utterance>", "<|im_end|>")}
    folder = editable_copy(SMOL_VLM, tmp_path / "model", chat_template=changed)
    assert ProcessorMixin.get_processor_dict(folder)[0]["chat_template"] == changed["chat_template"]
    assert "<|im_end|>" not in AutoTokenizer.from_pretrained(folder).chat_template
    assert [endmark.check(folder, engines=[name]).ok for name in ("vllm", "mlx-lm")] == [False, True]
    assert endmark.fix(folder, in_place=True).after.ok
    end = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
    assert end in GenerationConfig.from_pretrained(folder).eos_token_id


def test_an_export_has_the_sampling_defaults_of_config_json(tmp_path):
    source = editable_copy(SMOL, tmp_path / "model", config={"do_sample": True, "temperature": 0.3, "top_p": 0.8})
    (source / "generation_config.json").unlink()
    generation = endmark.for_transformers(sweep.shrunk(SMOL), source=without_weights(source))[1]
    assert (generation.do_sample, generation.temperature, generation.top_p) == (True, 0.3, 0.8)
