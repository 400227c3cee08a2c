"""The rules for chat and base models: a faulty file, its repair, and a healthy near miss for each."""

import pytest
from gguf import GGUFValueType as T

import endmark
from support.headers import CONTROL, NORMAL, USER_DEFINED, Model, chatml, healthy_chat, never_stops
from support.sources import generation
from support.templates import GEMMA, HARMONY, INSTRUCT, OPENERS, turns

KEY = "tokenizer.ggml."
HARMONY_TOKENS = ("<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>")
OPENER_TOKENS = ("<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>", "<|observation|>")


class TestStopMissing:
    def test_from_the_template(self, bench):
        assert bench.errors(never_stops()) == {"stop-missing"}
        assert bench.repair(never_stops()) == {"eot_token_id": 261}
        assert bench.findings(healthy_chat()) == {}

    def test_from_the_source(self, bench):
        model = healthy_chat("<x>")
        source = bench.source(model, eos_token="<|im_end|>", files=generation([261, 262]))
        assert bench.repair(model, source=source) == {"eot_token_id": 262}

    @pytest.mark.parametrize("key", ["eos_token_ids", "eog_token_ids"])
    def test_from_a_list_key(self, bench, key):
        model = healthy_chat("<x>", raw={KEY + key: ([261, 262], T.ARRAY, T.INT32)})
        assert bench.repair(model) == {"eot_token_id": 262}

    def test_two_at_once(self, bench):
        model = Model(*OPENER_TOKENS, eos="<|endoftext|>", template=OPENERS)
        assert bench.repair(model) == {"eot_token_id": model["<|user|>"], "eom_token_id": model["<|observation|>"]}

    def test_taken_slots_keep_their_stops(self, bench):
        specials = ("<e>", "<x>", "<y>", "<a>", "<z>")
        settings = {"eos": "<e>", "eot": "<x>", "eom": "<y>", "template": chatml("<z>", "<a>")}
        assert bench.repair(Model(*specials, **settings)) == {"fim_pad_token_id": 263}
        assert bench.repair(Model(*specials, "<|fim_pad|>", **settings)) == {"fim_sep_token_id": 263}
        assert bench.repair(Model(*specials, "<|fim_pad|>", "<|fim_prefix|>", **settings)) == {}
        assert bench.remaining == {"stop-missing"}
        assert bench.repair(Model(*specials, **settings | {"eot": "<e>"})) == {"eot_token_id": 263}

    def test_a_suppressed_stop(self, bench):
        model = healthy_chat(raw={KEY + "suppress_tokens": ([5, 261], T.ARRAY, T.INT32)})
        assert bench.repair(model) == {"suppress_tokens": [5]}
        assert bench.errors(model, engines=["llama.cpp@b9222"]) == set()

    def test_ollamas_own_runner_reads_only_the_eos_and_its_list(self, bench):
        model = healthy_chat(arch="qwen3", eos="<|endoftext|>")
        assert bench.errors(model, engines=["ollama"]) == {"stop-missing"}
        assert bench.repair(model, engines=["ollama"]) == {"eos_token_ids": [259, 261]}
        assert bench.repair(never_stops(arch="qwen3"), engines=["ollama"]).keys() == {"eos_token_ids", "eot_token_id"}
        assert bench.findings(healthy_chat(arch="qwen3", eot="<|endoftext|>")) == {}

    def test_an_older_build_lacks_the_name(self, bench):
        model = Model("<e>", "<a>", "<turn|>", eos="<e>", template=chatml("<turn|>", "<a>"))
        assert bench.errors(model) == set()
        assert bench.repair(model, engines=["llama.cpp@b5649"]) == {"eot_token_id": 261}

    def test_transformers_reads_only_the_eos(self, bench):
        model = healthy_chat(eos="<|endoftext|>")
        assert bench.findings(model) == {"stop-missing": "warning"}
        assert bench.repair(model) == {}
        assert bench.repair(model, engines=["transformers"]) == {"eos_token_id": 261, "eot_token_id": 259}
        assert bench.remaining == set()

    def test_an_eos_that_the_template_writes_is_not_moved(self, bench):
        model = healthy_chat(eos="<|endoftext|>", template=chatml(lead="{{ eos_token }}"))
        assert bench.repair(model, engines=["transformers"]) == {}
        assert bench.remaining == {"stop-missing"}

    def test_a_limit_of_every_model_shows_only_in_a_chosen_engine(self, bench):
        model = healthy_chat(eot="<|endoftext|>")
        assert bench.findings(model) == {}
        assert bench.findings(model, engines=["transformers"]) == {"stop-missing": "warning"}


