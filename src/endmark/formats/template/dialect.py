"""Notes which parts of Jinja a template uses, so that a smaller Jinja can be held to them.

It runs in the worker, and like it imports nothing from endmark.
"""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Impossible
from jinja2.runtime import LoopContext
from jinja2.sandbox import SandboxedEnvironment

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_COMMON_ESCAPES = "ntrbfv\\'\""
_PLUS, _NOT_DECIMAL = re.compile(r"\+"), re.compile(r"[^\d.]")
# By the kind of token, the spellings that not every Jinja has.
_RARE = {
    "operator": re.compile(r"\*\*|//"),
    "integer": _NOT_DECIMAL,
    "float": _NOT_DECIMAL,
    "block_begin": _PLUS,
    "block_end": _PLUS,
}


class _GenerationTag(Extension):
    """transformers marks the assistant's text with this tag for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Recording(dict[str, Any]):
    """Filters or tests that note their use. One that is unknown fails only when it is reached, as in llama.cpp."""

    def __init__(self, known: dict[str, Any], kind: str, note: Callable[[str, str], None]) -> None:
        super().__init__(known)
        self._kind, self._note = kind, note

    def __missing__(self, name: str) -> Callable[..., Any]:
        def unknown(*_: Any, **__: Any) -> Any:
            raise NotImplementedError(f"it needs an engine's own {self._kind}, {name}")

        return unknown

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function = super().__getitem__(name)

        @wraps(function)
        def noted(*arguments: Any, **options: Any) -> Any:
            self._note(self._kind, name)
            return function(*arguments, **options)

        return noted

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


class NotingEnvironment(SandboxedEnvironment):
    """Not the immutable sandbox: llama.cpp lets a template append to its own lists, and some do."""

    intercepted_binops = frozenset("%")

    def __init__(self, filters: dict[str, Any], **options: Any) -> None:
        super().__init__(extensions=[loopcontrols, _GenerationTag], **options)
        self.reached: set[tuple[str, str]] = set()
        self.spelled: set[tuple[str, str]] = set()
        self._is_compiling = False
        self.filters = _Recording(self.filters | filters, "filter", self._note)
        self.tests = _Recording(self.tests, "test", self._note)

    def compiled(self, text: str) -> Any:
        self._is_compiling = True
        template = self.from_string(text)
        self._is_compiling = False
        self._note_syntax(text)
        return template

    def _note(self, kind: str, name: str) -> None:
        if self._is_compiling:
            raise Impossible  # Jinja would work out a constant now, though its branch may never be taken.
        self.reached.add((kind, name))

    def _note_syntax(self, template: str) -> None:
        previous = ""
        for _, kind, text in self.lex(template):
            if kind == "raw_begin" or (previous == "block_begin" and kind == "name" and not text.startswith("end")):
                self.spelled.add(("statement", "raw" if kind == "raw_begin" else text))
            elif kind == "string" and "\\" in text:
                self.spelled.update(("syntax", f"\\{c}") for c in _ESCAPE.findall(text) if c not in _COMMON_ESCAPES)
            elif kind in _RARE and _RARE[kind].search(text):
                self.spelled.add(("syntax", text.strip()))
            previous = previous if kind == "whitespace" else kind

    def call(__self, __context: Any, __obj: Any, *arguments: Any, **options: Any) -> Any:
        owner = getattr(__obj, "__self__", None)
        name = __obj.__name__ if isinstance(__obj, type) or isinstance(owner, str | list | dict | LoopContext) else ""
        if name and owner is None:
            __self.reached.add(("function", name.lower()))
        elif name:
            # llama.cpp has these two names, but not in this use.
            is_partial = isinstance(owner, str) and (name == "join" or (name == "replace" and len(arguments) > 2))
            __self.reached.add(("method", f"{name} of a string, used so" if is_partial else name))
        return super().call(__context, __obj, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str):
            self.reached.add(("syntax", "% on a string"))
        return super().call_binop(context, operator, left, right)
