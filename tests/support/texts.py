"""Inputs for embedders and rerankers, and how results are compared."""

import numpy as np

TEXTS = {
    "English": "The committee postponed its decision until the spring.",
    "Korean": "위원회는 결정을 봄까지 연기했습니다.",
    "Hindi": "समिति ने अपना निर्णय वसंत तक के लिए टाल दिया।",
    "decomposed accents": "Le comite\u0301 a reporte\u0301 sa de\u0301cision a\u0300 l'e\u0301te\u0301.",
    "Chinese and emoji": "  委员会推迟了决定 🙂\tＡＢＣ ",
    "400 tokens": "The harvest was late, and the mill stood idle. " * 25 + "Rockets burn fuel to reach orbit. " * 18,
    "1,000 tokens": "Bees dance to tell each other where the flowers are. " * 90,
}
QUERIES = ["How do bees communicate?", "capital of France", "Why is the sky blue?"]
PASSAGES = [
    "Honey bees perform a waggle dance to show others the way to food.",
    "Paris has been the capital of France for centuries.",
    "Air scatters blue light more strongly than red light.",
    "The recipe calls for two eggs and a cup of flour.",
    TEXTS["Korean"],
    TEXTS["1,000 tokens"],
]


def cosines(first, second):
    first, second = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def embed(server, inputs, **fields):
    reply = server.post("/v1/embeddings", json={"input": inputs} | fields)
    assert reply.status_code == 200, reply.text
    return np.array([entry["embedding"] for entry in reply.json()["data"]])


def rerank(server, query, documents, **fields):
    reply = server.post("/v1/rerank", json={"query": query, "documents": documents} | fields)
    assert reply.status_code == 200, reply.text
    return np.array([entry["relevance_score"] for entry in sorted(reply.json()["results"], key=lambda e: e["index"])])
