"""All that the planner needs to know of the model and its engine, worked out once."""

import re
from dataclasses import dataclass

from endmark.backends.client import Json
from endmark.backends.engine import Engine
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import compare
from endmark.locate.ollama import OllamaModel
from endmark.serve.markers import Markers


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The operator's defaults."""

    ignore_eos: bool = False
    truncate: bool = False
    parse_special: bool = False
    sse_ping_interval: int | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None


# Other USER_DEFINED tokens, such as Gemma's HTML tags, are how the model reads ordinary text.
_STRUCTURAL = re.compile(r"think|thought|reason|tool|function|fim|[|｜]", re.IGNORECASE)
_OWN_ROLES = ("assistant", "system", "developer")


class Served:
    def __init__(
        self, name: str, resolved: ResolvedModel, engine: Engine, policy: Policy, package: OllamaModel | None = None
    ) -> None:
        self.name, self.engine, self.policy = name, engine, policy
        needed, vocabulary, applied = resolved.needed, resolved.vocabulary, engine.survey.applied
        self.contract, self.vocabulary, self.applied = needed, vocabulary, applied
        self.differences = found = compare(needed, applied)
        self.prints_special = bool(engine.launch and engine.launch.special)
        # Every id that would end generation, the contract's and the engine's.
        self.bans = frozenset(token for token in (*needed.stop, *applied.stop) if token in vocabulary)
        # The contract's stops that the engine goes past, and the engine's that must not end an answer.
        self.lacking = found.tokens("stop", "missing")
        self.passable = frozenset(found.tokens("stop")).difference(self.lacking)

        by_name = resolved.facts.llama_vocab.by_name - self.passable if resolved.facts.llama_vocab else ()
        controls = filter(vocabulary.is_control, vocabulary.matched_whole.values())
        special = {*controls, *needed.markers, *needed.stop, *needed.prefix, *needed.suffix, *by_name}
        special = {token for token in special if token in vocabulary and not vocabulary.is_plain_text(token)}
        self.markers = Markers(vocabulary, special)
        # Those that parsers must see, such as </think>, are tokens in an assistant's text, but not in a user's.
        visible = _visible_markers(resolved)
        self.all_markers = Markers(vocabulary, special | visible) if visible else self.markers
        self.visible_markers = Markers(vocabulary, visible)
        # What a rendered chat must start with, once the engine has taken off what it strips.
        self.chat_prefix = needed.prefix or (
            applied.chat_strips if resolved.turns.opening[:1] == applied.chat_strips else ()
        )
        outputs = resolved.facts.rendering.outputs if resolved.facts.rendering else {}
        self.reasons = "reasoning" in outputs or any("</think>" in t for t in resolved.metadata.chat_templates.values())
        self.system_message = dict(package.texts).get("SYSTEM") if package else None
        mid_turn = {vocabulary.text(token) for token in resolved.turns.mid_turn}
        self.stop_strings = [text for text in (package.stop if package else ()) if text and text not in mid_turn]

    def defused(self, fields: Json, filler: str) -> Json:
        """Part of a chat request, with `filler` inside whatever must stay text."""
        if self.policy.parse_special:
            return fields
        defused: Json = self.markers.defused(fields, filler)
        for index, message in enumerate(defused["messages"] if self.visible_markers.ids else ()):
            if message.get("role") not in _OWN_ROLES:
                defused["messages"][index] = self.visible_markers.defused(message, filler)
        if "documents" in defused:
            defused["documents"] = self.visible_markers.defused(defused["documents"], filler)
        return defused

    @property
    def prompt_fault(self) -> str | None:
        """Why the engine's own chat route would give the model other ids than the contract's."""
        found, applied, describe = self.differences, self.applied, self.vocabulary.describe_all
        if applied.suffix:
            return f"the engine appends {describe(applied.suffix)} to prompts"
        if found.of("prefix") and (self.contract.opening is None or found.of("prefix.chat")):
            return f"the engine starts prompts with {describe(applied.prefix)}"
        split = found.tokens("tokenizer.markers")
        return f"the engine splits {describe(split)}" if split else None

    @property
    def chat_lacks_prefix(self) -> bool:
        return bool(self.differences.of("prefix.chat", "missing"))


def _visible_markers(resolved: ResolvedModel) -> set[int]:
    if not resolved.generates:
        return set()
    vocabulary, templates = resolved.vocabulary, "".join(resolved.metadata.chat_templates.values())
    return {
        token
        for text, token in vocabulary.matched_whole.items()
        if not vocabulary.is_control(token)
        and not vocabulary.is_plain_text(token)
        and (_STRUCTURAL.search(text) or text in templates)
    }
