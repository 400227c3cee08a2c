"""Templates in real llama-server, whose Jinja is its own."""

from support.agent_chats import request
from support.engines import endmark_server, llama_server
from support.headers import chatml, healthy_chat
from support.runnable import runnable
from support.scripted import END, scripted
from support.templates import DIALECT, REFUSES_LATE_SYSTEM


def serving(model):
    return llama_server(model, "-t", 1, "--no-warmup", "-np", 1)


def starts(model):
    try:
        with serving(model):
            return True
    except AssertionError:
        return False


def test_what_stops_it_from_starting(bench):
    models = {lead: bench.file(runnable(healthy_chat(template=chatml(lead=lead)))) for lead in DIALECT}
    assert {lead: starts(model) for lead, model in models.items()} == {
        lead: b9222 for lead, (_, b9222) in DIALECT.items()
    }


def test_serve_takes_a_template_and_makes_it_lenient(tmp_path):
    (template := tmp_path / "strict.jinja").write_text(REFUSES_LATE_SYSTEM.replace("<|im_end|>", END))
    chat = request("UALV") | {"temperature": 0, "max_tokens": 20}
    with endmark_server(scripted(), "-c", 256, "--template", template) as server:
        assert server.post("/v1/chat/completions", json=chat).status_code != 200
    with endmark_server(scripted(), "-c", 256, "--template", template, "--lenient") as server:
        assert "late-system" in server.post("/apply-template", json=chat).json()["prompt"]
        assert server.post("/v1/chat/completions", json=chat).json()["choices"][0]["finish_reason"] == "stop"
