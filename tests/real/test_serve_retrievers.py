"""Embeddings and scores from `endmark serve`, and repairs that add tensors, against the source models."""

import shutil
from contextlib import ExitStack
from functools import cache
from itertools import pairwise, product

import gguf
import numpy as np
import openai
import pytest
import torch
from gguf import GGUFValueType as T
from safetensors.numpy import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import endmark
from endmark.models.families import DEFAULT_INSTRUCTION, FAMILIES
from support import real_models
from support.command import assert_refused, run, run_json
from support.engines import llama_server
from support.headers import finish
from support.real_models import E5, MINILM, MS_MARCO, MULTILINGUAL, SMOL, cached, converted, rewrite, snapshot
from support.sources import write_json
from support.texts import PASSAGES, QUERIES, TEXTS, cosines, embed, rerank
from support.tiny_models import WIDTH, quick_tensors, quick_values, tiny_cased_bert, write_tiny
from support.tokenizing import token_ids
from support.vocabularies import vocabulary
from support.warm import refused, serving

ALL_TEXTS = list(TEXTS.values())
PROMPT = next(family.prompt for family in FAMILIES if family.name == "Qwen3-Reranker")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENDMARK_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_an_unrepaired_last_token_embedder(tmp_path, engine):
    source = real_models.last_token_source(tmp_path / "source")
    tokenizer, reference = AutoTokenizer.from_pretrained(source), AutoModel.from_pretrained(source, dtype=torch.float32)

    def right(ids):
        with torch.no_grad():
            return reference(torch.tensor([ids])).last_hidden_state[0, -1].numpy()

    text, marked = TEXTS["English"], "a <|im_end|> b"
    ids, long_ids = tokenizer(text).input_ids, tokenizer(TEXTS["400 tokens"]).input_ids
    with serving(real_models.last_token_smol(), "--source", source, "-c", 64, engine=engine) as server:
        vectors = embed(server, [text, text + "<|endoftext|>", ids[:-1], marked, long_ids[:64]])
        literal = tokenizer(marked, split_special_tokens=True).input_ids
        assert cosines(vectors, [right(each) for each in (ids, ids, ids[:-1], literal, long_ids[:64])]).min() > 0.9999
        refusal = server.post("/v1/embeddings", json={"input": [text, TEXTS["400 tokens"]]})
        assert (refusal.status_code, "input 1 " in refusal.text, "limit of 64" in refusal.text) == (400, True, True)
        assert cosines(embed(server, TEXTS["400 tokens"], truncate=True), [right([*long_ids[:63], 0])]) > 0.9999
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        short = client.embeddings.create(model="any", input=text, dimensions=8)
        assert np.allclose(short.data[0].embedding, vectors[0, :8] / np.linalg.norm(vectors[0, :8]), atol=1e-3)
        assert short.usage.prompt_tokens == len(ids)
        assert np.allclose(
            server.post("/embedding", json={"content": text}).json()[0]["embedding"][0], vectors[0], atol=1e-3
        )


@pytest.mark.parametrize("build", ["b9222", "b5649"])
def test_an_upstream_embedder_without_a_source(build):
    with (
        llama_server(converted(E5), "--embeddings", "-t", 1, build=build) as engine,
        serving(converted(E5), "--upstream", engine.url) as server,
    ):
        assert cosines(embed(server, PASSAGES[:3]), embed(engine, PASSAGES[:3])).min() > 0.9999
        assert server.post("/v1/embeddings", json={"input": ["a"] * 3000}).status_code == 413


@cache
def right_vectors(repo):
    return SentenceTransformer(str(snapshot(repo)), device="cpu").encode(ALL_TEXTS)


