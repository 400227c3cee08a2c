"""Decisions for an embedder or reranker that need no engine: prompts, truncation, settings and chat templates."""

import pytest

from endmark.backends.errors import RequestError
from endmark.contract.vocabulary import Vocabulary
from endmark.errors import SourceError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.gguf.values import string
from endmark.formats.hf.files import Folder
from endmark.formats.hf.input_template import InputShape, MessageTemplate
from endmark.formats.hf.modules import Prompts
from endmark.formats.hf.serving_settings import read_settings
from endmark.formats.hf.source import read_source
from endmark.models.retrievers import ASSUMED_SETTINGS, find_task_prompts, is_named_like_openai
from endmark.serve.retrieve.requests import Embedding, Rerank
from endmark.serve.retrieve.task_prompts import PromptSelector
from endmark.serve.served_model import Policy
from support.retrievers import bert
from support.sources import write_source

INSTRUCT = "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"
SETTINGS = "sentence_bert_config.json"


def family(name, *others):
    return find_task_prompts(Metadata({keys.NAME: string(name)}, Vocabulary([], [])).names, others)


@pytest.mark.parametrize(
    ("names", "query", "document"),
    [
        (["E5 Small v2"], "query: ", "passage: "),
        (["multilingual-e5-large"], "query: ", "passage: "),
        (["Multilingual E5 Large Instruct"], INSTRUCT + " ", ""),
        (["e5-mistral-7b-instruct"], INSTRUCT + " ", ""),
        (["Bge Small En v1.5"], "Represent this sentence for searching relevant passages: ", ""),
        (["bge-large-zh-v1.5"], "为这个句子生成表示以用于检索相关文章：", ""),
        (["bge-large-zh-noinstruct"], "", ""),
        (["Bge M3", "e5-small.gguf"], "", ""),
        (["nomic-embed-text-v1.5"], "search_query: ", "search_document: "),
        (["Embeddinggemma 300m"], "task: search result | query: ", "title: none | text: "),
        (["Qwen3 Embedding 0.6b"], INSTRUCT, ""),
        (["Ffb93f3bd4047442299a41ebb6fa998a38507c52", "e5-base-v2.Q8_0.gguf"], "query: ", "passage: "),
    ],
)
def test_a_familys_prompts(names, query, document):
    assert (family(*names).query, family(*names).document) == (query, document)


@pytest.mark.parametrize("name", ["All MiniLM L6 v2", "tuned-e5", "5e5base", "bge-reranker-large", "Qwen3 0.6B"])
def test_other_models_have_none(name):
    assert family(name) is None


def test_only_openais_own_names_count():
    assert is_named_like_openai("openai/text-embedding-3-small")
    assert not any(map(is_named_like_openai, ("text-embedding-nomic-embed-text-v1.5", "sgpt-350m", "any")))


@pytest.mark.parametrize(
    ("own", "flag", "fields", "prompt"),
    [
        (None, None, {}, ""),
        (None, "Q ", {}, ""),
        (None, None, {"input_type": "query"}, "query: "),
        (None, "", {"input_type": "query"}, ""),
        (None, None, {"prompt_name": "passage"}, "passage: "),
        ({"query": "", "document": ""}, None, {"input_type": "query"}, "query: "),
        ({"query": "", "document": ""}, None, {}, ""),
        ({"query": ""}, None, {"prompt_name": "query"}, ""),
        ({"query": "own: "}, None, {"input_type": "document"}, ""),
        ({"query": "own: "}, "Q ", {"input_type": "query"}, "Q "),
        ({"query": "own: "}, "Q ", {"prompt_name": "query"}, "Q "),
    ],
)
def test_prompts_come_from_the_flag_then_the_source_then_the_family(own, flag, fields, prompt):
    prompt_selector = PromptSelector.of(Policy(query_prompt=flag), own and Prompts(own, "query"), family("e5-small"))
    assert prompt_selector.chosen(Embedding(**fields)) == prompt


@pytest.mark.parametrize(
    ("text", "whole"),
    [("bees", INSTRUCT + "bees"), (INSTRUCT + "bees", INSTRUCT + "bees"), ("Instruct: Own\nQuery:a",) * 2],
)
def test_a_prompt_is_never_added_twice(text, whole):
    assert "".join(PromptSelector.of(Policy(), None, family("Qwen3-Embedding")).once(INSTRUCT, text)) == whole


