"""`endmark probe` on each server that CI installs. vLLM's column comes from tests/optional."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import measure  # noqa: F401 - it puts the tests' helpers on the path.

from support.command import run_json
from support.engines import endmark_server, llama_server, ollama
from support.real_models import MINILM, SMOL, converted


@contextmanager
def in_ollama(model, *_):
    with tempfile.TemporaryDirectory() as home, ollama(Path(home)) as server:
        Path(home, "Modelfile").write_text(f"FROM {model}\n")
        server.create("model", Path(home, "Modelfile"))
        yield server


SERVERS = {
    "llama-server b5649": lambda *arguments: llama_server(*arguments, build="b5649"),
    "llama-server b9222": llama_server,
    "Ollama 0.24": in_ollama,
    "endmark": lambda model, *_: endmark_server(model, "-c", 512, engine="default"),
}
OF_VECTORS = ("embedding-suffix", "pooling", "token-id-input", "truncation-keeps-suffix")

if __name__ == "__main__":
    table = {}
    for server_name, start in SERVERS.items():
        for model, flag in (SMOL, "--jinja"), (MINILM, "--embeddings"):
            with start(converted(model), flag) as server:
                found = run_json("probe", server.url, "--model", converted(model), "--source", model)["checks"]
                for check in (each for each in found if (each["name"] in OF_VECTORS) == (model == MINILM)):
                    table.setdefault(check["name"], []).append(check["status"])
                    print(server_name, *check.values(), sep=": ")
    for cells in ["Check", *SERVERS], ["---"] * (len(SERVERS) + 1), *([name, *row] for name, row in table.items()):
        print("|", " | ".join(cells), "|")
