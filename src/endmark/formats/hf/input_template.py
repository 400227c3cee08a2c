"""The chat template that sentence-transformers applies to the inputs of some embedders and rerankers.

A template is untrusted code, so it is rendered only at startup, with placeholders, in a process with time and memory
limits. The text around the placeholders is kept, and each request fills in its own texts.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from endmark.errors import SourceError
from endmark.formats.hf.serving_settings import Settings
from endmark.formats.template.process import run_worker
from endmark.text import excerpt

_PLACEHOLDER = "Endmark0{}0Text"
_PLACEHOLDER_PATTERN = re.compile(_PLACEHOLDER.format("([a-z]+)"))
# Filling in these samples must give what the template renders. The long one reveals truncation and escaping.
_SAMPLES = ("{}?", ' \n{} <b> & "Été" 字\\\n\n  ' + "And so on, " * 2000 + "\n ")
_TRIMS: tuple[Callable[[str], str], ...] = (str, str.strip, str.lstrip, str.rstrip)
# sentence-transformers looks for these to tell whether a template wants `content` as a list of parts.
_CONTENT_PARTS_HINTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


class InputShape(NamedTuple):
    """The messages that one kind of input, such as a query, is turned into."""

    roles: tuple[str, ...]
    """The roles of the messages whose text comes from the request."""
    prompt: str = ""
    """The text of a system message before them."""
    task: str | None = None


@dataclass(frozen=True)
class RenderedTemplate:
    """A rendered chat template, with a slot for the text of each role."""

    parts: tuple[str, ...]
    """The template's own text at even indexes, and at odd indexes the role whose text goes there."""
    trims: Mapping[str, Callable[[str], str]]
    restores_suffix: bool
    """`restore_suffix`: whether a truncated input keeps the tokens with which the template ends."""

    def filled(self, texts: Mapping[str, str]) -> str:
        return "".join(self.trims[part](texts[part]) if at % 2 else part for at, part in enumerate(self.parts))


class MessageTemplate:
    def __init__(self, settings: Settings) -> None:
        self._source = source = settings.source
        options = settings.module_config["processing_kwargs"]["chat_template"]
        chosen = options["chat_template"].get(str, "")
        self._text = source.templates.get(chosen or "default", chosen)
        if not self._text:
            raise SourceError(f"{source.name}: its inputs go through a chat template, and it has none")
        self._keeps_tail = options["restore_suffix"].get(bool, True)
        form = settings.module_config["modality_config"]["message"]["format"].get(str, "auto")
        self._takes_parts = form == "structured" or (
            form == "auto" and any(s in self._text for s in _CONTENT_PARTS_HINTS)
        )
        tokens = {f"{role}_token": named.text for role, named in source.tokens.named.items() if named.text}
        usual = {"add_generation_prompt": False, "tools": None, "documents": None}
        self._variables = tokens | usual | options.get(dict, {})
        if "strftime_now" in self._text and "date_string" not in self._variables:
            raise self._unusable("writes the date, so a text's result would change from day to day")

    def frames(self, shapes: Sequence[InputShape]) -> dict[InputShape, RenderedTemplate]:
        """Render the template for each shape. Raises SourceError if it changes a text other than by trimming it."""
        cases = [(shape, sample) for shape in shapes for sample in (_PLACEHOLDER, *_SAMPLES)]
        outputs = dict(zip(cases, self._rendered([self._context(*case) for case in cases]), strict=True))
        return {shape: self._frame(shape, outputs) for shape in shapes}

    def _frame(self, shape: InputShape, outputs: Mapping[tuple[InputShape, str], str]) -> RenderedTemplate:
        parts = tuple(_PLACEHOLDER_PATTERN.split(outputs[shape, _PLACEHOLDER]))
        if set(parts[1::2]) != set(shape.roles):
            raise self._unusable(f"leaves out or rewrites the text of a message of {' or '.join(shape.roles)}")
        for trims in product(_TRIMS, repeat=len(shape.roles)):
            frame = RenderedTemplate(parts, dict(zip(shape.roles, trims, strict=True)), self._keeps_tail)
            if all(frame.filled(_texts(shape, sample)) == outputs[shape, sample] for sample in _SAMPLES):
                return frame
        raise self._unusable("changes a text in other ways than by trimming it")

    def _context(self, shape: InputShape, sample: str) -> dict[str, Any]:
        texts = ({"system": shape.prompt} if shape.prompt else {}) | _texts(shape, sample)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}
            for role, text in texts.items()
        ]
        return ({"task": shape.task} if shape.task else {}) | self._variables | {"messages": messages}

    def _rendered(self, contexts: list[dict[str, Any]]) -> list[str]:
        chats = [{"name": "", "uses_tools": False, "contexts": [context], "expected_texts": []} for context in contexts]
        printed, failure = run_worker({"template": self._text, "chats": chats, "last_basic_chat": None, "probes": []})
        results = [json.loads(line) for line in printed.split(b"\n")[:-1]]
        failures = (result.get("refusal", result.get("broken")) for result in results if "text" not in result)
        if (failure := next(failures, failure)) is not None:
            raise self._unusable(f"cannot be rendered: {excerpt(failure, 300)}")
        return [result["text"] for result in results]

    def _unusable(self, cause: str) -> SourceError:
        return SourceError(f"{self._source.name}: the chat template for its inputs {cause}")


def _texts(shape: InputShape, sample: str) -> dict[str, str]:
    return {role: sample.format(role) for role in shape.roles}
