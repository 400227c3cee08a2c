"""Chats as agents send them, by one letter for each message, and the public templates to try them on."""

from support.real_models import llama_cpp_sources

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "the_tool", "description": "F.", "parameters": _PARAMETERS}}]


def _call(arguments, content=""):
    call = {"id": "call00000", "type": "function", "function": {"name": "the_tool", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


_RESULT = {"role": "tool", "tool_call_id": "call00000", "name": "the_tool"}
MESSAGES = {
    "S": {"role": "system", "content": "first-system"},
    "L": {"role": "system", "content": "late-system"},
    "D": {"role": "developer", "content": "a-developer"},
    "U": {"role": "user", "content": "first-user"},
    "V": {"role": "user", "content": "second-user"},
    "A": {"role": "assistant", "content": "an-answer"},
    "C": _call('{"a": "an-argument"}'),
    "O": _call({"a": "an-argument"}),
    "N": _call('{"a": "an-argument"}', None),
    "T": _RESULT | {"content": "a-result"},
    # In text parts.
    "s": {"role": "system", "content": _parts("first-system", "second-part")},
    "u": {"role": "user", "content": _parts("user-in-parts", "second-part")},
    "a": {"role": "assistant", "content": _parts("an-answer", "second-part")},
    "t": _RESULT | {"content": _parts("a-result", "second-part")},
    "I": {"role": "user", "content": [{"type": "image"}, *_parts("beside-a-picture")]},
}
_ORDERS = {"UALV": "UAV", "UV": "U", "UALu": "UAV", "Uu": "U", "SUALV": "SUAV", "SUL": "SU", "SDU": "SU"}
SHAPES = {"DU": "U", "sU": "SU", "u": "U", "UaV": "UAV", "UCt": "UCT", "UNT": "UCT"}
AGENT_CHATS = _ORDERS | SHAPES
"""Each with a plain chat. A template that cannot render that need not render this."""


def request(chat):
    return {"messages": [MESSAGES[key] for key in chat]} | ({"tools": TOOLS} if {*chat} & {*"CON"} else {})


def is_intact(chat, prompt):
    """Whether every text is in the prompt, and none as a Python repr."""
    contents = [MESSAGES[key]["content"] or "an-argument" for key in chat]
    texts = [
        each if isinstance(each, str) else each["text"]
        for it in contents
        for each in ([it] if isinstance(it, str) else it)
    ]
    return all(text in (prompt or "") for text in texts) and "'type': 'text'" not in prompt


def public_templates(corpus):
    """Those of the corpus, or with None llama.cpp's larger collection."""
    folder = corpus / "templates" if corpus else llama_cpp_sources() / "models" / "templates"
    return {
        path.stem: path.read_text(encoding="utf-8")
        for path in sorted(folder.glob("*.jinja"))
        if "-tts" not in path.stem
    }
