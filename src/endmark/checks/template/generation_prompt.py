"""A generation prompt that differs from what the same template writes before an answer in training."""

from collections.abc import Iterator

from endmark.checks.findings import Problem, Rule, warning
from endmark.checks.stop.scanning import text_between
from endmark.contract.vocabulary import SPECIAL_TOKEN_SHAPE
from endmark.formats.template.probes import ANSWER, QUESTION, THOUGHT, Rendering
from endmark.models.special_tokens import occurs_inside_an_answer, opens_or_closes_reasoning
from endmark.text import common_start, excerpt

TEMPLATE_PROMPT_DIFFERS = Rule("""template-prompt-differs: The generation prompt is no prefix of a rendered answer.
    A fine-tune learns to answer after one text, and is prompted with another. It is no finding where the prompt only
    opens or closes the reasoning, as that of a reasoning model does on purpose. This is a warning.""")
_CONTEXT = 24


def prompt_differs(rendering: Rendering) -> Iterator[Problem]:
    outputs = rendering.outputs
    prompt = text_between(outputs.get("prompt", ""), QUESTION)
    before_answer = [text_between(outputs.get(probe, ""), QUESTION, ANSWER) for probe in ("answer", "dialogue")]
    trained = [text for text in (*before_answer, text_between(outputs.get("reasoning", ""), QUESTION, THOUGHT)) if text]
    # A space at the end of a prompt becomes part of the answer's first token.
    if not trained or any(text.startswith(prompt.rstrip(" ")) for text in trained):
        return
    shared = max(len(common_start(prompt, text)) for text in trained)
    # A judge's template quotes the whole chat and always asks for a verdict. Some put an instruction before the header.
    ends_alike = any(text[shared:].strip(" \n:") and prompt.endswith(text[shared:]) for text in trained)
    if ends_alike or outputs.get("answer", "").endswith(prompt[shared:]) or opens_or_closes_reasoning(prompt[shared:]):
        return
    tags = (tag for tag in SPECIAL_TOKEN_SHAPE.finditer(prompt) if occurs_inside_an_answer(tag[0]))
    if any(tag.end() > shared and not prompt[shared : tag.start()].strip() for tag in tags):
        return
    start = max(0, shared - _CONTEXT)
    evidence = f'the prompt ends "{excerpt(prompt[start:])}", but an answer follows "{excerpt(trained[0][start:])}"'
    advice = "make the chat template write the same text in both places"
    yield warning(TEMPLATE_PROMPT_DIFFERS, "the model will be prompted otherwise than it is trained", evidence, advice)