class TestStopOnText:
    def test_by_key(self, bench):
        assert bench.errors(healthy_chat(eot=11)) == {"stop-on-text"}
        assert bench.repair(healthy_chat(eot=11)) == {"eot_token_id": None}
        assert bench.repair(healthy_chat(eos=11)) == {"eos_token_id": 261}

    def test_by_name_is_a_warning(self, bench):
        assert bench.findings(healthy_chat(("</s>", USER_DEFINED))) == {"stop-on-text": "warning"}
        assert bench.findings(healthy_chat("</s>")) == {}

    def test_a_stale_id_stops_vllm(self, bench):
        source = bench.source(healthy_chat(), eos_token="<|im_end|>", files=generation(2))
        assert bench.errors(healthy_chat(), source=source, engines=["vllm"]) == {"stop-on-text"}
        assert bench.errors(healthy_chat(), source=source) == set()

    def test_rwkv_ends_on_a_blank_line_on_purpose(self, bench):
        assert bench.findings(Model(tokenizer="rwkv", eos=0, eot="\\n\\n", template="rwkv-world")) == {}


class TestStopMidTurn:
    def test_a_build_that_stops_on_the_name(self, bench):
        model = Model(*HARMONY_TOKENS, eos="<|return|>", template=HARMONY)
        assert bench.findings(model) == {}
        assert "stop-mid-turn" in bench.errors(model, engines=["llama.cpp@b5649"])

    def test_a_key_that_names_it(self, bench):
        specials = [text.replace("<|end|>", "<|fin|>") for text in HARMONY_TOKENS]
        model = Model(*specials, eos="<|return|>", eot="<|fin|>", template=HARMONY.replace("<|end|>", "<|fin|>"))
        assert bench.errors(model) == {"stop-mid-turn"}
        assert bench.repair(model) == {"eot_token_id": None}


class TestEosMismatch:
    @pytest.mark.parametrize("theirs", ["<|endoftext|>", None])
    def test_is_an_error_for_vllm(self, bench, theirs):
        source = bench.source(healthy_chat(), eos_token=theirs)
        assert bench.errors(healthy_chat(), source=source, engines=["vllm"]) == {"eos-mismatch"}
        assert bench.findings(healthy_chat(), source=source) == {"eos-mismatch": "warning"}
        assert bench.repair(healthy_chat(), source=source, engines=["vllm"]) == {}
        assert bench.contract(healthy_chat(), source=source).eos == 261

    def test_a_generation_config_covers_it(self, bench):
        source = bench.source(healthy_chat(), eos_token="<|endoftext|>", files=generation([259, 261]))
        assert bench.findings(healthy_chat(), source=source, engines=["vllm"]) == {"eos-mismatch": "note"}

    def test_without_a_source_it_is_skipped(self, bench):
        report = endmark.check(bench.file(healthy_chat()), engines=["vllm"])
        assert [skipped.check for skipped in report.skipped] == ["vllm", "source"]


class TestIds:
    def test_absent(self, bench):
        model = Model("<|endoftext|>")
        assert bench.errors(model) == {"id-absent"}
        assert bench.repair(model) == {"eos_token_id": 259}
        assert bench.errors(Model(tokenizer="llama")) == set()

    def test_absent_with_two_candidates_is_left_to_the_user(self, bench):
        assert bench.repair(Model("<|endoftext|>", "<|im_end|>")) == {}
        assert bench.remaining == {"id-absent"}

    def test_an_eos_that_is_off_by_one(self, bench):
        assert bench.findings(Model(tokenizer="llama", bos="<s>", eos="<s>")) == {"eos-suspect": "warning"}
        assert bench.findings(Model("<s>", bos="<s>", eos="<s>")) == {}

    def test_out_of_range(self, bench):
        assert bench.errors(healthy_chat(eos=262)) == {"id-out-of-range"}
        assert bench.repair(healthy_chat(eos=262)) == {"eos_token_id": 261}
        assert bench.findings(healthy_chat(pad=2**32 - 1)) == {"id-out-of-range": "warning"}
        assert bench.errors(healthy_chat(pad=2**32 - 1), engines=["transformers"]) == {"id-out-of-range"}
        assert bench.findings(healthy_chat(pad=261)) == {}

    @pytest.mark.parametrize(
        ("key", "typed", "expected"),
        [
            ("eos_token_id", (261, T.INT32), {"eos_token_id": 261}),
            ("eos_token_id", (261, T.UINT64), {"eos_token_id": 261}),
            ("eos_token_id", ("261", T.STRING), {"eos_token_id": 261}),
            ("eos_token_id", ([261, 262], T.ARRAY, T.INT32), {"eos_token_id": 261, "eot_token_id": 262}),
            ("padding_token_id", (-1, T.INT32), {"padding_token_id": None}),
            ("add_bos_token", (0, T.UINT8), {"add_bos_token": False}),
        ],
    )
    def test_of_the_wrong_type(self, bench, key, typed, expected):
        model = healthy_chat("<x>", raw={KEY + key: typed})
        assert "key-type" in bench.errors(model)
        assert bench.repair(model) == expected
        assert bench.remaining == set()

    def test_token_types_of_the_wrong_type(self, bench):
        types = healthy_chat().types
        assert bench.repair(healthy_chat(raw={KEY + "token_type": (types, T.ARRAY, T.UINT8)})) == {"token_type": types}


