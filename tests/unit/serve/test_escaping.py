"""What a model copies of escaped special-token text comes back as the client wrote it."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endmark.backends.errors import RequestError
from endmark.contract.vocabulary import Vocabulary
from endmark.serve.escaping import Escape, Unescaper
from endmark.serve.generate.pass_through import PassThroughRequest
from endmark.serve.generate.plan import PassThrough
from endmark.serve.special_tokens import SpecialTokens

TOKENS = ("<f>", "[INST]")
SPECIAL_TOKENS = SpecialTokens(Vocabulary([token.encode() for token in TOKENS], []), range(len(TOKENS)))
ESCAPE = Escape("\u200b", TOKENS)
PIECES = [*TOKENS, "<", "f>", "[", "\u200b", "\u2060", "\\", "u200b", "u20", "a"]


def unescaped(escape, text, size):
    unescaper = Unescaper(escape)
    return "".join(unescaper.feed(text[at : at + size]) for at in range(0, len(text), size)) + unescaper.flush()


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.integers(1, 40))
def test_a_copy_is_what_the_client_wrote(written, size):
    escape = Escape.unused_in([written], TOKENS)
    copy = SPECIAL_TOKENS.escape_text(written, escape.character)
    assert not SPECIAL_TOKENS.occur_in(copy)
    assert unescaped(escape, copy, size) == written
    for spelled in json.dumps(copy), json.dumps(copy, ensure_ascii=False):
        assert json.loads(unescaped(escape, spelled, size)) == written


@pytest.mark.parametrize("size", [1, 3, 99])
@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        (r'"\u003c\u200Bf>"', r'"\u003cf>"'),
        (r'{"code": "a = \"<\\u200bf>\""}', r'{"code": "a = \"<f>\""}'),
        ("<\u200bother>", "<other>"),
        ("ខ្មែរ\u200bខ្មែរ \\u200b <\\u20", "ខ្មែរ\u200bខ្មែរ \\u200b <\\u20"),
    ],
)
def test_other_spellings_and_the_models_own_characters(answer, shown, size):
    assert unescaped(ESCAPE, answer, size) == shown


def test_a_request_that_uses_every_escape_character_is_refused():
    with pytest.raises(RequestError, match="cannot be escaped"):
        Escape.unused_in([f"<{chr(code)}" for code in (*range(0x2000, 0x2070), 0xFEFF)], TOKENS)


def test_each_answer_and_each_call_is_unescaped_by_itself():
    relay = PassThroughRequest(
        SimpleNamespace(engine=None, name="m", prints_special=False), "", PassThrough({}, ESCAPE)
    )

    def through(index, finish_reason=None, **delta):
        chunk = {"choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}]}
        return relay._postprocess(chunk)["choices"][0]["delta"]

    def call(index, arguments):
        return [{"index": index, "function": {"arguments": arguments}}]

    assert through(0, reasoning="<") == {"reasoning": "<"}
    assert through(1, reasoning="\u200b") == {"reasoning": "\u200b"}
    assert through(0, reasoning="\u200bf>", content="<\\") == {"reasoning": "f>", "content": "<"}
    assert through(0, tool_calls=call(0, "<\\u2")) == {"tool_calls": call(0, "<")}
    assert through(0, "length") == {"content": "\\", "tool_calls": call(0, "\\u2")}
