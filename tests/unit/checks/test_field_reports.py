"""Public bug reports, each rebuilt as a small header. The link is the report."""

from gguf import GGUFValueType as T

import endmark
from support.headers import CONTROL, NORMAL, USER_DEFINED, Model, chatml, healthy_chat
from support.retrievers import HEAD, bert, qwen3_embedding, qwen3_reranker, xlm_r
from support.sources import generation
from support.templates import GEMMA, HARMONY, OPENERS

GEMMA4 = ("<eos>", "<bos>", ("<|tool_response>", USER_DEFINED), "<|turn>", "<turn|>", ("</s>", NORMAL))
LLAMA3 = ("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>")
LLAMA3_TEMPLATE = chatml("<|eot_id|>", "<|start_header_id|>", "{{ bos_token }}")


def gemma4(**settings):
    return Model(*GEMMA4, tokenizer="gemma4", arch="gemma4", bos="<bos>", **settings)


def applied(bench, model, engine="llama.cpp", **options):
    return endmark.show(bench.file(model), **options).engines[engine]


def test_qwen_coder_stops_on_both(bench):
    """https://github.com/ggml-org/llama.cpp/issues/9606"""
    model = healthy_chat()
    source = bench.source(model, eos_token="<|im_end|>", files=generation([261, 259]))
    assert bench.contract(model, source=source).stop == applied(bench, model).stop == (259, 261)
    assert bench.errors(model, source=source) == set()


def test_glm_ocr_has_its_stop_only_in_a_list(bench):
    """https://github.com/ollama/ollama/pull/17192"""
    raw = {"tokenizer.ggml.eos_token_ids": ([259, 260], T.ARRAY, T.INT32)}
    assert bench.repair(Model("<|endoftext|>", "<|user|>", eos=259, raw=raw)) == {"eot_token_id": 260}


def test_early_llama_3(bench):
    """https://github.com/nomic-ai/gpt4all/issues/2239"""
    model = Model(*LLAMA3, bos=259, eos=260, add_bos=True, template=LLAMA3_TEMPLATE)
    assert bench.findings(model) == {"stop-missing": "warning"}
    assert bench.repair(model, engines=["transformers"]) == {"eos_token_id": 262, "eot_token_id": 260}


def test_a_merge_that_also_ends_on_its_bases_eos(bench):
    """https://github.com/ggml-org/llama.cpp/issues/4000"""
    model = Model("<|im_start|>", "<|im_end|>", tokenizer="llama", eos="<|im_end|>", template=chatml())
    assert bench.repair(model, overrides={"eot": "</s>"}, engines=["llama.cpp@b5649"]) == {"eot_token_id": 2}
    assert endmark.show(bench.repaired).engines["llama.cpp@b5649"].stop == (2, model["<|im_end|>"])


def test_gemma_4_does_not_stop_on_an_html_tag(bench):
    """https://github.com/ggml-org/llama.cpp/pull/21492"""
    model = gemma4(eos="<eos>")
    assert applied(bench, model).stop == model.ids("<eos>", "<|tool_response>", "<turn|>")
    assert "stop-on-text" not in bench.findings(model)


def test_gpt_oss_goes_on_after_reasoning(bench):
    """https://github.com/asher/gmlx/pull/110"""
    model = Model("<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", eos=262, eot=261, template=HARMONY)
    assert bench.contract(model).stop == applied(bench, model).stop == (262, 263)


def test_kimi_vl_stops_at_every_comma(bench):
    """https://github.com/ggml-org/llama.cpp/pull/15051"""
    model = Model("[EOS]", "<|im_start|>", "<|im_end|>", template=chatml())
    assert bench.errors(model) == {"id-absent"}
    assert bench.repair(model) == {"eos_token_id": 261}
    assert bench.errors(healthy_chat(bos=11, add_bos=True)) == {"prefix-wrong"}


def test_llama_3_gets_one_bos(bench):
    """https://github.com/abetlen/llama-cpp-python/issues/1501"""
    settings = {"bos": 259, "eos": 262, "pre": "llama-bpe", "template": LLAMA3_TEMPLATE}
    assert bench.findings(Model(*LLAMA3, add_bos=True, **settings), engines=["llama-cpp-python"]) == {}
    assert bench.errors(Model(*LLAMA3, **settings), engines=["ollama"]) == {"prefix-doubled"}


def test_gemma_4_base_needs_its_bos(bench):
    """https://github.com/ggml-org/llama.cpp/pull/21500"""
    model = gemma4(eos="<eos>", add_bos=False)
    assert bench.contract(model).prefix == applied(bench, model).prefix == model.ids("<bos>")
    assert bench.errors(model) == bench.errors(model, source=bench.source(model)) == set()


def test_glm_writes_its_own_bos(bench):
    """https://github.com/ggml-org/llama.cpp/pull/15086"""
    specials = ("[gMASK]", "<sop>", "<|user|>", "<|assistant|>", "<|observation|>")
    model = Model(*specials, bos="[gMASK]", eos="<|user|>", eom="<|observation|>", add_bos=False, template=OPENERS)
    assert (bench.contract(model).prefix, bench.findings(model)) == ((), {})


def test_an_old_bge_m3(bench):
    """https://github.com/ggml-org/llama.cpp/issues/14280"""
    assert bench.repair(xlm_r(pooling=2)) == {"add_bos_token": True}
    flags = bench.repair(xlm_r(pooling=2, add_bos=False, add_eos=False))
    assert flags == {"add_bos_token": True, "add_eos_token": True}


