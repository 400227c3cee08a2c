"""Reading a source model's files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import endmark
from endmark.formats.hf.conversion import predict_metadata
from endmark.formats.hf.files import Folder
from endmark.formats.hf.source import read_source
from support.bench import found
from support.headers import BYTE_LEVEL, CONTROL, USER_DEFINED, Model, chatml, healthy_chat, never_stops
from support.sources import generation, serialized, write_json

NAMES = ["<a>", "<b>", "<c>", "<d>"]
ADDED_TOKENS = st.lists(st.sampled_from(NAMES), max_size=3)


@st.composite
def post_processors(draw):
    specials = [(name, number) for number, name in enumerate(NAMES)]
    before, between, after = draw(ADDED_TOKENS), draw(ADDED_TOKENS), draw(ADDED_TOKENS)
    single, pair = [*before, "$A", *after], [*before, "$A", *between, "$B:1", *after]
    processor = draw(
        st.sampled_from(
            [
                processors.TemplateProcessing(single=single, pair=pair, special_tokens=specials),
                processors.BertProcessing(specials[1], specials[0]),
                processors.RobertaProcessing(specials[2], specials[3]),
            ]
        )
    )
    return draw(st.sampled_from([processor, processors.Sequence([processors.ByteLevel(), processor])]))


@given(post_processors())
def test_added_special_tokens_equal_what_tokenizers_adds(tmp_path_factory, processor):
    folder = tmp_path_factory.mktemp("source")
    tokenizer = Tokenizer(models.WordLevel({text: n for n, text in enumerate([*NAMES, "A", "B"])}, unk_token="<a>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(NAMES)
    tokenizer.post_processor = processor
    tokenizer.save(str(folder / "tokenizer.json"))
    contract = endmark.show(folder).contract
    assert [*contract.prefix, 4, *contract.suffix] == tokenizer.encode("A").ids
    assert [{"A": 4, "B": 5}.get(item, item) for item in contract.pair] == tokenizer.encode("A", "B").ids


def test_one_name_may_stand_for_several_ids(bench):
    model = Model("<x>", "<y>", pooling=3, eos="<y>")
    special = {"id": "end", "ids": list(model.ids("<x>", "<y>")), "tokens": ["<x>", "<y>"]}
    post = serialized(processors.TemplateProcessing(single="$A end", special_tokens=[special]))
    assert bench.contract(model, source=bench.source(model, post=post)).suffix == model.ids("<x>", "<y>")


def test_the_post_processor_outranks_add_bos_token_and_add_eos_token(bench):
    model = Model("<s>", "<e>", pooling=1)
    source = bench.source(model, single="$A <e>", add_bos_token=True, add_eos_token=False, bos_token="<s>")
    contract = bench.contract(model, source=source)
    assert (contract.prefix, contract.suffix) == ((), model.ids("<e>"))


def test_without_tokenizer_json_add_bos_token_and_add_eos_token_decide(bench):
    model = Model(tokenizer="llama", pooling=3, add_bos=False)
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "add_eos_token": True}
    contract = bench.contract(model, source=bench.source(model, files={"tokenizer.json": None}, **names))
    assert (contract.prefix, contract.suffix) == ((1,), (2,))


def test_berts_class_builds_its_own_post_processor(tmp_path):
    (tmp_path / "vocab.txt").write_bytes(b"[PAD]\r\n[SEP]\r\n[CLS]\r\nword\r\n")
    write_json(tmp_path / "config.json", {"model_type": "bert"})
    assert endmark.show(tmp_path).contract.pair == (2, "A", 1, "B", 1)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (generation(260), [260]),
        (generation(260.0), [260]),
        (generation([260, 261]), [260, 261]),
        (generation(None), []),
        (generation([2, 260]), [260]),
        (generation(99999), []),
        ({"config.json": {"eos_token_id": [261]}}, [261]),
        ({"config.json": {"text_config": {"eos_token_id": 261}}}, [261]),
        (generation(260) | {"config.json": {"eos_token_id": 261}}, [260]),
    ],
)
def test_eos_token_id_in_the_configs(bench, files, expected):
    model = Model("<e>", "<x>", "<y>", eos="<e>")
    assert bench.contract(model, source=bench.source(model, files=files)).stop == (259, *expected)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"eos_token": "<x>", "added_tokens_decoder": {}}, 260),
        ({"eos_token": {"content": "<x>", "__type": "AddedToken"}, "added_tokens_decoder": {}}, 260),
        ({"eos_token": None, "added_tokens_decoder": {}}, None),
        ({"eos_token": "<x>"}, 261),
    ],
)
def test_the_tokenizers_eos(bench, config, expected):
    model = Model("<e>", "<x>", "<y>", eos="<e>")
    source = bench.source(model, files={"special_tokens_map.json": {"eos_token": "<y>"}}, **config)
    description = endmark.show(bench.file(model), source=source)
    assert description.engines["vllm"].eos == expected
    assert description.contract.eos == 259


@pytest.mark.parametrize("place", ["inline", "list", "jinja", "json", "additional"])
def test_every_place_of_a_chat_template(bench, place):
    model, template, decoy = Model("<e>", "<a>", "<z>", "<decoy>"), chatml("<z>", "<a>"), chatml("<decoy>", "<a>")
    inline = {
        "inline": template,
        "list": [{"name": "rag", "template": decoy}, {"name": "default", "template": template}],
        "jinja": decoy,
    }
    source = bench.source(model, eos_token="<e>", chat_template=inline.get(place))
    if place == "json":
        write_json(source / "chat_template.json", {"chat_template": template})
    elif place in ("jinja", "additional"):
        path = source / {"jinja": "chat_template.jinja", "additional": "additional_chat_templates/x.jinja"}[place]
        path.parent.mkdir(exist_ok=True)
        path.write_text(template)
    description = endmark.show(source)
    assert (description.kind, description.contract.stop) == ("chat", model.ids("<e>", "<z>"))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling_mode": "lasttoken"}, "last"),
        ({"pooling_mode": "cls", "pooling_mode_mean_tokens": True}, "cls"),
        ({"pooling_mode": ["mean", "max"]}, "mean+max"),
        ({"pooling_mode": ["cls"]}, "cls"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, "cls+mean"),
        ({"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        ({"pooling_mode_cls_token": False}, "mean"),
    ],
)
def test_pooling_configs(bench, config, expected):
    description = endmark.show(bench.source(Model("<e>"), pooling=config))
    assert (description.kind, description.contract.pooling) == ("embedding", expected)


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(item) for key, item in reversed(value.items())}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


def test_bom_crlf_and_key_order_change_no_contract(bench):
    model = never_stops()
    source = bench.source(model, single="<|im_start|> $A", eos_token="<|fertig|>", files=generation([259]))
    (source / "chat_template.jinja").write_text(chatml("<|fertig|>"))
    clean = endmark.show(source), endmark.check(source)
    for path in source.iterdir():
        text = path.read_text(encoding="utf-8")
        text = json.dumps(reversed_keys(json.loads(text)), indent=1) if path.suffix == ".json" else text
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert endmark.show(source).contract == clean[0].contract
    assert sum(finding.rule == "source-malformed" for finding in endmark.check(source).findings) == 4
    endmark.fix(source, in_place=True)
    assert not any(path.read_bytes().startswith(b"\xef") for path in source.glob("*.j*"))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", "{", "config.json is not valid JSON"),
        ("config.json", "[" * 100_000, "config.json is not valid JSON"),
        ("config.json", "[]", "config.json: the content must be an object"),
        ("generation_config.json", '{"eos_token_id": ["x"]}', r"eos_token_id\[0\] must be a number"),
        ("tokenizer_config.json", '{"eos_token": 3}', "eos_token must be a token"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer.json", '{"added_tokens": [{"id": 1e15, "content": "x"}]}', "must be an id from 0"),
        ("modules.json", '[{"type": "Pooling", "path": "../x"}]', "a folder inside the model"),
    ],
    ids=range(8),
)
def test_broken_files_are_named(bench, file, content, cause):
    source = bench.source(Model("<e>"))
    (source / file).write_text(content)
    with pytest.raises(endmark.EndmarkError, match=cause):
        endmark.check(source)


def another_vocabulary():
    other = never_stops()
    other.tokens[:256] = reversed(BYTE_LEVEL)
    return other


def test_another_models_source_is_refused(bench):
    with pytest.raises(endmark.EndmarkError, match="another model's source"):
        bench.errors(never_stops(), source=bench.source(another_vocabulary()))


def test_padding_tokens_renamed_tokens_and_converted_wordpiece_still_match(bench):
    padded = never_stops()
    padded.tokens += [f"[PAD{n}]" for n in range(262, 400)]
    padded.types += [5] * 138
    assert bench.errors(padded, source=bench.source(healthy_chat())) == {"stop-missing"}
    bert = Model(tokenizer="bert", arch="bert", pooling=1)
    assert bench.findings(bert, source=bench.source(bert, single="[CLS] $A [SEP]")) == {}


def test_files_beside_the_model_are_used(bench):
    model = healthy_chat("<x>")
    source = bench.source(model, eos_token="<|im_end|>", files=generation(model["<x>"]))
    assert found(endmark.check(model.write(source / "model.gguf")), "error") == {"stop-missing": "error"}


@pytest.mark.parametrize("neighbour", ["other vocabulary", "embedder", "broken"])
def test_files_beside_the_model_that_do_not_fit_are_a_note(bench, neighbour):
    model = healthy_chat()
    source = bench.source(
        another_vocabulary() if neighbour == "other vocabulary" else model,
        single="<|im_start|> $A <|endoftext|>",
        pooling="lasttoken" if neighbour == "embedder" else None,
    )
    if neighbour == "broken":
        (source / "config.json").write_text("{")
    path = model.write(source / "model.gguf")
    assert found(endmark.check(path), "error", "warning", "note") == {"source-ignored": "note"}
    assert endmark.show(path).kind == "chat"


def findings(source):
    return found(endmark.check(source), "error", "warning", "note")


def test_a_source_alone_whose_files_agree(bench):
    model = healthy_chat()
    parts = {"eos_token": "<|im_end|>", "chat_template": chatml()}
    assert findings(bench.source(model, files=generation(model.ids("<|im_end|>", "<|endoftext|>")), **parts)) == {}


@pytest.mark.parametrize(
    "parts",
    [
        {"eos_token": "<|im_end|>", "files": generation(259)},
        {"eos_token": "<|im_end|>", "files": generation([261, 2])},
        {"eos_token": "<|im_end|>", "bos_token": "<|gone|>", "files": generation(261)},
        {"eos_token": "<|im_end|>", "add_bos_token": True, "files": generation(261)},
    ],
)
def test_a_source_alone_whose_files_disagree(bench, parts):
    assert findings(bench.source(healthy_chat(), **parts))["source-disagrees"] == "warning"


def test_a_source_alone_that_never_stops(bench):
    source = bench.source(never_stops(), eos_token="<|endoftext|>", chat_template=chatml("<|fertig|>"))
    report = endmark.check(source)
    assert found(report, "error") == {"stop-missing": "error"}
    assert all(finding.fixable for finding in report.findings if finding.severity == "error")


def test_what_conversion_will_lose(bench):
    model = Model("<e>", "<x>", "<y>")
    assert findings(bench.source(model, eos_token="<e>", files=generation([259, 260]))) == {"stop-missing": "warning"}
    embedder = {"eos_token": "<e>", "pooling": "lasttoken"}
    assert findings(bench.source(model, single="$A <x>", **embedder)) == {"conversion-loses": "warning"}
    assert findings(bench.source(model, single="$A <e>", add_eos_token=True, **embedder)) == {}
    several = bench.source(model, single="$A <x> <e>", add_eos_token=True, dense=1, **embedder)
    assert findings(several) == {"suffix-wrong": "warning", "dense-dropped": "warning"}


@pytest.mark.parametrize(
    ("text", "expected"), [("<unused7>", CONTROL), ("<mask>", CONTROL), ("<|x|>", CONTROL), ("<think>", USER_DEFINED)]
)
def test_an_added_token_has_one_predicted_type(bench, text, expected):
    model = Model((text, USER_DEFINED))
    source = read_source(Folder(bench.source(model)))
    vocabularies = predict_metadata(source).vocabulary, source.tokenizer.vocabulary
    assert [vocabulary.type(model[text]) for vocabulary in vocabularies] == [expected] * 2
