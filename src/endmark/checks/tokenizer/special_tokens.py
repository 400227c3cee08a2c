"""The types of the chat template's markers."""

from collections.abc import Iterator

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import Fault, Rule, warning
from endmark.contract.compare import Differences
from endmark.contract.vocabulary import TokenType
from endmark.engines.profile import View
from endmark.formats.gguf.edits import make_control

MARKER_TYPE = Rule("""marker-type: A turn marker has the wrong token type.
    A NORMAL marker is split into pieces in the prompt; the repair makes it CONTROL. Tags such as `<think>` and
    `<tool_call>` are never retyped, because parsers must see them. A USER_DEFINED closer is a warning.""")


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    vocabulary, closer = model.vocabulary, model.turns.answer
    if split := differences.tokens("tokenizer.markers"):
        summary = "turn markers will be split into pieces, and the model will not know them"
        evidence = f"the chat template writes {vocabulary.describe_all(split)}, typed NORMAL and not CONTROL"
        normal = [token for token in model.needed.markers if vocabulary.type(token) == TokenType.NORMAL]
        yield Fault(MARKER_TYPE, summary, evidence, (make_control(model.metadata, normal),))
    is_printed = closer and vocabulary.type(closer.token) == TokenType.USER_DEFINED
    if closer and is_printed and view.llama_vocab and closer.token not in view.llama_vocab.by_name:
        evidence = f"{vocabulary.describe(closer.token)} ends each answer but is USER_DEFINED, not CONTROL"
        cure = "a parser may need to see it, so it keeps its type; add its text to the request's stop strings"
        yield warning(MARKER_TYPE, "the end marker's text may show at the end of replies", evidence, cure, closer.token)