@pytest.mark.parametrize(
    ("repo", "precision", "engine", "least"),
    [
        *((repo, "f16", "default", 0.9999) for repo in (MINILM, E5, MULTILINGUAL)),
        *((repo, "f16", "embedded", 0.999) for repo in (MINILM, E5, MULTILINGUAL)),
        (MINILM, "q8_0", "default", 0.999),
        (MINILM, "q8_0", "embedded", 0.995),
    ],
)
def test_vectors_equal_the_sources(repo, precision, engine, least):
    right = right_vectors(repo)
    with serving(converted(repo, precision), "--source", repo, "--truncate", engine=engine) as server:
        vectors = embed(server, ALL_TEXTS)
        ids = server.post("/tokenize", json={"content": TEXTS["Korean"], "add_special": True}).json()["tokens"]
        assert ids == AutoTokenizer.from_pretrained(snapshot(repo))(TEXTS["Korean"]).input_ids
        marked = server.post("/tokenize", json={"content": "a</s>[SEP]b", "parse_special": False}).json()["tokens"]
        assert ids[-1] not in marked
        assert server.post("/v1/embeddings", content=rb'{"input": "a\ud800"}').status_code == 400
    print(f">> {repo} {precision}: worst cosine {cosines(vectors, right).min():.5f}")
    assert cosines(vectors, right).min() >= least
    assert np.allclose(np.linalg.norm(vectors, axis=1), np.linalg.norm(right, axis=1), rtol=0.02)


def test_a_text_that_fits_the_context_is_truncated_where_the_source_does():
    model = SentenceTransformer(str(snapshot(MINILM)), device="cpu")
    short, long, overlong = (TEXTS[name] for name in ("English", "400 tokens", "1,000 tokens"))
    with serving(converted(MINILM, "f16"), "--source", MINILM) as server:

        def post(texts, path="/v1/embeddings", **fields):
            reply = server.post(path, json={"input": texts} | fields)
            return reply.status_code, reply.headers.get("X-Endmark-Truncated")

        assert cosines(embed(server, [short, long]), model.encode([short, long])).min() > 0.999
        assert (post([short]), post([long, short, long])) == ((200, None), (200, "inputs=2, max_tokens=256"))
        assert post([long], truncate=False) == post([overlong]) == post([long], "/embed", truncate=False) == (400, None)
        assert post([long], truncate_prompt_tokens=512) == post(model.tokenizer(long).input_ids) == (200, None)
        assert cosines(server.post("/embed", json={"inputs": overlong}).json(), model.encode([overlong])) > 0.999
        assert server.log().count("was truncated") == 1


HARD_TEXTS = [*ALL_TEXTS[:5], f"https://example.com/{'a1b2c3d' * 20}?q=1", "Émile ZOLA à Zürich, NASA's iPhone"]


@cache
def wordpiece_embedder(name):
    """A GGUF, and the vectors of sentence-transformers."""
    file, source = (converted(MINILM), snapshot(MINILM)) if name == "uncased" else tiny_cased_bert()
    if name == "cased, by an older converter":
        without_keys = {"tokenizer.ggml.normalizer.lowercase": None}
        file = cached("tiny-cased-bert-older", lambda target: rewrite(file, target, without_keys))
    return file, SentenceTransformer(str(source), device="cpu").encode(HARD_TEXTS)


@pytest.mark.parametrize("engine", ["default", "embedded", "b9222", "b5649", "upstream b9222", "upstream b5649"])
@pytest.mark.parametrize("name", ["uncased", "cased", "cased, by an older converter"])
def test_a_wordpiece_embedder_needs_no_source(name, engine):
    file, right = wordpiece_embedder(name)
    with ExitStack() as stack:
        arguments, build = [], engine.removeprefix("upstream ")
        if build != engine:
            arguments = [
                "--upstream",
                stack.enter_context(llama_server(file, "--embeddings", "-t", 1, build=build)).url,
            ]
        vectors = embed(stack.enter_context(serving(file, *arguments, engine=build)), HARD_TEXTS)
    assert cosines(vectors, right).min() > 0.9999


def test_qwens_text_is_composed_as_in_its_source(tmp_path):
    model = write_tiny(tmp_path / "tiny.gguf", "qwen3", "Qwen3-Embedding", pooling=3, vocabulary=vocabulary("qwen2"))
    texts = ["café", "cafe\u0301"]
    assert len(set(map(tuple, token_ids(model, texts)))) == 2
    with serving(model) as server:
        assert cosines(*np.split(embed(server, texts), 2))[0] > 0.99999


