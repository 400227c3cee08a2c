"""What clients of llama-server, TEI, Cohere and vLLM send for vectors, scores and tokens, and what nobody should."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from support.command import assert_refused
from support.engines import llama_server
from support.real_models import E5, MS_MARCO, SMOL, converted, snapshot
from support.texts import PASSAGES, QUERIES, TEXTS, cosines, embed, rerank
from support.tiny_models import tiny_decoder
from support.warm import refused, serving

QUERY, SHORT, LONG = QUERIES[0], PASSAGES[:4], TEXTS["1,000 tokens"] + TEXTS["English"]
ADVICE = "check_embedding_ctx_length=False"


@pytest.fixture(scope="module", params=["default", "embedded"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def embedder(engine):
    with serving(converted(E5, "f16"), "--source", snapshot(E5), engine=engine) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory, engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENDMARK_CACHE", str(tmp_path_factory.mktemp("cache")))
        with serving(converted(MS_MARCO, "f16"), "--source", snapshot(MS_MARCO), engine=engine) as server:
            yield server


@pytest.fixture(scope="module")
def e5():
    return SentenceTransformer(str(snapshot(E5)), device="cpu")


@pytest.fixture(scope="module")
def ms_marco():
    return CrossEncoder(str(snapshot(MS_MARCO)), device="cpu")


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def answer(server, path, **body):
    reply = server.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def refusal(server, path, **body):
    reply = server.post(path, json=body)
    assert reply.status_code in (400, 413), reply.text[:200]
    return reply.json()["error"]["message"]


def test_tiktokens_ids_are_refused(embedder, e5):
    ids = e5.tokenizer(QUERY).input_ids
    for model in "text-embedding-ada-002", "text-embedding-3-small", "azure/text-embedding-3-large":
        assert ADVICE in refusal(embedder, "/v1/embeddings", input=[ids], model=model, encoding_format="base64")
    for outside in 30522, -1, 1 << 40:
        assert ADVICE in refusal(embedder, "/v1/embeddings", input=[101, outside], model="e5")
    by_text = embed(embedder, QUERY, model="text-embedding-3-small")
    assert np.allclose(embed(embedder, ids, model="text-embedding-e5-small-v2"), by_text, atol=1e-4)


def test_a_familys_prompt_is_added_when_asked_for_and_only_once(embedder, e5):
    plain, query, passage = e5.encode([QUERY, f"query: {QUERY}", f"passage: {QUERY}"])
    assert np.allclose(embed(embedder, QUERY), plain, atol=1e-3)
    assert np.allclose(embed(embedder, [QUERY, f"query: {QUERY}"], input_type="query"), query, atol=1e-3)
    assert np.allclose(embed(embedder, [QUERY, f"passage:{QUERY}"], input_type="search_document"), passage, atol=1e-3)
    assert np.allclose(answer(embedder, "/embed", inputs=QUERY, prompt_name="query"), query, atol=1e-3)
    assert 'the prompt "passage: "' in embedder.log()
    assert "length limit applies: 512 tokens for a text" in embedder.log()


def test_the_operators_prompt_outranks_the_familys(e5):
    with serving(converted(E5, "f16"), "--query-prompt", "Find: ") as server:
        for kind, prompt in (None, ""), ("query", "Find: "), ("document", "passage: "):
            vectors = embed(server, [QUERY, prompt + QUERY], input_type=kind)
            assert np.allclose(vectors, e5.encode(prompt + QUERY), atol=1e-3)
    assert_refused(refused(tiny_decoder()[0], "--query-prompt", "Find: "), "are for embedders")


def test_teis_embed_and_info(embedder, e5):
    right = e5.encode(SHORT)
    assert np.allclose(answer(embedder, "/embed", inputs=SHORT, truncate=True), right, atol=1e-3)
    raw = np.array(answer(embedder, "/embed", inputs=SHORT, normalize=False))
    assert cosines(raw, right).min() > 0.9999 and np.linalg.norm(raw, axis=1).min() > 2
    assert np.shape(answer(embedder, "/embed", inputs=QUERY, dimensions=8)) == (1, 8)
    assert "limit of 512" in refusal(embedder, "/embed", inputs=LONG, truncate=False)
    info = embedder.get("/info").json()
    assert (info["model_type"], info["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 512)


def test_truncation_that_a_request_asks_for(embedder, e5):
    first, *text, last = e5.tokenizer(LONG).input_ids
    for fields, kept in [
        ({"truncate_prompt_tokens": 12}, text[:10]),
        ({"truncate_prompt_tokens": 12, "truncation_side": "left"}, text[-10:]),
        ({"truncate_prompt_tokens": -1, "truncation_direction": "Left"}, text[-510:]),
    ]:
        vectors = embed(embedder, [LONG, [first, *text, last]], **fields)
        assert np.allclose(vectors, embed(embedder, [first, *kept, last]), atol=1e-4)
    assert "cannot be truncated to 1 " in refusal(embedder, "/v1/embeddings", input=LONG, truncate_prompt_tokens=1)


def test_a_huge_text_is_truncated_like_a_long_one(embedder):
    for side, long, huge in ("right", LONG, LONG + "x " * 5_000_000), ("left", LONG, "x " * 5_000_000 + LONG):
        vectors = embed(embedder, [long, huge, " " * 50_000 + long], truncate_prompt_tokens=32, truncation_side=side)
        assert np.allclose(vectors, vectors[0], atol=1e-4)


def test_a_gateways_fields_are_ignored_unless_they_would_change_the_result(embedder, reranker):
    gateway = {"drop_params": True, "metadata": {"team": 1}, "keep_alive": "5m", "output_dtype": "float"}
    assert np.allclose(embed(embedder, QUERY, **gateway), embed(embedder, QUERY))
    assert np.allclose(rerank(reranker, QUERY, SHORT, **gateway), rerank(reranker, QUERY, SHORT))
    assert "not supported" in refusal(embedder, "/v1/embeddings", input=QUERY, output_dtype="int8")
    assert "did you mean dimensions" in refusal(embedder, "/v1/embeddings", input=QUERY, dimension=8)


def test_all_that_llama_server_takes(embedder):
    bodies = [
        ("/embeddings", {"content": QUERY, "embd_normalize": 1.0}),
        ("/embeddings", {"input": [QUERY, [101, 2054, 102], {"prompt_string": QUERY}], "content": "unused"}),
        ("/embedding", {"input": [101, "bees dance", 102]}),
        ("/tokenize", {}),
        ("/tokenize", {"content": [101, "bees [SEP]", 2054, "dance"], "add_special": True}),
        ("/tokenize", {"content": "bees and bees", "with_pieces": True, "add_special": True}),
        ("/detokenize", {}),
        ("/detokenize", {"tokens": [101, 2054, 102]}),
    ]
    with llama_server(converted(E5, "f16"), "--embeddings", "-t", 1) as engine:
        for path, body in bodies:
            ours, theirs = answer(embedder, path, **body), answer(engine, path, **body)
            if "embedding" in path:
                assert np.allclose(*([entry["embedding"] for entry in each] for each in (ours, theirs)), atol=2e-3)
            else:
                assert theirs.items() <= ours.items()


def test_vllms_tokenize(embedder, e5):
    ids = e5.tokenizer(QUERY).input_ids
    plain = {"count": len(ids), "max_model_len": 512, "tokens": ids, "token_strs": None}
    assert answer(embedder, "/tokenize", prompt=QUERY, model="e5") == plain
    bare = answer(embedder, "/tokenize", prompt="waggle", add_special_tokens=False, return_token_strs=True)
    assert bare["token_strs"] == e5.tokenizer.tokenize("waggle")
    assert answer(embedder, "/detokenize", tokens=bare["tokens"])["prompt"].strip() == "waggle"
    messages, tokenizer = [{"role": "user", "content": QUERY}], AutoTokenizer.from_pretrained(snapshot(SMOL))
    with serving(tiny_decoder()[0]) as server:
        for asked in True, False:
            right = tokenizer.apply_chat_template(messages, add_generation_prompt=asked)["input_ids"]
            fields = {} if asked else {"add_generation_prompt": False}
            assert answer(server, "/tokenize", messages=messages, **fields)["tokens"] == right
        assert server.get("/info").status_code == 404


def test_raw_scores(reranker, ms_marco):
    logits = ms_marco.predict([(QUERY, text) for text in SHORT])
    for raw, right in (None, sigmoid(logits)), (True, logits), (False, sigmoid(logits)):
        body = {"query": QUERY, "texts": SHORT, "raw_scores": raw, "truncate": False, "truncation_direction": "Right"}
        results = answer(reranker, "/rerank", **body)
        assert [result["index"] for result in results] == list(np.argsort(-logits))
        assert np.allclose([result["score"] for result in results], np.sort(right)[::-1], rtol=0.02)
    assert "reranker" in reranker.get("/info").json()["model_type"]


def test_coheres_rerank_truncates_by_default(reranker, ms_marco):
    documents = [SHORT[1], LONG, SHORT[0]]
    right = ms_marco.predict([(QUERY, text) for text in documents])
    reply = answer(reranker, "/v2/rerank", model="rerank-v3.5", query=QUERY, documents=documents, top_n=2)
    assert [result["index"] for result in reply["results"]] == list(np.argsort(-right)[:2]) and reply["id"]
    scores = [result["relevance_score"] for result in reply["results"]]
    assert np.allclose(scores, sigmoid(np.sort(right)[:0:-1]), rtol=0.05)
    by_tei = reranker.post("/rerank", json={"query": QUERY, "texts": documents, "top_n": 2})
    assert [result["score"] for result in by_tei.json()] == pytest.approx(scores, rel=1e-3)
    assert by_tei.headers["X-Endmark-Truncated"] == "inputs=1, max_tokens=512"
    assert "limit of 512" in refusal(reranker, "/rerank", query=QUERY, documents=documents)
    short = rerank(reranker, QUERY, [LONG, LONG * 20], max_tokens_per_doc=5)
    assert np.allclose(short, ms_marco.predict((QUERY, "Bees dance to tell each")), atol=0.05)


def test_the_field_aliases_of_rerank(reranker):
    for path in "/rerank", "/reranking", "/v1/rerank", "/v1/reranking":
        reply = answer(reranker, path, query=QUERY, documents=SHORT, top_n=2.0, truncate_prompt_tokens=16)
        assert (len(reply["results"]), reply["usage"]["total_tokens"]) == (2, 16 * len(SHORT))
    for path, name in ("/rerank", "top_n"), ("/v2/rerank", "top_n"), ("/v1/rerank", "top_k"):
        assert len(answer(reranker, path, query=QUERY, documents=SHORT, **{name: 0})["results"]) == len(SHORT)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", lambda: {"input": [{}] * 200_000}, "limit of"),
        ("/v1/embeddings", lambda: {"input": [1, *[None] * 200_000]}, "input"),
        ("/v1/embeddings", lambda: {"input": [2054] * 1_000_000}, "limit of"),
        ("/v1/embeddings", lambda: {"input": "bees " * 4_000_000}, "limit of 512"),
        ("/v1/embeddings", lambda: {"input": " " * 2_000_000}, "limit of 262144"),
        ("/tokenize", lambda: {"content": "bees " * 400_000}, "limit of 1048576"),
        ("/detokenize", lambda: {"tokens": [2054] * 300_000}, "limit of 262144"),
        ("/rerank", lambda: {"query": "a", "documents": [1] * 200_000}, "limit of"),
        ("/rerank", lambda: {"query": "a" + " " * 20_000, "documents": ["a"] * 2048}, "once for each document"),
    ],
)
def test_a_huge_request_is_refused(embedder, reranker, path, body, cause):
    assert cause in refusal(reranker if "rerank" in path else embedder, path, **body())


def test_a_number_among_texts_does_not_join_them(embedder):
    for path in "/v1/embeddings", "/embed":
        assert "input 2 is a number among texts" in refusal(embedder, path, input=["a", "b", 2024])
    assert np.allclose(embed(embedder, [[101, "bees dance", 102]]), embed(embedder, "bees dance"), atol=1e-5)


def test_a_refusal_names_the_entry_at_fault(embedder, reranker):
    assert "input 1 is null" in refusal(embedder, "/v1/embeddings", input=["a", None])
    assert "(at index 1)" in refusal(reranker, "/v1/rerank", query="a", documents=["b", None])
    assert "not valid JSON at character 10" in embedder.post("/v1/embeddings", content='{"input": }').text
    error = reranker.post("/v1/rerank", json={"query": "word " * 700, "documents": ["b"]}).json()["error"]
    assert error["message"].startswith("document 0 with the query has 704 tokens") and error["param"] == "documents"


def test_a_long_request_lets_others_through_and_ends_when_its_client_hangs_up(embedder):
    """The inputs are short, because llama-server misses a disconnect only while its results come quickly."""
    body = json.dumps({"input": [list(range(1000, 1100))] * 2048}).encode()
    server, right = psutil.Process(embedder.process.pid), embed(embedder, SHORT)

    def is_busy():
        return any(process.cpu_percent(0.3) > 10 for process in (server, *server.children(recursive=True)))

    with socket.create_connection(("127.0.0.1", embedder.base_url.port)) as long:
        long.sendall(b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        time.sleep(1)
        with ThreadPoolExecutor(4) as clients:
            vectors = np.concatenate(list(clients.map(lambda text: embed(embedder, text), SHORT)))
        assert cosines(vectors, right).min() > 0.99999 and embedder.get("/health").status_code == 200
        long.setblocking(False)
        with pytest.raises(BlockingIOError):
            long.recv(1)
        assert is_busy()
    assert not all(is_busy() for _ in range(20))
    assert "Traceback" not in embedder.log()


def test_the_log_states_the_length_limit_that_applies():
    with serving(converted(E5, "f16"), engine="default") as server:
        assert "an input may have 512 tokens; --source applies" in server.log()
    with serving(converted(E5, "f16"), "--source", snapshot(E5), "-c", 64, engine="default") as server:
        assert "length limit applies" not in server.log()