def test_other_servers_field_names():
    request = Embedding.model_validate({"inputs": "a", "truncate": "START", "normalized": False, "priority": 1})
    assert (request.items, request.truncate, request.truncation_side, request.norm) == (["a"], True, "left", -1)
    request = Rerank.model_validate({"query": "a", "top_k": 3, "use_activation": False, "rank_fields": ["text"]})
    assert (request.top_n, request.raw_scores) == (3, True)
    for field in {"rank_fields": ["title"]}, {"raw_score": True}:
        with pytest.raises(RequestError, match=next(iter(field))):
            Rerank.model_validate({"query": "a"} | field)


def settings(folder, files):
    return read_settings(read_source(Folder(write_source(folder, bert(), pooling="mean", files=files))))


def modules(*kinds):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    return {"modules.json": [{"type": kind, "path": paths.get(kind, "2")} for kind in kinds]}


NORMALIZED = modules("Transformer", "Pooling", "Normalize")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({SETTINGS: {"transformer_task": "fill-mask"}}, "fill-mask"),
        ({SETTINGS: {"modality_config": {"text": {"method_output_name": "pooler_output"}}}}, "pooler_output"),
        ({SETTINGS: {"modality_config": {"message": {"method": "get_text_features"}}}}, "get_text_features"),
        ({SETTINGS: {"query_expansion": {"length": 32}}}, "query_expansion"),
        ({SETTINGS: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({SETTINGS: {"config_args": {"num_hidden_layers": 2}}}, "num_hidden_layers"),
        ({SETTINGS: {"tokenizer_args": {"add_eos_token": True}}}, "add_eos_token"),
        ({SETTINGS: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "add_special_tokens"),
        ({SETTINGS: {"processing_kwargs": {"text": {"truncation": "only_second"}}}}, "only_second"),
        ({SETTINGS: {"processing_kwargs": {"common": {"max_length": 8}}}}, "max_length"),
        ({SETTINGS: {"processing_kwargs": {"chat_template": {"continue_final_message": True}}}}, "continue_final"),
        ({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"config.json": {"hidden_act": "relu"}}, "hidden_act"),
        ({"config.json": {"is_decoder": True}}, "is_decoder"),
        (modules("custom_st.Transformer", "Pooling"), "own code"),
        (modules("Transformer", "WeightedLayerPooling", "Pooling"), "WeightedLayerPooling"),
        (modules("Transformer", "Normalize", "Pooling"), "Normalize"),
        (modules("Transformer", "Pooling", "Pooling"), "Pooling"),
        (NORMALIZED | {"2/config.json": {"module_input_name": "token_embeddings"}}, "each token"),
        (NORMALIZED | {"2/config.json": {"module_output_name": "aside"}}, "aside"),
    ],
)
def test_a_setting_that_is_not_honoured_is_named(tmp_path, files, named):
    assert named in next(settings(tmp_path, files).unsupported(ASSUMED_SETTINGS["bert"]))


def test_settings_that_change_nothing_pass(tmp_path):
    harmless = {
        "model_args": {"torch_dtype": "bfloat16", "trust_remote_code": True},
        "tokenizer_args": {"padding_side": "left"},
        "processing_kwargs": {"text": {"max_length": 8, "padding": "max_length"}, "image": {"size": 1}},
        "modality_config": {"image": {"method": "get_image_features"}},
        "query_expansion": None,
        "unpad_inputs": False,
    }
    files = NORMALIZED | {SETTINGS: harmless, "config.json": {"hidden_act": "gelu", "is_decoder": False}}
    assert list(settings(tmp_path, files).unsupported(ASSUMED_SETTINGS["bert"])) == []


def frame(folder, template):
    files = {SETTINGS: {"modality_config": {"message": {}}}, "tokenizer_config.json": {"chat_template": template}}
    (found,) = MessageTemplate(settings(folder, files)).frames([InputShape(("user",), "Find.")]).values()
    return found


def test_a_frame_trims_as_its_template_does(tmp_path):
    template = "{{ messages[0].content }}<{{ messages[1].content.rstrip() }}>"
    assert frame(tmp_path, template).filled({"user": " {{ 1 }} "}) == "Find.< {{ 1 }}>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[1].content[:5000] }}", "changes a text in other ways"),
        ("{{ messages[1].content | tojson }}", "changes a text in other ways"),
        ("{{ messages[1].content | lower }}", "leaves out or rewrites"),
        ("{{ raise_exception('no system message') }}", "no system message"),
        ("{% for %}", "does not parse"),
        ("{{ strftime_now('%Y') }}{{ messages[1].content }}", "writes the date"),
        (None, "it has none"),
    ],
)
def test_a_template_that_no_frame_can_follow_is_refused(tmp_path, template, cause):
    with pytest.raises(SourceError, match=cause):
        frame(tmp_path, template)