ASSEMBLED = {
    "dense": (
        "cls",
        True,
        lambda: [modules.Dense(384, 96), modules.Dense(96, 32, bias=False, activation_function=torch.nn.GELU())],
    ),
    "joined": (
        ("max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "cls"),
        True,
        lambda: [modules.Normalize()],
    ),
    "residual": (
        "mean",
        True,
        lambda: [
            modules.Dense(384, 384, use_residual=True),
            modules.LayerNorm(384),
            modules.Dense(384, 8, use_residual=True),
        ],
    ),
    "prompt not pooled": ("mean", False, list),
}


@pytest.mark.parametrize(("name", "engine"), [*product(ASSEMBLED, ("default", "embedded")), ("residual", "b5649")])
def test_assembled_models(tmp_path, name, engine):
    mode, include_prompt, further = ASSEMBLED[name]
    torch.manual_seed(0)
    parts = [
        modules.Transformer(str(snapshot(MINILM)), max_seq_length=48),
        modules.Pooling(384, mode, include_prompt=include_prompt),
        *further(),
    ]
    prompts = {"query": "search query: ", "document": "passage: ", "topic": "The topic [SEP] is "}
    model = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="topic", device="cpu")
    model.save(str(tmp_path / "source"))
    assert "prompts-dropped" in run("check", converted(MINILM, "f16"), "--source", tmp_path / "source").stdout
    file = converted(MINILM, "f32" if engine == "b5649" else "f16")
    with serving(file, "--source", tmp_path / "source", "--truncate", engine=engine) as server:
        for fields, right in [
            ({}, model.encode(ALL_TEXTS)),
            ({"prompt_name": "query"}, model.encode(ALL_TEXTS, prompt_name="query")),
            ({"input_type": "document"}, model.encode_document(ALL_TEXTS)),
        ]:
            vectors = embed(server, ALL_TEXTS, **fields)
            assert cosines(vectors, right).min() >= 0.999
            assert np.allclose(np.linalg.norm(vectors, axis=1), np.linalg.norm(right, axis=1), rtol=0.01)
        assert server.post("/v1/embeddings", json={"input": "a", "prompt_name": "x"}).status_code == 400


@pytest.mark.parametrize(
    ("arguments", "engine", "slots"),
    [
        (["--parallel", 3], "default", 3),
        (["--parallel", 3], "embedded", 3),
        (["--ctx-size", 511], "embedded", 4),
        (["--", "-np", 5], "embedded", 5),
        (["--ctx-size", 511], "b9222", 4),
        (["--ctx-size", 30], "b5649", 4),
    ],
)
def test_any_context_with_any_number_of_slots(arguments, engine, slots):
    texts = PASSAGES[:4] * 5
    with serving(converted(MINILM), *arguments, engine=engine) as server:
        assert server.get("/props").json()["total_slots"] == slots
        vectors = embed(server, texts)
    assert cosines(vectors, SentenceTransformer(str(snapshot(MINILM)), device="cpu").encode(texts)).min() > 0.9999


@pytest.mark.parametrize("engine", ["default", "embedded"])
def test_a_sources_saved_settings(tmp_path, engine):
    """Also a source as old as to have only vocab.txt."""
    source = real_models.editable_copy(
        MINILM,
        tmp_path / "source",
        tokenizer_config={"truncation_side": "left"},
        sentence_bert_config={"query_length": 32, "max_seq_length": 64},
        config_sentence_transformers={
            "truncate_dim": 128,
            "prompts": {"query": "ask: "},
            "default_prompt_name": "query",
        },
    )
    (source / "tokenizer.json").unlink()
    model = SentenceTransformer(str(source), device="cpu")
    with serving(converted(MINILM, "f16"), "--source", source, "--truncate", engine=engine) as server:
        for kind, encode in (None, model.encode), ("query", model.encode_query), ("passage", model.encode_document):
            assert np.allclose(embed(server, ALL_TEXTS, input_type=kind, unused=None), encode(ALL_TEXTS), atol=2e-3)
        found = run_json("probe", server.url, "--model", converted(MINILM, "f16"), "--source", source)["checks"]
        assert {check["status"] for check in found} == {"pass", "skip"}


