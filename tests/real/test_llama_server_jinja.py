"""Templates in real llama-server, whose Jinja is its own."""

import endmark
from support.engines import endmark_server, llama_server
from support.headers import chatml, healthy_chat, read_values
from support.real_models import llama_cpp_sources
from support.runnable import runnable
from support.scripted import END, scripted
from support.templates import DIALECT, REFUSES_LATE_SYSTEM

TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}},
    }
]
CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = {
    "S": {"role": "system", "content": "first-system"},
    "L": {"role": "system", "content": "late-system"},
    "U": {"role": "user", "content": "first-user"},
    "V": {"role": "user", "content": "second-user"},
    "P": {"role": "user", "content": [{"type": "text", "text": "user-in-parts"}]},
    "A": {"role": "assistant", "content": "an-answer"},
    "C": {"role": "assistant", "content": "", "tool_calls": [CALL]},
    "T": {"role": "tool", "tool_call_id": "call00000", "name": "f", "content": "a-result"},
}
ORDINARY = ("U", "P", "SU", "SUAV", "UCT", "SUCTAV")
AGENT_CHATS = ("UALV", "SUALV", "UV", "SUL", "UALP", "UP")


def serving(model):
    return llama_server(model, "-t", 1, "--no-warmup", "-np", 1)


def prompts(model, chats):
    with serving(model) as server:
        bodies = {chat: {"messages": [MESSAGES[key] for key in chat], "tools": TOOLS * ("C" in chat)} for chat in chats}
        return {chat: server.post("/apply-template", json=body).json().get("prompt") for chat, body in bodies.items()}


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


def test_lenient_for_every_public_template_that_needs_it(bench, corpus):
    folders = corpus / "templates", llama_cpp_sources() / "models" / "templates"
    templates = {path.read_text(encoding="utf-8"): path.stem for folder in folders for path in folder.glob("*.jinja")}
    cured, incurable, too_new = [], [], []
    for template, name in templates.items():
        model = bench.file(runnable(healthy_chat(template=template)))
        repair = endmark.fix(model, lenient=True, output=model.with_suffix(".lenient"))
        left = [f for f in repair.after.findings if f.rule in ("template-refuses", "template-drops") and f.cure]
        incurable += [name] if left else []
        if read_values(repair.output)["tokenizer.chat_template"][1] == template:
            continue
        if not starts(model):
            too_new.append(name)
            continue
        before, after = prompts(model, ORDINARY), prompts(repair.output, ORDINARY + AGENT_CHATS)
        assert {chat: after[chat] for chat in ORDINARY} == before, name
        for chat in AGENT_CHATS:
            texts = [MESSAGES[key]["content"] if key != "P" else "user-in-parts" for key in chat]
            assert [text for text in texts if text not in (after[chat] or "")] == [], (name, chat)
        cured.append(name)
    print(f"{len(templates)} templates; cured: {cured}; b9222 cannot run {too_new}")
    # TranslateGemma takes exactly one text to translate.
    assert (len(cured) >= 19, incurable, too_new) == (True, ["google-translategemma-4b-it"], [])


def test_serve_takes_a_template_and_makes_it_lenient(tmp_path):
    (template := tmp_path / "strict.jinja").write_text(REFUSES_LATE_SYSTEM.replace("<|im_end|>", END))
    chat = {"messages": [MESSAGES[key] for key in "UALV"], "temperature": 0, "max_tokens": 20}
    with endmark_server(scripted(), "-c", 256, "--template", template) as server:
        assert server.post("/v1/chat/completions", json=chat).status_code != 200
    with endmark_server(scripted(), "-c", 256, "--template", template, "--lenient") as server:
        assert "late-system" in server.post("/apply-template", json=chat).json()["prompt"]
        assert server.post("/v1/chat/completions", json=chat).json()["choices"][0]["finish_reason"] == "stop"