class TestAborts:
    def test_a_flag_without_its_id(self, bench):
        model = healthy_chat(pre="glm4", add_bos=True)
        assert bench.errors(model) == {"flag-aborts"}
        assert bench.repair(model) == {"add_bos_token": False}
        assert bench.repair(healthy_chat("<s>", pre="glm4", add_bos=True)) == {"bos_token_id": 262}
        assert bench.findings(healthy_chat(pre="glm4", add_bos=False)) == {}

    def test_an_unloadable_vocabulary(self, bench):
        assert bench.errors(healthy_chat("<x>", "<x>")) == {"vocabulary-unloadable"}
        assert bench.errors(healthy_chat(name="My Phi-3 merge")) == {"vocabulary-unloadable"}
        assert bench.errors(healthy_chat(("", NORMAL), ("", NORMAL))) == set()


class TestMarkerType:
    def test_only_delimiters_are_retyped(self, bench):
        template = turns("<a>{{ m.role }}<think></think>{{ m.content }}<z>", "<a>assistant<think>")
        marks = [(text, NORMAL) for text in ("<a>", "<z>", "<think>", "<unrelated>")]
        model = Model(*marks, ("</think>", USER_DEFINED), eos="<z>", template=template)
        assert bench.errors(model) == {"marker-type"}
        assert bench.repair(model) == {"token_type": [*model.types[:259], CONTROL, CONTROL, *model.types[261:]]}

    def test_a_user_defined_closer_keeps_its_type(self, bench):
        model = Model(("<a>", USER_DEFINED), ("<z>", USER_DEFINED), eos="<z>", template=chatml("<z>", "<a>"))
        assert bench.findings(model) == {"marker-type": "warning"}
        assert bench.repair(model) == {}


class TestPrefix:
    def test_missing(self, bench):
        model = Model(tokenizer="llama", bos=1, eos=2, add_bos=False)
        source = bench.source(model, single="<s> $A", eos_token="</s>")
        assert bench.errors(model, source=source) == {"prefix-missing"}
        assert bench.repair(model, source=source) == {"add_bos_token": True}
        assert bench.findings(model) == {}

    def test_unwanted(self, bench):
        model = healthy_chat(bos="<|endoftext|>", add_bos=True)
        source = bench.source(model, eos_token="<|im_end|>")
        assert bench.errors(model, source=source) == {"prefix-unwanted"}
        assert bench.repair(model, source=source) == {"add_bos_token": False}

    def test_unwanted_is_a_doubt_where_transformers_4_added_it(self, bench):
        model = Model("<b>", "<e>", bos="<b>", eos="<e>", add_bos=True)
        source = bench.source(model, eos_token="<e>", add_bos_token=True, tokenizer_class="LlamaTokenizerFast")
        assert bench.findings(model, source=source) == {"prefix-unwanted": "warning"}
        assert bench.repair(model, source=source) == {}

    def test_unwanted_is_a_doubt_for_llama_3_with_its_first_tokenizer(self, bench):
        model = Model("<b>", "<e>", bos="<b>", eos="<e>", pre="llama-bpe")
        source = bench.source(model, eos_token="<e>")
        assert bench.findings(model, source=source, engines=["llama.cpp", "transformers"]) == {
            "prefix-unwanted": "warning"
        }
        assert (bench.repair(model, source=source), bench.contract(model, source=source).prefix) == ({}, (259,))

    def test_missing_is_a_doubt_where_transformers_4_added_it(self, bench):
        model = Model("<b>", "<e>", bos="<b>", eos="<e>", add_bos=False)
        source = bench.source(model, eos_token="<e>", add_bos_token=True, tokenizer_class="LlamaTokenizerFast")
        assert bench.findings(model, source=source) == {"prefix-missing": "warning"}

    def test_several_tokens_that_the_template_writes_itself(self, bench):
        model = Model(*OPENER_TOKENS, eos="<|user|>", eom="<|observation|>", template=OPENERS)
        source = bench.source(model, single="[gMASK] <sop> $A", eos_token="<|user|>", files=generation(264))
        assert bench.findings(model, source=source) == {"prefix-missing": "warning"}

    def test_wrong(self, bench):
        model = Model("<b>", "<e>", bos="<e>", eos="<e>", add_bos=True)
        assert bench.repair(model, source=bench.source(model, single="<b> $A")) == {"bos_token_id": 259}

    def test_ordinary_text(self, bench):
        assert bench.errors(healthy_chat(add_bos=True)) == {"prefix-wrong"}
        assert bench.repair(healthy_chat(add_bos=True)) == {"add_bos_token": False}
        assert bench.repair(healthy_chat("<s>", template=chatml(lead="{{ bos_token }}"))) == {"bos_token_id": 262}

    def test_doubled_in_ollama(self, bench):
        model = healthy_chat("<b>", bos="<b>", pre="llama-bpe", template=chatml(lead="{{ bos_token }}"))
        assert bench.findings(model) == {"prefix-doubled": "warning"}
        assert bench.repair(model, engines=["ollama"]) == {"add_bos_token": True}

    def test_llama_cpp_python_adds_none_to_a_chat(self, bench):
        model = healthy_chat("<b>", bos="<b>", add_bos=True)
        assert bench.findings(model) == {}
        assert bench.findings(model, engines=["llama-cpp-python"]) == {"prefix-missing": "warning"}