def test_layers_that_cannot_be_applied_are_refused(tmp_path):
    def save(name, *further):
        SentenceTransformer(modules=[modules.Transformer(str(snapshot(MINILM))), *further]).save(str(tmp_path / name))
        return (converted(MINILM), "--source", tmp_path / name)

    per_token = save("tokens", modules.Dense(384, 8, module_input_name="token_embeddings"), modules.Pooling(8))
    assert_refused(refused(*per_token), "Dense module on each token")
    three = [modules.Pooling(384), modules.Dense(384, 3, module_output_name="scores")]
    CrossEncoder(modules=[modules.Transformer(str(snapshot(MINILM))), *three]).save(str(tmp_path / "labels"))
    assert_refused(refused(*per_token[:-1], tmp_path / "labels"), "has 3 labels")
    with llama_server(converted(MINILM), "--embeddings", "-t", 1, build="b5649") as engine:
        result = refused(*save("dense", modules.Pooling(384), modules.Dense(384, 8)), "--upstream", engine.url)
    assert (result.returncode, "vectors would be wrong" in result.stderr) == (2, True)


# Short pairs, and one each whose document, query or both are long.
DOCUMENTS = {**dict.fromkeys(QUERIES, PASSAGES[:-1]), QUERIES[0]: PASSAGES, TEXTS["400 tokens"]: PASSAGES[-2:]}


@cache
def right_scores():
    pairs = [(query, text) for query, texts in DOCUMENTS.items() for text in texts]
    return CrossEncoder(str(snapshot(MS_MARCO)), device="cpu").predict(pairs, batch_size=1)


@pytest.mark.parametrize(
    ("precision", "engine", "most"),
    [
        ("f16", "default", 0.01),
        ("q8_0", "default", 0.15),
        ("f16", "embedded", 0.05),
        ("f32", "b9222", 0.05),
        ("f32", "b5649", 0.05),
        ("q8_0", "embedded", 0.3),
    ],
)
def test_scores_equal_the_sources(tmp_path, precision, engine, most):
    with serving(converted(MS_MARCO, precision), "--source", snapshot(MS_MARCO), engine=engine) as server:
        assert server.post("/rerank", json={"query": "a", "documents": PASSAGES}).status_code == 400
        scores = [rerank(server, query, texts, truncate=True) for query, texts in DOCUMENTS.items()]
    error = np.abs(np.concatenate(scores) - right_scores()).max()
    print(f">> ms-marco {precision}: worst error {error:.4f}")
    assert error <= most
    assert len(list(tmp_path.glob("cache/*"))) == (engine != "default")  # The copy that emulates segment ids.


