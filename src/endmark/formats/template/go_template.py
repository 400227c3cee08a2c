"""Translates the Go templates of Ollama into Jinja, so that one sandbox renders both kinds."""

import json
import re
import time
from dataclasses import dataclass, field
from itertools import count

MAX_CHARACTERS = 1 << 14
# Stands for the response still to come, at which Ollama ends the prompt.
PENDING_RESPONSE = "The response starts here"

_SPACE = " \t\r\n"
_QUOTED = r'"(?:\\.|[^"\\])*+"|`[^`]*+`'
# Braces within quotes or a comment neither open an action nor close one.
_ACTION = re.compile(rf'\{{\{{(-\s)?(?:/\*.*?\*/|((?:{_QUOTED}|[^"`])*?))(\s-)?\}}\}}', re.DOTALL)
# The fields that follow a parenthesis without a space are part of its word.
_WORD = re.compile(rf"{_QUOTED}|:=|\)(?:\.\w+)*|[(|=,]|[^\s()|=,:]+")
_ORDERINGS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none", "currentDate": "today", "yesterdayDate": "yesterday"}

# Ollama's tools and arguments print as JSON.
_PRELUDE = (
    "{% macro shown(x) %}"
    "{{ x | tojson(separators=(',', ':')) if x is mapping or (x and x is sequence and x is not string) else x }}"
    "{% endmacro %}"
    "{% set v = namespace() %}"
    "{% set system = messages | selectattr('role', 'eq', 'system') | join('\\n\\n', attribute='content') %}"
)
# A template without .Messages is run once for each exchange.
_EXCHANGES = (
    "{% for turn in messages if turn.role == 'user' %}"
    "{% set reply = messages[messages.index(turn) + 1:][:1] | map(attribute='content') | join"
    f" or '{PENDING_RESPONSE}' %}}"
    "{% set root = {'prompt': turn.content, 'response': reply, 'system': system if loop.first else ''} %}"
    "BODY{% endfor %}"
)
_CONVERSATION = (
    "{% set root = {'messages': messages, 'tools': tools or [], 'system': system, 'response': '',"
    " 'think': thinks, 'is_think_set': thinks} %}BODY"
)

_Piece = str | list[str]
"""Text, or the words of an action."""


class Untranslatable(Exception):
    """The template uses something outside the subset that is known here."""


def go_to_jinja(template: str, now: int) -> str:
    pieces = _pieces(template)
    if not (_uses(pieces, "Messages") or _uses(pieces, "Response")):
        pieces.append([".Response"])  # As Ollama does.
    try:
        body = _Translator().translate(pieces)
    except (IndexError, KeyError, ValueError, RecursionError) as error:
        raise Untranslatable("it is not a well-formed Go template") from error
    # If a template reads .Thinking, Ollama turns thinking on by default.
    thinks = _set("thinks", json.dumps(bool(_uses(pieces, "Thinking"))))
    days = {"today": now, "yesterday": now - 24 * 60 * 60}
    dates = "".join(_set(name, time.strftime('"%Y-%m-%d"', time.gmtime(day))) for name, day in days.items())
    return (
        _PRELUDE + thinks + dates + (_CONVERSATION if _uses(pieces, "Messages") else _EXCHANGES).replace("BODY", body)
    )


def writes_end_of_turn(template: str) -> bool:
    """Whether the template writes anything after a response, such as an end-of-turn token.

    Many older templates stop where the response starts, so the text that follows one is just the next prompt.
    """
    pieces = _pieces(template)
    responses = _uses(pieces, "Response")
    after = pieces[responses[-1] :] if responses else []
    return bool(_uses(pieces, "Messages")) or any(isinstance(piece, str) and piece.strip() for piece in after)


def _pieces(template: str) -> list[_Piece]:
    if len(template) > MAX_CHARACTERS:
        raise Untranslatable(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
    pieces: list[_Piece] = []
    rest = template
    while (start := rest.find("{{")) >= 0:
        action = _ACTION.match(rest, start)
        if not action:
            raise Untranslatable("an action is not closed")
        trims_before, code, trims_after = action.groups()
        pieces.append(rest[:start].rstrip(_SPACE) if trims_before else rest[:start])
        if code is not None:
            pieces.append(_WORD.findall(code))
        rest = rest[action.end() :].lstrip(_SPACE) if trims_after else rest[action.end() :]
    return [*pieces, rest]


def _uses(pieces: list[_Piece], name: str) -> list[int]:
    """The indexes of the actions that read the field `name`."""
    reads = re.compile(rf"[$\w.)]*\.{name}\b").match
    return [place for place, piece in enumerate(pieces) if isinstance(piece, list) and any(map(reads, piece))]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _fields(path: str) -> str:
    """`.ToolCalls` as `["tool_calls"]`, the spelling of the probes' messages."""
    names = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in path.split(".") if name)
    return "".join(f"[{_literal(name)}]" for name in names)


def _set(name: str, value: str) -> str:
    return f"{{% set {name} = {value} %}}"


@dataclass
class _Block:
    dot: str
    """What the dot means inside it."""
    ending: str = ""
    variables: dict[str, str] = field(default_factory=dict)