def test_qwen3_embedding_8b_is_healthy(bench):
    """https://github.com/neomjs/neo/issues/14015"""
    model = qwen3_embedding(eot="<|im_end|>", add_eos=True)
    assert (bench.contract(model).suffix, bench.findings(model)) == (model.ids("<|endoftext|>"), {})


def test_bert_has_one_sep_and_needs_no_bos_or_eos_key(bench):
    """https://github.com/nomic-ai/gpt4all/pull/2381, https://github.com/abetlen/llama-cpp-python/issues/1463"""
    assert (applied(bench, bert(pooling=2)).suffix, bench.findings(bert(pooling=2))) == ((102,), {})


def test_qwen3_embedding_in_ollama(bench):
    """https://github.com/ollama/ollama/issues/10989"""
    assert bench.repair(qwen3_embedding(pooling=None, add_eos=True), engines=["ollama"]) == {"qwen3.pooling_type": 3}


def test_bge_m3_with_mean_pooling(bench):
    """https://github.com/jundot/omlx/pull/2594"""
    model = xlm_r(pooling=1, add_bos=True)
    source = bench.source(model, single="<s> $A </s>", pooling="cls")
    assert bench.errors(model, source=source) == {"pooling-wrong"}
    assert bench.repair(model, source=source) == {"bert.pooling_type": 2}


def test_embedding_gemma_without_dense_layers(bench):
    """https://github.com/ggml-org/llama.cpp/issues/18677"""
    settings = {"tokenizer": "llama", "arch": "gemma-embedding", "name": "Embeddinggemma 300m", "pooling": 1}
    assert bench.repair(Model(tensors=["token_embd.weight"], **settings)) == {}
    assert bench.remaining == {"dense-dropped"}
    assert bench.findings(Model(tensors=["dense_2.weight", "dense_3.weight"], **settings)) == {}


def test_a_community_qwen3_reranker(bench):
    """https://github.com/ggml-org/llama.cpp/issues/16407"""
    model = qwen3_reranker(pooling=None, rerank=None, tensors=["blk.0.attn_q.weight"])
    assert bench.errors(model) == {"rerank-head-missing", "pooling-missing", "rerank-prompt-missing"}
    assert set(bench.repair(model)) == {"tokenizer.chat_template.rerank"}
    assert "rerank-head-missing" in bench.remaining


def test_bge_reranker_joins_with_two_ends(bench):
    """https://github.com/ggml-org/llama.cpp/pull/9510"""
    model = xlm_r(pooling=4, tensors=HEAD, sep=0, add_bos=True, add_sep=True)
    assert bench.contract(model).pair == (0, "A", 2, 2, "B", 2)
    assert bench.repair(model) == {"seperator_token_id": 2}


def test_ms_marco_lost_its_pooler(bench):
    """https://github.com/antonellof/ferrox/issues/82"""
    model = bert(tensors=["cls.output.weight"], add_eos=True, add_sep=False)
    assert bench.errors(model) == {"pooler-dropped"}


def test_qwen3_reranker_has_no_separator(bench):
    """https://github.com/vllm-project/vllm/pull/19522"""
    assert (bench.contract(qwen3_reranker()).pair, bench.findings(qwen3_reranker())) == (None, {})


def test_a_gemma_4_fine_tune_changed_its_eos(bench):
    """https://github.com/unslothai/unsloth/issues/5386"""
    model = gemma4(eos="<eos>", template=chatml("<turn|>", "<|turn>", "{{ bos_token }}"))
    assert model["<turn|>"] in bench.contract(model).stop
    assert bench.errors(model, source=bench.source(model, eos_token="<eos>"), engines=["vllm"]) == {"stop-missing"}


def test_smollm_trained_with_add_eos(bench):
    """https://github.com/ggml-org/llama.cpp/issues/8990"""
    model = healthy_chat(add_eos=True)
    source = bench.source(model, single="$A <|im_end|>", eos_token="<|im_end|>", add_eos_token=True)
    assert bench.repair(model, source=source) == {"add_eos_token": False}


def test_function_gemma_has_normal_markers(bench):
    """https://github.com/unslothai/unsloth/issues/5070"""
    markers = ("<start_of_turn>", NORMAL), ("<end_of_turn>", NORMAL)
    model = Model(*markers, tokenizer="llama", eos="<end_of_turn>", add_bos=True, template=GEMMA)
    assert bench.repair(model) == {"token_type": [*model.types[:-2], CONTROL, CONTROL]}


def test_a_chatml_llama_3_stops_by_id(bench):
    """https://github.com/LostRuins/koboldcpp/issues/791"""
    model = Model("<|end_of_text|>", "<|im_start|>", "<|im_end|>", eos="<|end_of_text|>", template=chatml())
    assert bench.contract(model).stop == applied(bench, model).stop == (259, 261)


def test_a_mistral_merge_with_eos_past_the_end(bench):
    """https://github.com/ggml-org/llama.cpp/issues/3634"""
    model = Model(tokenizer="llama", eos=261)
    assert "eos_token_id is 261" in endmark.check(bench.file(model)).findings[0].message
    assert bench.repair(model) == {"eos_token_id": 2}
