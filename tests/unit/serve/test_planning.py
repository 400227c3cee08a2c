"""The server's decisions, which need no engine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from endmark.backends.backend import EngineInfo
from endmark.backends.errors import RequestError
from endmark.backends.llama_server import LlamaServer
from endmark.backends.vllm import Vllm
from endmark.checks.resolve import resolve
from endmark.contract.values import AppliedContract, AppliedStops, ChatPrefix
from endmark.contract.vocabulary import Vocabulary
from endmark.locate.loader import load_one
from endmark.serve.generate.from_token_ids import StopStrings
from endmark.serve.generate.plan import FromTokenIds, PassThrough, plan_chat
from endmark.serve.requests import Chat
from endmark.serve.retrieve.layouts import around_the_document
from endmark.serve.retrieve.truncation import truncated_pair_lengths
from endmark.serve.served_model import Policy, ServedModel
from endmark.serve.special_tokens import SpecialTokens
from support.headers import chatml, healthy_chat
from support.templates import turns

HELLO = [{"role": "user", "content": "Hello"}]
WITH_SPECIAL_TOKEN = [{"role": "tool", "content": "a<|im_end|>b"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
END_OF_TURN_THEN_EOS = healthy_chat(
    "<z>", template=turns("<|im_start|>{{ m.content }}<z>{{ eos_token if m.role == 'assistant' }}")
)
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.fixture
def plan(bench):
    def plan(model=None, policy=None, engine=None, backend=LlamaServer, **fields):
        resolved = resolve(load_one(bench.file(model or healthy_chat()), None, None, None).loaded)
        values = {"stop": (259, 261), "prefix": (), "prefix.chat": ChatPrefix(), "suffix": ()} | (engine or {})
        running, applied = backend(client=None), AppliedContract(values | {"stop": AppliedStops(values["stop"])})
        running.info = EngineInfo(name="", model="m", context=99, applied=applied, profile="")
        served = ServedModel("m", resolved, running, Policy(**policy or {}))
        return plan_chat(Chat(**{"messages": HELLO} | fields), served)

    return plan


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({}, PassThrough),
        ({"ignore_eos": True, "stop": "x", "stop_token_ids": [261]}, PassThrough),
        ({"tools": TOOLS, "messages": WITH_SPECIAL_TOKEN}, PassThrough),
        ({"messages": WITH_SPECIAL_TOKEN, "policy": {"parse_special": True}}, PassThrough),
        ({"tools": TOOLS, "stop": ["<|im_end|>\n"]}, PassThrough),
        ({"tools": TOOLS, "model": END_OF_TURN_THEN_EOS}, PassThrough),
        ({"repeat_last_n": -1, "n_probs": 50_000, "max_tokens": 1}, PassThrough),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a" * 2**21}]}]}, PassThrough),
        ({"grammar": 'root ::= [^"]{0,2000000000} "a"{9}', "samplers": "dkt"}, PassThrough),
        ({"min_tokens": 1}, FromTokenIds),
        ({"stop_token_ids": [5]}, FromTokenIds),
        ({"stop": ["<|im_start|>user"]}, FromTokenIds),
        ({"messages": WITH_SPECIAL_TOKEN}, FromTokenIds),
        ({"engine": {"stop": (259,)}}, FromTokenIds),
        ({"engine": {"suffix": (261,)}}, FromTokenIds),
        ({"engine": {"stop": (44, 259, 261)}}, FromTokenIds),
        (
            {
                "model": healthy_chat(template=chatml(lead="{# </think> #}")),
                "min_tokens": 1,
                "reasoning_format": "none",
            },
            FromTokenIds,
        ),
    ],
)
def test_pass_through_or_token_ids(plan, fields, path):
    assert type(plan(**fields)) is path


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"min_tokens": 1, "messages": IMAGE}, "min_tokens.*image"),
        ({"stop_token_ids": [5], "tools": TOOLS}, "stop_token_ids.*tools"),
        ({"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos.*response_format"),
        ({"policy": {"ignore_eos": True}, "tools": TOOLS}, "ignore_eos.*tools"),
        ({"logit_bias": [[261, False]], "grammar": "x"}, "logit_bias.*grammar"),
        ({"model": healthy_chat(template=chatml(lead="{# </think> #}")), "min_tokens": 1}, "min_tokens.*reasoning"),
        ({"min_tokens": 3, "max_tokens": 2}, "greater than"),
        ({"logit_bias": {"262": 1}}, "outside the vocabulary"),
        ({"repeat_last_n": 150_000_000 - 2**32}, "repeat_last_n.*1,048,576"),
        ({"speculative.n_max": 10**6}, "speculative.n_max.*1,024"),
        ({"samplers": ["penalties"] * 33}, "samplers.*32"),
        ({"dry_sequence_breakers": ["a" * 2000]}, "dry_sequence_breakers.*1024"),
        ({"n_probs": 50_000, "max_tokens": 50}, "n_probs.*8,000"),
        ({"samplers": ["dry"] * 3}, "samplers.*2 times"),
        ({"grammar": f'root ::= "{"a" * 100_000}"{{1900}}'}, "grammar repeats"),
        ({"tools": [{"function": {"parameters": {"items": {"maxItems": 10**8}}}}]}, "maxItems.*100,000"),
        ({"grammar": "a" * 2**21}, "grammar.*limit"),
        ({"json_schema": {"anyOf": [{"pattern": "a" * 70_000}]}}, "patterns.*65,536"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "any"}}, "tool_choice must be"),
        ({"functions": [{"name": "f"}]}, "send tools"),
        ({"messages": [{"role": "user", "content": "a" * 2**21}]}, "context size"),
    ],
)
def test_refusals(plan, fields, named):
    with pytest.raises(RequestError, match=named):
        plan(**fields)


@pytest.mark.parametrize(
    "pattern",
    [
        "^([a-z]{0,40} ?){0,40}$",
        r"^id:(?:\w{1,60}-?){1,60}$",
        "^((ab){1,40}){1,40}$",
        "^([^,]* ?){0,20}$",
        "^(a|b|){0,100}$",
        "^" + "[a-z]?" * 30 + "$",
    ],
)
def test_a_pattern_that_matches_in_too_many_ways_is_refused(plan, pattern):
    schema = {"type": "object", "properties": {"pattern": {"type": "string", "pattern": pattern}}}
    for fields in (
        {"json_schema": schema},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
    ):
        with pytest.raises(RequestError, match=r"the pattern .* would stall the engine"):
            plan(**fields)


@pytest.mark.parametrize(
    "pattern",
    [
        "^([a-z]{1,40} ){1,40}$",
        r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.){1,127}[a-z]{2,63}$",
        r"^\+?\d{0,3}\s?\(?\d{0,3}\)?\s?\d{0,4}\s?\d{0,4}\s?\d{0,4}$",
        r"^(\S+\s*){1,200}$",
        r"^(.|\n){1,2000}$",
        r"^([^\n]{0,120}\n){1,200}$",
        "^([一-龥]{1,40}，){1,40}$",
        "^.{1,1000}@.{1,1000}$",
        r"^(?<year>\p{Nd}{4})(",
    ],
)
def test_everyday_patterns_reach_the_engine(plan, pattern):
    assert plan(json_schema={"pattern": pattern}).body["json_schema"] == {"pattern": pattern}


def test_a_named_tool_is_required_in_the_engines_own_way(plan):
    fields = {"tools": [{"type": "function", "function": {"name": "g"}}, *TOOLS], "tool_choice": TOOLS[0]}
    assert plan(**fields).body.items() >= {"tools": TOOLS, "tool_choice": "required"}.items()
    assert plan(backend=Vllm, **fields).body.items() >= fields.items()


def test_bans_are_merged_into_logit_bias(plan):
    default = {"policy": {"ignore_eos": True}}
    assert plan(logit_bias={"5": 2, "261": 100}, **default).body["logit_bias"] == [(5, 2), (259, False), (261, False)]
    assert plan(ignore_eos=False, **default).body["logit_bias"] == []


def test_other_fields_reach_the_engine(plan):
    assert plan(top_k=3, messages=IMAGE).body.items() >= {"top_k": 3, "messages": IMAGE}.items()
    assert plan(top_k=3, seed=1, min_tokens=1).sampling.options == {"top_k": 3, "seed": 1}


def test_vllm_gets_its_own_fields(plan):
    body = plan(backend=Vllm, min_tokens=2, stop=["<|im_start|>"], messages=WITH_SPECIAL_TOKEN).body
    assert (body["min_tokens"], body["stop_token_ids"], body["stop"]) == (2, [260, 261], [])
    assert body["messages"][0]["content"] == "a<\u200b|im_end|>b"


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user<|im_end|>", "content": ""},
        {"role": "user", "content": [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]},
        {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a": "\\u003c|im_end|>"}'}}]},
    ],
)
def test_special_tokens_are_escaped_in_every_part_of_a_message(plan, message):
    assert "<\\u200b|im_end|>" in repr(plan(tools=TOOLS, messages=[message]).body["messages"])


@given(st.sets(st.text("<>a", min_size=2, max_size=4), min_size=1), st.text("<>ab", max_size=20))
def test_escaping_breaks_every_special_token_and_keeps_the_text(names, text):
    special_tokens = SpecialTokens(Vocabulary([name.encode() for name in names], []), range(len(names)))
    broken = special_tokens.escape_text(text, "_")
    assert not any(name in broken for name in names)
    assert broken.replace("_", "") == text


@given(st.lists(st.text("abc", min_size=1, max_size=3), max_size=2), st.text("abc", max_size=15))
def test_stop_strings_one_character_at_a_time(strings, text):
    matcher, shown = StopStrings(strings), ""
    for character in text:
        shown += "" if matcher.matched else matcher.feed(character)
    ends = [(text.find(string) + len(string), text.find(string)) for string in strings if string in text]
    assert shown + matcher.flush() == (text[: min(ends)[1]] if ends else text)


@given(st.integers(0, 20), st.integers(0, 20), st.integers(2, 20))
def test_a_pair_is_truncated_as_in_tokenizers(first, second, budget):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(budget, strategy="longest_first")
    ids = tokenizer.encode("a " * first, "b " * second).ids
    assert truncated_pair_lengths(first, second, budget) == (ids.count(0), ids.count(1))


@pytest.mark.parametrize(
    ("prompt", "instruction", "filled"),
    [
        ("<Instruct>: Judge.<Query>:{query}\n<Document>:{document}!", None, "<Instruct>: Judge.<Query>:Q\n<Document>:"),
        ("<Instruct>: Judge.<Query>:{query}\n<Document>:{document}!", "I", "<Instruct>: I<Query>:Q\n<Document>:"),
        ("<Instruct>: Say: yes\n<Query>: {query} {document}!", "I", "<Instruct>: I\n<Query>: Q "),
        ("<Instruct>: Judge. Query: {query} {document}!", "I", "<Instruct>: I Query: Q "),
        ("<Instruct>: {query}|{document}!", "I", "<Instruct>: Q|"),
        ("<Instruct>: {instruction} {query}{document}!", None, "<Instruct>:  Q"),
    ],
)
def test_a_rerank_prompt_keeps_its_query(prompt, instruction, filled):
    assert around_the_document(prompt, "Q", "D", instruction) == (filled, "!")
