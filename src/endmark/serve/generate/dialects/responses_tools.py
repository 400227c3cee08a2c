"""The tools of a Responses request, as the one flat list of functions that a chat template takes."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Required

from typing_extensions import TypedDict

from endmark.backends.client import Json
from endmark.backends.errors import RequestError
from endmark.serve.generate.dialects.dialect import named_tool, tool_fields
from endmark.serve.requests import Items
from endmark.text import excerpt

CUSTOM_INPUT = "input"
"""A custom tool takes free text, so the model gets a function with this one parameter."""
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [CUSTOM_INPUT],
}
# The client runs these. OpenAI's service runs all others itself, so as in llama-server they are left out.
_CALLABLE = ("function", "custom")
_LONGEST_NAMESPACE = 256


class InnerTool(TypedDict, total=False):
    type: Required[str]
    name: str
    description: str | None
    parameters: Json | None
    strict: bool | None
    format: Json | None


class ResponsesTool(InnerTool, total=False):
    tools: Items[InnerTool]


class Declared(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Functions:
    def __init__(self, tools: list[ResponsesTool]) -> None:
        self.given = [tool for tool in tools if tool["type"] in (*_CALLABLE, "namespace")]
        self._declared: dict[str, Declared] = {}
        """By the name that the model sees."""
        self._definitions: list[Json] = []
        for tool in self.given:
            if tool["type"] != "namespace":
                self._add(tool, None, None)
            for index, inner in enumerate(each for each in tool.get("tools", ()) if each["type"] in _CALLABLE):
                # What is said of a namespace can be long, so the model reads it once.
                self._add(inner, tool.get("name"), None if index else tool.get("description"))

    def _add(self, tool: InnerTool, namespace: str | None, about_namespace: str | None) -> None:
        if not tool.get("name"):
            raise RequestError(f"tools has a {tool['type']} tool without a name", "tools")
        declared = Declared(tool["name"], namespace, tool["type"] == "custom")
        name = self.name_of(namespace, declared.name)
        if self._declared.setdefault(name, declared) != declared:
            raise RequestError(f"two tools would have the name {excerpt(name)} for the model; rename one", "tools")
        grammar = (tool.get("format") or {}).get("definition")
        texts = (about_namespace, tool.get("description"), grammar and f"The input must match this grammar:\n{grammar}")
        parameters = _CUSTOM_PARAMETERS if declared.is_custom else tool.get("parameters") or {}
        self._definitions.append(
            {"name": name, "description": "\n\n".join(filter(None, texts)), "parameters": parameters}
        )

    @staticmethod
    def name_of(namespace: str | None, name: str) -> str:
        """The name that the model sees, such as `mcp__tides__high_tide`."""
        if namespace and len(namespace) > _LONGEST_NAMESPACE:
            raise RequestError(f"a namespace is longer than the limit of {_LONGEST_NAMESPACE} characters", "tools")
        return f"{namespace.removesuffix('__')}__{name}" if namespace else name

    def declared(self, name: str) -> Declared:
        return self._declared.get(name, Declared(name))

    def chat_fields(self, choice: str | Json | None) -> Json:
        match choice:
            case {"type": "allowed_tools", "tools": list(tools), **rest}:
                allowed = {"mode": rest.get("mode", "auto"), "tools": list(map(named_tool, self._named(tools)))}
                return tool_fields(self._definitions, {"type": "allowed_tools", "allowed_tools": allowed})
            case dict():
                names = list(self._named([choice]))
                if len(names) == 1:
                    return tool_fields(self._definitions, named_tool(names[0]))
                return self.chat_fields({"type": "allowed_tools", "mode": "required", "tools": [choice]})
            case mode:
                return tool_fields(self._definitions, mode or "auto")

    def _named(self, entries: list[Any]) -> Iterator[str]:
        """An entry of `tool_choice` names a tool, with its namespace or without, or else a whole namespace."""
        wanted = {
            (str(entry.get("type")), str(entry.get("namespace") or ""), str(entry.get("name")))
            for entry in entries
            if isinstance(entry, dict)
        }
        for name, tool in self._declared.items():
            kind, namespace = "custom" if tool.is_custom else "function", tool.namespace or ""
            # A bare name means the tool without a namespace, if there is one.
            bare = "" if tool.name not in self._declared else namespace
            if wanted & {(kind, namespace, tool.name), (kind, bare, tool.name), ("namespace", "", namespace)}:
                yield name
