"""The example that a record of training data holds. Where it has several kinds of column, TRL's choice applies."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from endmark.formats.data.records import Record
from endmark.formats.hf.tokens import MAX_TOKENS
from endmark.text import excerpt, listed

COLUMNS = "messages, conversations, prompt and completion, instruction and output, text, or input_ids"
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_KNOWN_COLUMNS = frozenset({*_CHAT_COLUMNS, "input_ids", "completion", "text", "instruction"})
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class UnusableRow(Exception):
    """The message says why."""


class ChatExample(NamedTuple):
    variables: dict[str, Any]
    """For the chat template: `messages`, and perhaps `tools` and settings such as `enable_thinking`."""
    conversion: str = ""
    """What was done to the row to get them. A trainer may not do the same."""


class AlpacaExample(NamedTuple):
    prompt: str
    answer: str
    system: str

    def as_chat(self) -> ChatExample:
        turns = ("system", self.system), ("user", self.prompt), ("assistant", self.answer)
        return ChatExample({"messages": [{"role": r, "content": text} for r, text in turns if text or r != "system"]})


class TextExample(NamedTuple):
    text: str
    is_prompt_and_completion: bool = False


class TokenizedExample(NamedTuple):
    ids: list[int]
    labels: list[int] | None
    loss_masks: list[list[int]]
    attention_mask: list[int] | None
    position_ids: list[int] | None


Example: TypeAlias = ChatExample | AlpacaExample | TextExample | TokenizedExample


def unwrapped(record: Record) -> Iterator[Record]:
    """A file may hold its rows under one key, as `{"data": [...]}`."""
    value = record.value
    lists = [] if not isinstance(value, dict) or not _KNOWN_COLUMNS.isdisjoint(value) else value.values()
    rows = next((each for each in lists if _is_list_of(each, dict) and not _KNOWN_COLUMNS.isdisjoint(each[0])), None)
    if rows is None:
        yield record
    else:
        yield from (Record(f"row {number}", row, record.size // len(rows)) for number, row in enumerate(rows, 1))


def example_of(value: Any) -> Example:
    if _is_list_of(value, dict):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise UnusableRow("it is not an object")
    if value.get("input_ids") is not None:
        return _tokenized(value)
    if example := chat_of(value):
        return example
    if value.get("completion") is not None:
        return TextExample(_text(value, "prompt") + _text(value, "completion"), is_prompt_and_completion=True)
    if value.get("text") is not None:
        if not (text := _text(value, "text")).strip():
            raise UnusableRow("text is empty")
        return TextExample(text)
    if value.get("instruction") is not None:
        prompt = "\n\n".join(filter(None, [_text(value, "instruction"), _text(value, "input", "")]))
        answer = _text(value, "response" if "response" in value and "output" not in value else "output")
        return AlpacaExample(prompt, answer, _text(value, "system", ""))
    found = listed((excerpt(str(key), 30) for key in value if value[key] is not None), most=6) or "nothing"
    raise UnusableRow(f"it has {found}, and needs {COLUMNS}")


def chat_of(row: Mapping[str, Any]) -> ChatExample | None:
    """None if the row has no messages."""
    conversion = ""
    if isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), str):
        raise UnusableRow("prompt is a list of messages, but completion is a string")
    if isinstance(row.get("completion"), list):
        messages = [*_messages(row, "prompt"), *_messages(row, "completion")]
    elif row.get("completion") is None and (column := next((c for c in _CHAT_COLUMNS if row.get(c) is not None), "")):
        messages = _messages(row, column)
        if isinstance(row[column], str):
            conversion = f"parses {column}, which is a string"
        elif row[column][0].get("from") in (*_SHAREGPT_ROLES, "system"):
            conversion = "renames ShareGPT's roles to user and assistant"
    else:
        return None
    if isinstance(system := row.get("system"), str) and system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        conversion = conversion or "makes a message of the system column"
    settings, tools = _nested(row, "chat_template_kwargs") or {}, _nested(row, "tools") or None
    if not isinstance(settings, dict) or not isinstance(tools, list | None):
        raise UnusableRow("tools must be a list, and chat_template_kwargs an object")
    return ChatExample({**settings, "messages": messages, "tools": tools, "add_generation_prompt": False}, conversion)


def _nested(row: Mapping[str, Any], column: str) -> Any:
    """A column of mixed types is often saved as a string of JSON."""
    value = row.get(column)
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError) as error:
        raise UnusableRow(f"{column} is a string, and not a list or an object") from error


def _messages(row: Mapping[str, Any], column: str) -> list[dict[str, Any]]:
    messages = _nested(row, column)
    if not _is_list_of(messages, dict):
        raise UnusableRow(f"{column} must be a list of one or more messages")
    return [_checked(message if "role" in message else _from_sharegpt(message)) for message in messages]


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    role = message.get("from")
    return {"role": _SHAREGPT_ROLES.get(role, role) if isinstance(role, str) else None, "content": message.get("value")}


def _checked(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message["role"], str):
        raise UnusableRow("a message has no role")
    if message.get("tool_calls"):
        if not _is_list_of(message["tool_calls"], dict):
            raise UnusableRow("tool_calls must be a list of objects")
    elif not isinstance(message.get("content"), str | list | dict):
        raise UnusableRow(f'a message of the role "{excerpt(message["role"], 30)}" has no text as its content')
    return message


def _text(row: dict[str, Any], column: str, default: str | None = None) -> str:
    value = default if row.get(column) is None else row[column]
    if not isinstance(value, str):
        raise UnusableRow(f"{column} is missing" if value is None else f"{column} must be a string")
    return value


def _tokenized(row: dict[str, Any]) -> TokenizedExample:
    ids = _integers(row, "input_ids", None)
    assert ids is not None
    if min(ids) < 0 or max(ids) >= MAX_TOKENS:
        raise UnusableRow("input_ids has a number that is not a token id")
    positions = _integers(row, "position_ids", len(ids))
    if lengths := _integers(row, "seq_lengths", None):
        if min(lengths) < 0 or sum(lengths) != len(ids):
            raise UnusableRow("seq_lengths does not add up to the length of input_ids")
        positions = list(chain(*map(range, lengths)))
    masks = [mask for column in ("completion_mask", "assistant_masks") if (mask := _integers(row, column, len(ids)))]
    labels, attended = (_integers(row, column, len(ids)) for column in ("labels", "attention_mask"))
    return TokenizedExample(ids, labels, masks, attended, positions)


def _integers(row: dict[str, Any], column: str, length: int | None) -> list[int] | None:
    if (values := row.get(column)) is None:
        return None
    types = set(map(type, values)) if isinstance(values, list) else set()
    # pandas saves whole numbers as 2.0 if the column ever had a gap.
    if not types or not types <= {int, float, bool} or (float in types and any(value % 1 for value in values)):
        raise UnusableRow(f"{column} must be a list of one or more integers")
    if length is not None and len(values) != length:
        raise UnusableRow(f"{column} is not as long as input_ids")
    return list(values if types == {int} else map(int, values))


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {kind}
