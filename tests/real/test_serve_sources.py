"""Sources with a chat template, a LogitScore module or ModernBERT's head, against sentence-transformers."""

import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

from endmark.backends.hf_tokenizer import source_tokenizer
from endmark.locate.loader import load_one
from support.command import assert_refused
from support.engines import llama_server
from support.real_models import MINILM, SMOL, converted, snapshot
from support.texts import PASSAGES, QUERIES, TEXTS, cosines, embed, rerank
from support.tiny_models import WIDTH, tiny_decoder, tiny_modernbert, variant
from support.warm import refused, serving

ALL_TEXTS = [*TEXTS.values(), "\n starts and ends with space \n", ""]
BY_TASK = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content[0].text | trim }}\n{% endfor %}"
    "{% if task == 'query' %}Asked.{% endif %}{% if add_generation_prompt %}{{ closing }}{{ eos_token }}{% endif %}"
)
JUDGES = (
    "{% set said = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first %}"
    "<|im_start|>system\n{{ said | default('Is it relevant?') }}<|im_end|>\n<|im_start|>user\n"
    "Query: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "Document: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\n"
    "<|im_start|>assistant\n"
)
YES, NO = 10407, 4607
PAIRS = [(QUERIES[0], text) for text in PASSAGES]


def transformer(source, template=None, **settings):
    """With a chat template, sentence-transformers wraps every input in it."""
    chosen = {"processor_kwargs": {"chat_template": template}} if template else {}
    return modules.Transformer(str(source), model_kwargs={"dtype": torch.float32}, **chosen, **settings)


def saved(model, folder):
    """As it is loaded again."""
    model.save(str(folder), create_model_card=False)
    return type(model)(str(folder), device="cpu")


@pytest.mark.parametrize(
    ("engine", "template", "pooling", "options"),
    [
        ("embedded", None, "lasttoken", {}),
        ("b9222", BY_TASK, "lasttoken", {"add_generation_prompt": True, "closing": "In one word:"}),
        ("embedded", BY_TASK, "mean", {"add_generation_prompt": True, "closing": "So", "restore_suffix": False}),
    ],
    ids=["its own", "by task", "without its tail"],
)
def test_an_embedder_with_a_chat_template(tmp_path, engine, template, pooling, options):
    file, source = tiny_decoder()
    parts = [
        transformer(source, template, max_seq_length=96, processing_kwargs={"chat_template": options}),
        modules.Pooling(WIDTH, pooling, include_prompt=False),
    ]
    model = saved(SentenceTransformer(modules=parts, prompts={"query": "Find a passage."}, device="cpu"), tmp_path)
    with serving(file, "--source", tmp_path, "--truncate", "--document-prompt", "Index it.", engine=engine) as server:
        for fields, right in [
            ({}, model.encode(ALL_TEXTS)),
            ({"input_type": "query"}, model.encode_query(ALL_TEXTS)),
            ({"prompt_name": "query"}, model.encode(ALL_TEXTS, prompt_name="query")),
            ({"input_type": "document"}, model.encode_document(ALL_TEXTS, prompt="Index it.")),
        ]:
            assert cosines(embed(server, ALL_TEXTS, **fields), right).min() > 0.9999
        empty, marked = (server.post("/v1/embeddings", json={"input": text}).json() for text in ("", "<|im_end|>"))
        assert marked["usage"]["total_tokens"] > empty["usage"]["total_tokens"] + 3
        assert server.post("/v1/embeddings", json={"input": PASSAGES[-1], "truncate": False}).status_code == 400


@pytest.mark.parametrize(
    ("engine", "tokens", "activation"),
    [("embedded", [YES], torch.nn.Identity()), ("b9222", [YES, NO], None), ("b5649", [NO], None)],
)
def test_a_reranker_that_scores_by_logits(tmp_path, engine, tokens, activation):
    file, source = tiny_decoder()
    parts = [transformer(source, JUDGES, transformer_task="text-generation", max_seq_length=96), LogitScore(*tokens)]
    model = saved(CrossEncoder(modules=parts, activation_fn=activation, device="cpu"), tmp_path)
    logits = model.predict(PAIRS, activation_fn=torch.nn.Identity())
    with serving(file, "--source", tmp_path, "--truncate", engine=engine) as server:
        assert np.abs(rerank(server, QUERIES[0], PASSAGES, raw_scores=True) - logits).max() < 0.05 < np.ptp(logits) / 10
        assert np.allclose(rerank(server, QUERIES[0], PASSAGES), model.predict(PAIRS), atol=0.02)
        instructed = rerank(server, QUERIES[0], PASSAGES, instruction="Is it about bees?")
        assert np.allclose(instructed, model.predict(PAIRS, prompt="Is it about bees?"), atol=0.02)
    if engine == "b5649":
        return
    with llama_server(file, "-t", 1) as upstream:
        arguments = (file, "--source", tmp_path, "--truncate", "--upstream", upstream.url)
        if len(tokens) == 1:
            assert_refused(refused(*arguments), "score by the logit of")
            return
        with serving(*arguments) as server:
            assert np.abs(rerank(server, QUERIES[0], PASSAGES, raw_scores=True) - logits).max() < 0.05