class _Translator:
    """Each Go variable gets a slot in one Jinja namespace, as a plain Jinja variable is lost after each iteration."""

    def __init__(self) -> None:
        self._blocks = [_Block("root", variables={"$": "root"})]
        self._slots = (f"v.x{number}" for number in count())

    def translate(self, pieces: list[_Piece]) -> str:
        output = [f"{{{{ {_literal(p)} }}}}" if isinstance(p, str) else self._statement(p) for p in pieces if p != ""]
        if len(self._blocks) != 1:
            raise ValueError
        return "".join(output)

    def _statement(self, words: list[str]) -> str:
        first, rest = words[0], words[1:]
        if first == "end":
            return self._blocks.pop().ending
        if first in ("break", "continue"):
            return f"{{% {first} %}}"
        if first == "else":
            return self._otherwise(rest)
        if first in ("if", "with", "range"):
            return self._open(first, rest)
        if rest[:1] == [":="]:
            value = self._pipeline(rest[1:])
            return _set(self._declare(first), value)
        if rest[:1] == ["="]:
            return _set(self._term(first), self._pipeline(rest[1:]))
        return f"{{{{ shown({self._pipeline(words)}) }}}}"

    def _open(self, kind: str, words: list[str]) -> str:
        split = words.index(":=") + 1 if ":=" in words else 0
        names = [word for word in words[:split] if word not in (",", ":=")]
        value, item = next(self._slots), next(self._slots)
        start = _set(value, self._pipeline(words[split:]))
        if kind == "range":
            self._blocks.append(_Block(item, "{% endfor %}"))
            keys = f"({value} | sort if {value} is mapping else range(({value} or []) | length))"
            start += f"{{% for key in {keys} %}}" + _set(item, f"{value}[key]")
            bound = zip(reversed(names), (item, "key"), strict=False)
            return start + "".join(_set(self._declare(name), source) for name, source in bound)
        self._blocks.append(_Block(value if kind == "with" else self._blocks[-1].dot, "{% endif %}"))
        return start + "".join(_set(self._declare(name), value) for name in names) + f"{{% if {value} %}}"

    def _otherwise(self, words: list[str]) -> str:
        """`else if` and `else with` open a block that shares its `end` with the one before."""
        self._blocks[-1].dot = self._blocks[-2].dot
        if not words:
            return "{% else %}"
        start = self._open(words[0], words[1:])
        outer = self._blocks.pop(-2)
        self._blocks[-1].ending += outer.ending
        self._blocks[-1].variables = outer.variables | self._blocks[-1].variables
        return "{% else %}" + start

    def _declare(self, name: str) -> str:
        slot = self._blocks[-1].variables[name] = next(self._slots)
        return slot

    def _pipeline(self, words: list[str]) -> str:
        """Consumes `words` up to a closing parenthesis or the end."""
        piped: list[str] = []
        while True:
            name = words.pop(0) if words[0].isalpha() and words[0] not in _CONSTANTS else None
            arguments = []
            while words and words[0][0] not in "|)":
                if (word := words.pop(0)) == "(":
                    inner = self._pipeline(words)
                    arguments.append(f"({inner})" + _fields(words.pop(0)[1:]))
                else:
                    arguments.append(self._term(word))
            piped = [_call(name, arguments + piped) if name else arguments[0]]
            if words[:1] != ["|"]:
                return piped[0]
            words.pop(0)

    def _term(self, word: str) -> str:
        if word[0] in '"`':
            return _literal(json.loads(word, strict=False) if word[0] == '"' else word[1:-1].replace("\r", ""))
        if word in _CONSTANTS or re.fullmatch(r"-?[0-9]+", word):
            return _CONSTANTS.get(word, word)
        term = re.fullmatch(r"(\$\w*)?((?:\.\w*)*)", word, re.ASCII)
        if not term:
            raise Untranslatable("it holds an unknown kind of value")
        if not term[1]:
            return self._blocks[-1].dot + _fields(term[2])
        variables = {name: slot for block in self._blocks for name, slot in block.variables.items()}
        return variables[term[1]] + _fields(term[2])


def _call(name: str, arguments: list[str]) -> str:
    first, rest = arguments[0], arguments[1:]
    if name in _ORDERINGS:
        return f"({first} {_ORDERINGS[name]} {rest[0]})"
    texts = [f"shown({argument})" for argument in arguments]
    calls = {
        # A field that a probe leaves out is an empty string in Ollama.
        "eq": f"({first}) | default('') in [{', '.join(rest)}]",
        "ne": f"({first}) | default('') not in [{', '.join(rest)}]",
        "and": " and ".join(arguments),
        "or": " or ".join(arguments),
        "not": f"not {first}",
        "len": f"{first} | length",
        "json": f"{first} | tojson(separators=(',', ':'))",
        "print": " ~ ".join(texts),
        "println": " ~ ' ' ~ ".join(texts) + " ~ '\\n'",
        "printf": f"""{first}.replace('%v', '%s').replace('%d', '%s').replace('%q', '"%s"')"""
        f" | format({', '.join(texts[1:])})",
        "slice": f"{first}[{':'.join([*rest, '', ''][:2])}]",
        "index": first + "".join(f"[{argument}]" for argument in rest),
        "toTypeScriptType": f"{first}['type'] | default('any')",
    }
    if name not in calls:
        raise Untranslatable(f"it calls {name}")
    return f"({calls[name]})"
