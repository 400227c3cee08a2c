"""Records which Jinja features a chat template uses, to compare them with those that llama.cpp's Jinja supports.

It runs in the worker process, and like worker.py it imports nothing from endmark.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, wraps
from typing import Any

from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Lexer
from jinja2.nodes import Assign, Call, Const, Filter, For, Getattr, Getitem, Impossible, Macro, Name, Node, Slice
from jinja2.runtime import Context, LoopContext, Undefined
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import missing

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_COMMON_ESCAPES = "ntrbfv\\'\""
_PLUS, _NOT_DECIMAL = re.compile(r"\+"), re.compile(r"[^\d.]")
# For each kind of lexer token, the syntax that not every Jinja implementation supports.
_UNCOMMON_SYNTAX = {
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


class _RecordingTable(dict[str, Any]):
    """A table of filters or tests that records each use.

    As in llama.cpp, an unknown one fails only when it is called.
    """

    def __init__(self, known: dict[str, Any], kind: str, record: Callable[[str, str], None]) -> None:
        super().__init__(known)
        self._kind, self._record = kind, record
        self._recording = cache(self._recording_calls_of)  # Each rendering looks up every filter again.

    def __missing__(self, name: str) -> Callable[..., Any]:
        def unknown(*_: Any, **__: Any) -> Any:
            raise NotImplementedError(f"it needs an engine's own {self._kind}, {name}")

        return unknown

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._recording(name, super().__getitem__(name))

    def _recording_calls_of(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def recorded(*arguments: Any, **options: Any) -> Any:
            self._record(self._kind, name)
            return function(*arguments, **options)

        return recorded

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


class _RecordingLexer(Lexer):
    """Keeps the tokens of the last template, as lexing it again would add a tenth to the cost of all renderings."""

    def tokeniter(self, *arguments: Any, **options: Any) -> Iterator[tuple[int, str, str]]:
        self.tokens = list(super().tokeniter(*arguments, **options))
        return iter(self.tokens)


class _RecordingContext(Context):
    def resolve_or_missing(self, key: str) -> Any:
        if (value := super().resolve_or_missing(key)) is missing:
            self.environment.unset_variables.add(key)  # type: ignore[attr-defined]
        return value


def _spelled(node: Any) -> str:
    """`message.content` for `message['content'][1:] | list`, and empty for anything but a name or its attribute."""
    while isinstance(node, Filter) or (isinstance(node, Getitem) and isinstance(node.arg, Slice)):
        node = node.node
    if isinstance(node, Getattr | Getitem) and isinstance(node.node, Name):
        key = node.attr if isinstance(node, Getattr) else node.arg.value if isinstance(node.arg, Const) else ""
        return f"{node.node.name}.{key}"
    return node.name if isinstance(node, Name) else ""


def _content_loops(root: Node) -> Iterator[str]:
    """The loops over a message's content: directly, by a variable of that name, or by a macro's parameter."""
    nodes = list(root.find_all((For, Macro, Call, Assign)))
    loops = [node for node in nodes if isinstance(node, For)]
    chats = {"messages"}
    for assignment in (node for node in nodes if isinstance(node, Assign)):
        if _spelled(assignment.node) in chats and isinstance(assignment.target, Name):
            chats.add(assignment.target.name)
    contents = {f"{_spelled(loop.target)}.content" for loop in loops if _spelled(loop.iter) in chats}
    in_macros = set()
    for macro in (node for node in nodes if isinstance(node, Macro)):
        calls = (node for node in nodes if isinstance(node, Call) and _spelled(node.node) == macro.name)
        given = (pair for call in calls for pair in zip(macro.args, call.args, strict=False))
        parameters = {parameter.name for parameter, argument in given if _spelled(argument) in contents}
        for loop in macro.find_all(For):
            in_macros.add(id(loop))
            yield from parameters & {_spelled(loop.iter)}
    for loop in loops:
        if (iterated := _spelled(loop.iter)) in contents or (iterated == "content" and id(loop) not in in_macros):
            yield iterated


class RecordingEnvironment(SandboxedEnvironment):
    """A sandbox that records the features used. It is mutable, as llama.cpp lets a template append to its own lists."""

    intercepted_binops = frozenset("%")
    context_class = _RecordingContext

    def __init__(self, filters: dict[str, Any], **options: Any) -> None:
        super().__init__(extensions=[loopcontrols, _GenerationTag], **options)
        self.reached: set[tuple[str, str]] = set()
        self.syntax_used: set[tuple[str, str]] = set()
        self.content_loops: set[str] = set()
        self.unset_variables: set[str] = set()
        self._is_compiling = False
        self.filters = _RecordingTable(self.filters | filters, "filter", self._record)
        self.tests = _RecordingTable(self.tests, "test", self._record)

    @cached_property
    def lexer(self) -> _RecordingLexer:
        return _RecordingLexer(self)

    def compiled(self, text: str) -> Any:
        self.content_loops.update(_content_loops(root := self.parse(text)))
        self._is_compiling = True
        template = self.from_string(root)
        self._is_compiling = False
        self._record_syntax()
        return template

    @contextmanager
    def like_transformers(self) -> Iterator[None]:
        """Without a filter that reads JSON, and with an error for an attribute of an undefined value."""
        removed, lax = {name: self.filters.pop(name) for name in ("from_json", "fromjson")}, self.undefined
        self.undefined = Undefined
        try:
            yield
        finally:
            self.undefined = lax
            self.filters.update(removed)

    def _record(self, kind: str, name: str) -> None:
        if self._is_compiling:
            raise Impossible  # Prevent constant folding, which would record a branch that may never be taken.
        self.reached.add((kind, name))

    def _record_syntax(self) -> None:
        previous = ""
        for _, kind, text in self.lexer.tokens:
            if kind == "raw_begin" or (previous == "block_begin" and kind == "name" and not text.startswith("end")):
                self.syntax_used.add(("statement", "raw" if kind == "raw_begin" else text))
            elif kind == "string" and "\\" in text:
                self.syntax_used.update(("syntax", f"\\{c}") for c in _ESCAPE.findall(text) if c not in _COMMON_ESCAPES)
            elif kind in _UNCOMMON_SYNTAX and _UNCOMMON_SYNTAX[kind].search(text):
                self.syntax_used.add(("syntax", text.strip()))
            previous = previous if kind == "whitespace" else kind

    def call(__self, __context: Any, __obj: Any, *arguments: Any, **options: Any) -> Any:
        owner = getattr(__obj, "__self__", None)
        name = __obj.__name__ if isinstance(__obj, type) or isinstance(owner, str | list | dict | LoopContext) else ""
        if name and owner is None:
            __self.reached.add(("function", name.lower()))
        elif name:
            # llama.cpp has `join` and `replace`, but not `str.join`, nor `str.replace` with a count.
            is_partial = isinstance(owner, str) and (name == "join" or (name == "replace" and len(arguments) > 2))
            __self.reached.add(("method", f"{name} of a string, with these arguments" if is_partial else name))
        return super().call(__context, __obj, *arguments, **options)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str):
            self.reached.add(("syntax", "% on a string"))
        return super().call_binop(context, operator, left, right)