def test_a_real_model_that_scores_by_a_logit_without_a_template(tmp_path):
    """Its output table is its input table, and a pair is the two texts in a row."""
    text = {"text": {"method": "forward", "method_output_name": "logits"}}
    plain = {"modality_config": text, "module_output_name": "causal_logits"}
    parts = [transformer(snapshot(SMOL), transformer_task="text-generation", **plain), LogitScore(YES)]
    prompts = {"prompts": {"ask": "Question: "}, "default_prompt_name": "ask"}
    model = CrossEncoder(modules=parts, activation_fn=torch.nn.Identity(), device="cpu", **prompts)
    model.save(str(tmp_path), create_model_card=False)
    (tmp_path / "model.safetensors").unlink()
    right = model.predict(PAIRS[:4])
    with serving(converted(SMOL), "--source", tmp_path, "-c", 64) as server:
        assert np.abs(rerank(server, QUERIES[0], PASSAGES[:4]) - right).max() < 0.05 < np.ptp(right) / 10


@pytest.mark.parametrize(
    ("engine", "config", "has_weights"),
    [
        ("b9222", {}, True),
        ("embedded", {"classifier_pooling": "mean", "classifier_activation": "silu"}, True),
        ("embedded", {}, False),
    ],
)
def test_modernberts_head_follows_the_source(tmp_path, engine, config, has_weights):
    """The file is as earlier converters wrote it, without the head's settings."""
    file, original = tiny_modernbert()
    content, file = file.read_bytes(), tmp_path / "old.gguf"
    for key in b"classifier.pooling_type", b"classifier.activation":
        assert key in content
        content = content.replace(key, key.upper())
    file.write_bytes(content)
    source = variant(original, tmp_path / "source", config=config)
    model = CrossEncoder(str(source), device="cpu", max_length=256)
    scores, logits = model.predict(PAIRS), model.predict(PAIRS, activation_fn=torch.nn.Identity())
    if not has_weights:
        (source / "model.safetensors").unlink()
    with serving(file, "--source", source, "--truncate", engine=engine) as server:
        assert np.abs(rerank(server, QUERIES[0], PASSAGES, raw_scores=True) - logits).max() < 0.01 < np.ptp(logits) / 10
        assert np.allclose(rerank(server, QUERIES[0], PASSAGES), scores, atol=0.005)


def test_modernberts_head_follows_the_file(tmp_path):
    file, source = tiny_modernbert()
    file = shutil.copy(file, tmp_path)
    right = CrossEncoder(str(source), device="cpu").predict(PAIRS[:5], activation_fn=torch.nn.Identity())
    with serving(file, engine="b9222") as server:
        assert np.abs(rerank(server, QUERIES[0], PASSAGES[:5]) - right).max() < 0.01
    with llama_server(file, "--reranking", "-t", 1) as engine:
        assert np.abs(rerank(engine, QUERIES[0], PASSAGES[:5]) - right).max() > 0.1
        assert_refused(refused(file, "--upstream", engine.url), "may not use cls pooling")


@pytest.mark.parametrize(
    ("repo", "settings"),
    [
        (MINILM, {"do_lower_case": False}),
        (MINILM, {"strip_accents": False, "tokenize_chinese_chars": False}),
        (MINILM, {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"}),
        (SMOL, {"add_prefix_space": True}),
    ],
)
def test_tokenizer_config_overrules_as_in_transformers(tmp_path, repo, settings):
    source, text = variant(snapshot(repo), tmp_path / "source", tokenizer_config=settings), "Hello Été 委员"
    tokenizer = source_tokenizer(
        load_one(converted(repo), source, None, None).loaded.matched_source, parse_special=False
    )
    assert tokenizer.encode([text]) == [AutoTokenizer.from_pretrained(source)(text, add_special_tokens=False).input_ids]


def test_a_decoder_with_bidirectional_attention(tmp_path):
    """The file has lost that. An engine of ours is told, and an upstream cannot be."""
    file, original = tiny_decoder()
    source = variant(original, tmp_path / "bidirectional", config={"is_causal": False})
    parts = [transformer(source), modules.Pooling(WIDTH, "mean")]
    right = saved(SentenceTransformer(modules=parts, device="cpu"), tmp_path / "source").encode(PASSAGES[:4])
    with serving(file, "--source", tmp_path / "source") as server:
        assert cosines(embed(server, PASSAGES[:4]), right).min() > 0.9999
    with llama_server(file, "--embeddings", "--pooling", "mean", "-t", 1) as engine:
        assert_refused(
            refused(file, "--source", tmp_path / "source", "--upstream", engine.url), "causal instead of bidirectional"
        )