@pytest.mark.parametrize("engine", ["default", "embedded"])
def test_a_cross_encoder_assembled_from_modules(tmp_path, engine):
    torch.manual_seed(0)
    norm = modules.LayerNorm(64)
    torch.nn.init.normal_(norm.norm.weight, std=4)
    score = modules.Dense(64, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    parts = [
        modules.Transformer(str(snapshot(MINILM)), max_seq_length=48),
        modules.Pooling(384, "mean"),
        modules.Dense(384, 64),
        norm,
        score,
    ]
    prompts = {"prompts": {"ask": "Find a recipe [SEP] "}, "default_prompt_name": "ask"}
    reference = CrossEncoder(modules=parts, activation_fn=torch.nn.Identity(), device="cpu", **prompts)
    reference.save(str(tmp_path / "source"))
    right = reference.predict([(QUERIES[0], text) for text in PASSAGES])
    with serving(converted(MINILM, "f16"), "--source", tmp_path / "source", "--truncate", engine=engine) as server:
        assert np.abs(rerank(server, QUERIES[0], PASSAGES) - right).max() < 0.05 < np.ptp(right) / 10


def test_a_pair_reranker_that_would_be_wrong_is_refused():
    assert_refused(refused(converted(MS_MARCO), engine="default"), "scores would be wrong")
    with llama_server(converted(MS_MARCO), "--reranking", "-t", 1) as engine:
        result = refused(converted(MS_MARCO), "--source", snapshot(MS_MARCO), "--upstream", engine.url)
    assert_refused(result, "an upstream cannot load")


def test_a_pair_reranker_that_needs_only_its_layout(tmp_path):
    """ms-marco with a pooler, one segment and WordPiece's default flags, beside the same file with the right flags."""

    values, tensors = quick_values(converted(MS_MARCO)), quick_tensors(converted(MS_MARCO))

    def write(path, dropped):
        writer = gguf.GGUFWriter(path, "bert")
        for key, (types, value) in values.items():
            if key not in ("general.architecture", *dropped):
                writer.add_key_value(key, 1 if key.endswith("token_type_count") else value, *types)
        for name, data in tensors.items():
            writer.add_tensor(name, data[:1] if name == "token_types.weight" else data)
        writer.add_tensor("cls.weight", np.eye(384, dtype=np.float32))
        finish(writer)
        return path

    wrong = write(tmp_path / "wrong.gguf", ["tokenizer.ggml.add_eos_token", "tokenizer.ggml.add_sep_token"])
    with llama_server(write(tmp_path / "right.gguf", []), "--reranking", "-t", 1) as engine:
        right = rerank(engine, QUERIES[0], PASSAGES[:4])
        with serving(tmp_path / "right.gguf", "--upstream", engine.url, "--truncate") as server:
            assert np.allclose(rerank(server, QUERIES[0], PASSAGES)[:4], right, atol=1e-3)
        assert_refused(refused(wrong, "--upstream", engine.url), "` repairs the file")
    with serving(wrong, "--truncate") as server:
        assert np.allclose(rerank(server, QUERIES[0], PASSAGES)[:4], right, atol=1e-3)


@pytest.mark.parametrize("engine", ["embedded", "b9222"])
def test_a_yes_no_reranker_from_a_plain_causal_model(engine):
    add = {"tokenizer.chat_template.rerank": (PROMPT, T.STRING)}
    model = cached("smol-reranker", lambda target: rewrite(converted(SMOL), target, add=add))
    tokenizer = AutoTokenizer.from_pretrained(snapshot(SMOL))
    reference = AutoModelForCausalLM.from_pretrained(snapshot(SMOL), dtype=torch.float32)
    tail = tokenizer(PROMPT.partition("{document}")[2]).input_ids

    def right(document, instruction=DEFAULT_INSTRUCTION):
        text = (
            PROMPT.replace(DEFAULT_INSTRUCTION, instruction)
            .replace("{query}", QUERIES[0])
            .replace("{document}", document)
        )
        ids = tokenizer(text).input_ids
        ids = ids if len(ids) < 128 else ids[: 127 - len(tail)] + tail
        with torch.no_grad():
            logits = reference(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()

    documents = [PASSAGES[0], PASSAGES[3], PASSAGES[-1]]
    with serving(model, "-c", 128, "-np", 1, "--truncate", engine=engine) as server:
        scores = [
            *rerank(server, QUERIES[0], documents),
            *rerank(server, QUERIES[0], documents[:1], instruction="Find bees"),
        ]
    error = np.abs(np.array(scores) - [*map(right, documents), right(documents[0], "Find bees")]).max()
    print(f">> yes/no on {engine}: worst error {error:.4f}")
    assert error < 0.006


@pytest.mark.parametrize("with_source", [False, True])
def test_fix_adds_a_yes_no_head(tmp_path, with_source):
    model, fixed = write_tiny(tmp_path / "tiny.gguf", "qwen3", "Qwen3 Reranker"), tmp_path / "fixed.gguf"
    tensors, source = {name: data.tobytes() for name, data in quick_tensors(model).items()}, None
    if with_source:
        source = real_models.without_weights(real_models.editable_copy(SMOL, tmp_path / "source"))
        (source / "config.json").unlink()
        table = np.frombuffer(tensors["token_embd.weight"], np.float32).reshape(-1, WIDTH).astype(np.float16)
        save_file({"model.embed_tokens.weight": table}, source / "model.safetensors")
    assert "only a repair with -o" in endmark.fix(shutil.copy(model, tmp_path / "copy.gguf"), in_place=True).notes[0]
    assert endmark.fix(model, output=fixed, source=source).after.ok and endmark.check(fixed).ok
    added = {name: data.tobytes() for name, data in quick_tensors(fixed).items()}
    assert (len(added.pop("cls.output.weight")), added) == (2 * WIDTH * (2 if with_source else 4), tensors)
    with serving(model) as server:
        right = rerank(server, QUERIES[0], PASSAGES[:4])
    with llama_server(fixed, "--reranking", "-t", 1) as engine, serving(fixed) as server:
        for each in engine, server:
            assert np.allclose(rerank(each, QUERIES[0], PASSAGES[:4]), right, atol=0.002)
    assert np.abs(right - 0.5).max() > 0.02


def test_a_converted_yes_no_reranker_gives_logits_too(tmp_path):
    """Also with a source that says the same as the file, by a LogitScore module and a chat template."""
    model, fixed = write_tiny(tmp_path / "tiny.gguf", "qwen3", "Qwen3 Reranker"), tmp_path / "fixed.gguf"
    endmark.fix(model, output=fixed)
    yes, no = endmark.show(fixed).contract.answers
    template = PROMPT.replace("{query}", "{{ messages[-2].content }}").replace(
        "{document}", "{{ messages[-1].content }}"
    )
    source = real_models.editable_copy(SMOL, tmp_path / "source", tokenizer_config={"chat_template": template + "\n"})
    real_models.without_weights(source)
    write_json(source / "modules.json", [{"type": "Transformer", "path": ""}, {"type": "LogitScore", "path": "1"}])
    write_json(source / "1" / "config.json", {"true_token_id": yes, "false_token_id": no})
    write_json(source / "sentence_bert_config.json", {"modality_config": {"message": {"format": "flat"}}})
    write_json(source / "config_sentence_transformers.json", {"activation_fn": "torch.nn.Sigmoid"})
    with llama_server(fixed, "--reranking", "-t", 1) as engine:
        yes = rerank(engine, QUERIES[0], PASSAGES[:4])
        for arguments in [], ["--upstream", engine.url]:
            with serving(fixed, "--source", source, *arguments) as server:
                for raw, right in (None, yes), (False, yes), (True, np.log(yes / (1 - yes))):
                    assert np.allclose(rerank(server, QUERIES[0], PASSAGES[:4], raw_scores=raw), right, atol=0.005)


@pytest.mark.parametrize("engine", ["b9222", "embedded"])
def test_fix_adds_dense_layers(tmp_path, engine):
    arch, widths = "gemma-embedding", [WIDTH, 128, WIDTH]
    model, fixed = write_tiny(tmp_path / "tiny.gguf", arch, "Tiny", pooling=1), tmp_path / "fixed.gguf"
    source = real_models.without_weights(real_models.editable_copy(SMOL, tmp_path / "source"))
    listing = [("Transformer", ""), ("Pooling", "1")]
    write_json(source / "1" / "config.json", {"pooling_mode": "mean"})
    with serving(model, engine=engine) as server:
        right = embed(server, PASSAGES[:3])
    for number, (inputs, outputs) in enumerate(pairwise(widths), start=2):
        config = {
            "in_features": inputs,
            "out_features": outputs,
            "bias": False,
            "activation_function": "torch.nn.Identity",
        }
        write_json(source / str(number) / "config.json", config)
        weight = np.random.default_rng(number).normal(size=(outputs, inputs)).astype(np.float32)
        save_file({"linear.weight": weight}, source / str(number) / "model.safetensors")
        listing.append(("Dense", str(number)))
        right = right @ weight.T
    write_json(source / "modules.json", [{"type": kind, "path": path} for kind, path in listing])
    assert not endmark.check(model, source=source).ok
    assert endmark.fix(model, output=fixed, source=source).after.ok and endmark.check(fixed, source=source).ok
    with serving(fixed, engine=engine) as server:
        assert cosines(embed(server, PASSAGES[:3]), right).min() > 0.9999
