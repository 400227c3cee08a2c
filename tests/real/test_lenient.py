"""The findings about agents' messages, and `--lenient`, against real transformers and real llama-server."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import endmark
from endmark.formats.template import shapes
from support.agent_chats import AGENT_CHATS, TOOLS, is_intact, public_templates, request
from support.engines import llama_server, newest_llama_server
from support.headers import healthy_chat, read_values
from support.runnable import runnable

PLAIN = ("U", "SU", "UAV", "SUAV", "UCT", "SUCTAV")
SHAPE_OF = {"DU": shapes.DEVELOPER, "sU": shapes.SYSTEM_PARTS, "u": shapes.USER_PARTS, "UaV": shapes.ANSWER_PARTS}
SHAPE_OF |= {"UCt": shapes.TOOL_PARTS}


class Repaired:
    def __init__(self, bench, template, engine="transformers"):
        self.model = bench.file(runnable(healthy_chat(template=template)))
        repair = endmark.fix(self.model, lenient=True, engines=[engine], output=self.model.with_suffix(".lenient"))
        self.output, self.template = repair.output, read_values(repair.output)["tokenizer.chat_template"][1]
        self.before, self.after = (
            [each for each in report.findings if each.rule in ("template-refuses", "template-drops")]
            for report in (repair.before, repair.after)
        )

    def reported(self, engine):
        found = "".join(each.evidence for each in self.before if engine in each.engines)
        return {chat for chat, shape in SHAPE_OF.items() if shape in found}


def lost(prompts):
    return {
        chat
        for chat, plain in AGENT_CHATS.items()
        if is_intact(plain, prompts[plain]) and not is_intact(chat, prompts[chat])
    }


def in_transformers(template, chat):
    """With tools in every chat, as the templates for tool use need them."""
    try:
        variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "date_string": "today"}
        return render_jinja_template([request(chat)["messages"]], TOOLS, None, template, **variables)[0][0]
    except Exception:
        return None


def test_in_transformers(bench, corpus):
    counts = dict.fromkeys(("templates", "repaired"), 0)
    for name, template in (public_templates(None) | public_templates(corpus)).items():
        if not is_intact("U", in_transformers(template, "U")):
            continue  # It needs variables of its own, or what transformers' sandbox forbids.
        model = Repaired(bench, template)
        before, after = (
            {chat: in_transformers(each, chat) for chat in (*PLAIN, *AGENT_CHATS, "UOT", "I")}
            for each in (template, model.template)
        )
        unchanged = [chat for chat in ("U", "SU", "UAV", "SUAV", "UOT", "I") if before[chat]]
        assert [after[chat] for chat in unchanged] == [before[chat] for chat in unchanged], name
        assert (model.after, lost(after)) == ([], set()), name
        assert lost(before) & SHAPE_OF.keys() <= model.reported("transformers"), name
        assert not any(is_intact(chat, before[chat]) for chat in model.reported("transformers")), name
        if is_intact("UOT", before["UOT"]) and "{'a'" not in before["UOT"]:
            # Some templates write a string of arguments as it is, and lay an object out in their own way.
            assert after["UNT"] is not None and (after["UCT"] == after["UOT"] or '{"a": "an-' in after["UCT"]), name
        counts = {"templates": counts["templates"] + 1, "repaired": counts["repaired"] + (model.template != template)}
    print(counts)
    assert counts["repaired"] >= 65


def b9222(model):
    return llama_server(model, "-t", 1, "--no-warmup", "-np", 1)


def in_llama_server(start, model):
    with start(model) as server:
        replies = {chat: server.post("/apply-template", json=request(chat)) for chat in (*PLAIN, *AGENT_CHATS)}
        return {chat: reply.json().get("prompt") for chat, reply in replies.items()}


@pytest.mark.parametrize(("start", "engine"), [(b9222, "llama.cpp@b9222"), (newest_llama_server, "llama.cpp")])
def test_in_llama_server(bench, corpus, start, engine):
    unreported = {}
    for name, template in public_templates(corpus).items():
        model = Repaired(bench, template, engine)
        before, after = (in_llama_server(start, each) for each in (model.model, model.output))
        assert [after[chat] for chat in PLAIN] == [before[chat] for chat in PLAIN], name
        # Gemma 2 has no system role. llama-server merges one system message into the user's, but not two.
        assert lost(after) == ({"SDU"} if "gemma-2" in name else set()), name
        really_lost, reported = lost(before) & SHAPE_OF.keys(), model.reported(engine)
        assert reported <= really_lost, name
        unreported |= {name: really_lost - reported} if really_lost - reported else {}
    print(unreported)
    # b9222 fails to find out what these two support, and then joins no text parts.
    assert all("functionary" in name and start is b9222 for name in unreported)