class TestSuffixOnPrompts:
    def test_a_chat_model(self, bench):
        assert bench.errors(healthy_chat(add_eos=True)) == {"suffix-unwanted"}
        assert bench.repair(healthy_chat(add_eos=True)) == {"add_eos_token": False}

    @pytest.mark.parametrize("model", [Model("<e>", eos="<e>", add_eos=True), healthy_chat(add_eos=True, name="gte-X")])
    def test_what_may_be_an_embedder_is_left_alone(self, bench, model):
        assert bench.findings(model)["suffix-unwanted"] == "warning"
        assert bench.repair(model) == {}

    def test_an_encoder_decoder_needs_it(self, bench):
        assert bench.findings(Model(tokenizer="t5", arch="t5", eos=2)) == {}

    def test_llama_cpp_python_appends_the_separator(self, bench):
        model = healthy_chat(sep="<|im_end|>")
        assert bench.findings(model) == {"suffix-unwanted": "warning"}
        assert bench.repair(model, engines=["llama-cpp-python"]) == {"seperator_token_id": None}


def test_ollama_takes_any_pooling_key_for_an_embedder(bench):
    assert bench.findings(healthy_chat(pooling=0)) == {"pooling-unwanted": "warning"}
    assert bench.repair(healthy_chat(pooling=0), engines=["ollama"]) == {"llama.pooling_type": None}


GEMMA_TOKENS = ("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>")
HEALTHY = {
    "a name covers the closer": Model(*GEMMA_TOKENS, bos="<bos>", eos="<eos>", template=GEMMA),
    "bos and pad equal eos": healthy_chat(bos="<|im_end|>", pad="<|im_end|>"),
    "a listed name typed NORMAL": Model("<|im_start|>", ("<|im_end|>", NORMAL), eos="<|im_end|>", template=chatml()),
    "FIM tokens stop": healthy_chat("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    "openers in eot and eom": Model(
        *OPENER_TOKENS, eos="<|endoftext|>", eot="<|user|>", eom="<|observation|>", template=OPENERS
    ),
    "the template writes BOS too": Model("[INST]", "[/INST]", tokenizer="llama", add_bos=True, template=INSTRUCT),
    "an unused default BOS": healthy_chat(add_bos=False),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_looks_like_a_fault_but_is_none(bench, name):
    assert bench.errors(HEALTHY[name]) == set()
    assert bench.repair(HEALTHY[name]) == {}


def test_an_opener_of_every_role_that_the_source_does_not_stop_on_is_a_doubt(bench):
    template = turns("<role>{{ m.role }}: {{ m.content }}", "<role>assistant: ")
    model = Model("<|endoftext|>", "<role>", eos="<|endoftext|>", template=template)
    source = bench.source(model, eos_token="<|endoftext|>", files=generation(259))
    assert bench.findings(model, source=source) == {"stop-missing": "warning"}
    assert bench.repair(model, source=source) == {}
    assert bench.repair(model, source=bench.source(model, files=generation([259, 260]))) == {"eot_token_id": 260}
