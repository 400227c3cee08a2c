"""The chat template in which sentence-transformers wraps a source's inputs.

A template is untrusted code, so it runs only at start, in the bounded worker. What it writes around the texts is kept
as a frame, which a request then fills in.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from endmark.errors import SourceError
from endmark.formats.hf.settings import Settings
from endmark.formats.template.process import run_worker
from endmark.text import excerpt

_STAND_IN = "Endmark0{}0Text"
_STAND_INS = re.compile(_STAND_IN.format("([a-z]+)"))
# A frame must give what the template does for these too. The long one shows a template that cuts or escapes.
_SAMPLES = ("{}?", ' \n{} <b> & "Été" 字\\\n\n  ' + "And so on, " * 2000 + "\n ")
_TRIMS: tuple[Callable[[str], str], ...] = (str, str.strip, str.lstrip, str.rstrip)
# By these sentence-transformers tells a template that wants a message's content as a list of parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


class Shape(NamedTuple):
    """One kind of input."""

    roles: tuple[str, ...]
    """Of the messages whose text comes with a request."""
    prompt: str = ""
    """The text of a system message before them."""
    task: str | None = None


@dataclass(frozen=True)
class Frame:
    parts: tuple[str, ...]
    """The template's own text, and at every odd place the role whose text goes there."""
    trims: Mapping[str, Callable[[str], str]]
    keeps_tail: bool
    """Whether an input that is cut still ends as the template does."""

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
        self._takes_parts = form == "structured" or (form == "auto" and any(s in self._text for s in _SIGNS_OF_PARTS))
        tokens = {f"{role}_token": named.text for role, named in source.tokens.named.items() if named.text}
        usual = {"add_generation_prompt": False, "tools": None, "documents": None}
        self._variables = tokens | usual | options.get(dict, {})
        if "strftime_now" in self._text and "date_string" not in self._variables:
            raise self._unusable("writes the date, so a text's result would change from day to day")

    def frames(self, shapes: Sequence[Shape]) -> dict[Shape, Frame]:
        """Raises a SourceError unless the template does no more with each text than trim it and put it in."""
        cases = [(shape, sample) for shape in shapes for sample in (_STAND_IN, *_SAMPLES)]
        outputs = dict(zip(cases, self._rendered([self._context(*case) for case in cases]), strict=True))
        return {shape: self._frame(shape, outputs) for shape in shapes}

    def _frame(self, shape: Shape, outputs: Mapping[tuple[Shape, str], str]) -> Frame:
        parts = tuple(_STAND_INS.split(outputs[shape, _STAND_IN]))
        if set(parts[1::2]) != set(shape.roles):
            raise self._unusable(f"leaves out or rewrites the text of a message of {' or '.join(shape.roles)}")
        for trims in product(_TRIMS, repeat=len(shape.roles)):
            frame = Frame(parts, dict(zip(shape.roles, trims, strict=True)), self._keeps_tail)
            if all(frame.filled(_texts(shape, sample)) == outputs[shape, sample] for sample in _SAMPLES):
                return frame
        raise self._unusable("does more with a text than trim it and put it in")

    def _context(self, shape: Shape, sample: str) -> dict[str, Any]:
        texts = ({"system": shape.prompt} if shape.prompt else {}) | _texts(shape, sample)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}
            for role, text in texts.items()
        ]
        return ({"task": shape.task} if shape.task else {}) | self._variables | {"messages": messages}

    def _rendered(self, contexts: list[dict[str, Any]]) -> list[str]:
        chats = [{"name": "", "uses_tools": False, "contexts": [context], "markers": []} for context in contexts]
        printed, failure = run_worker({"template": self._text, "chats": chats, "last_basic_chat": None, "probes": []})
        results = [json.loads(line) for line in printed.split(b"\n")[:-1]]
        failures = (result.get("refusal", result.get("broken")) for result in results if "text" not in result)
        if (failure := next(failures, failure)) is not None:
            raise self._unusable(f"cannot be rendered: {excerpt(failure, 300)}")
        return [result["text"] for result in results]

    def _unusable(self, cause: str) -> SourceError:
        return SourceError(f"{self._source.name}: the chat template that wraps its inputs {cause}")


def _texts(shape: Shape, sample: str) -> dict[str, str]:
    return {role: sample.format(role) for role in shape.roles}
