"""Chooses an embedder's task prompt: the operator's, or else the source's, or else the model family's. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from endmark.backends.errors import RequestError
from endmark.formats.hf.modules import Prompts
from endmark.models.retrievers import TaskPrompts
from endmark.serve.retrieve.requests import Embedding
from endmark.serve.served_model import Policy
from endmark.text import excerpt, listed

# The names under which sentence-transformers looks for each task's prompt.
_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True, kw_only=True)
class PromptSelector:
    by_task: Mapping[str, str]
    named: Mapping[str, str]
    default: str
    """The prompt for a request that selects none. Only a source can define one."""
    variants: str | None

    @classmethod
    def of(cls, policy: Policy, own: Prompts | None, family: TaskPrompts | None) -> "PromptSelector":
        own = own or Prompts({}, None)
        by_task = {task: next(filter(None, map(own.named.get, names)), "") for task, names in _NAMES.items()}
        # A source that was saved without prompts has empty ones.
        if family and not any(by_task.values()):
            by_task = {"query": family.query, "document": family.document}
        flags = {"query": policy.query_prompt, "document": policy.document_prompt}
        flagged = {task: text for task, text in flags.items() if text is not None}
        by_task |= flagged
        implied = _by_name(by_task) if any(by_task.values()) else {}
        named = {**implied, **own.named, **_by_name(flagged)}
        variants = family.variants if family else None
        return cls(by_task=by_task, named=named, default=own.default_text, variants=variants)

    @property
    def texts(self) -> set[str]:
        """Every prompt that a request can get."""
        return {"", self.default, *self.by_task.values(), *self.named.values()}

    def chosen(self, request: Embedding) -> str:
        if request.prompt_name is None:
            return self.by_task[request.task] if request.task else self.default
        if request.prompt_name not in self.named:
            known = listed(map(excerpt, self.named)) or "none; they come from --source or --query-prompt"
            message = f"prompt_name {excerpt(request.prompt_name)} is unknown; the model has {known}"
            raise RequestError(message, "prompt_name")
        return self.named[request.prompt_name]

    def once(self, prompt: str, text: str) -> tuple[str, str]:
        """Returns the prompt and the text, without repeating a prompt that the client has already written."""
        if text.startswith(prompt):
            return prompt, text.removeprefix(prompt)
        without_its_space = prompt.rstrip().endswith(":") and text.startswith(prompt.rstrip())
        return "" if without_its_space or (self.variants and re.match(self.variants, text)) else prompt, text


def _by_name(by_task: Mapping[str, str]) -> dict[str, str]:
    return {name: text for task, text in by_task.items() for name in _NAMES[task]}
