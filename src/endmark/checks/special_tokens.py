"""Special tokens that an engine splits into several tokens, or prints in its replies."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.advice import Advice, Command
from endmark.checks.findings import Problem, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import Comparison
from endmark.contract.values import Edit
from endmark.contract.vocabulary import TokenType
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.text import excerpt

MARKER_TYPE = Rule("""marker-type: A special token of the chat template has the wrong token type.
    A role header or end-of-turn token of type NORMAL is split into several tokens in the prompt. The repair makes it
    CONTROL. Tags such as `<think>` and `<tool_call>` are never retyped, because parsers must see them. An end-of-turn
    token of type USER_DEFINED is a warning.""")
TOKENIZER_MARKERS = Rule("""tokenizer-markers: transformers splits some of a GGUF's special tokens into several tokens.
    In a byte-level vocabulary, it leaves out the special tokens that have characters such as `｜`. This is a warning.
    `export` and `for_transformers` keep them whole.""")


def needed(model: ResolvedModel) -> dict[str, object]:
    return {"special_tokens": model.turns.delimiters}


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    vocabulary = model.vocabulary
    if split := comparison.tokens("special_tokens", "split"):
        summary = "the chat template's special tokens will each be split into several tokens"
        evidence = f"the chat template writes {vocabulary.describe_all(split)}, typed NORMAL and not CONTROL"
        yield Problem(MARKER_TYPE, summary, evidence, edit=Edit("special_tokens", model.needed.turn_tokens))
    if lost := comparison.tokens("special_tokens", "lost"):
        first = excerpt(vocabulary.text(lost[0]))
        evidence = (
            f'{comparison.engine} leaves out {vocabulary.describe_all(lost)}, so it takes "{first}" as plain text'
        )
        advice = Advice("use endmark.for_transformers(), or ", Command("export"))
        problem = warning(TOKENIZER_MARKERS, "special tokens will each be split into several tokens", evidence, advice)
        yield replace(problem, only_if_chosen=True)


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    end = model.turns.answer
    if end and model.vocabulary.type(end.token) == TokenType.USER_DEFINED and end.token not in vocab.by_name:
        evidence = f"{model.vocabulary.describe(end.token)} ends each answer but is USER_DEFINED, not CONTROL"
        advice = "a parser may need to see it, so it keeps its type; add its text to the request's stop strings"
        yield warning(MARKER_TYPE, "the end-of-turn token may show at the end of replies", evidence, advice, end.token)
