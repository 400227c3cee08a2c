"""What the request planner knows about the model and its engine. It is computed once, at startup."""

from dataclasses import dataclass

from endmark.backends.backend import Backend
from endmark.backends.client import Json
from endmark.backends.engine import Engine
from endmark.backends.errors import RequestError
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import compare
from endmark.contract.values import AppliedContract, AppliedStops
from endmark.formats.ollama.manifest import OllamaModel
from endmark.models.special_tokens import REASONING_END, is_structural_token
from endmark.serve.special_tokens import SpecialTokens


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The operator's settings for how requests are handled."""

    ignore_eos: bool = False
    truncate: bool = False
    parse_special: bool = False
    sse_ping_interval: int | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None


_TRUSTED_ROLES = ("assistant", "system", "developer")


class ServedModel:
    def __init__(
        self, name: str, resolved: ResolvedModel, backend: Backend, policy: Policy, package: OllamaModel | None = None
    ) -> None:
        self.name, self.backend, self.policy = name, backend, policy
        needed, vocabulary, applied = resolved.needed, resolved.vocabulary, backend.info.applied
        self.contract, self.vocabulary, self.applied = needed, vocabulary, applied
        self.differences = found = compare(needed, applied)
        # Every id that would end generation, whether the model needs it or only the engine stops on it.
        self.all_stop_ids = frozenset(token for token in (*needed.stop, *applied.stop) if token in vocabulary)
        # Stop tokens that the engine generates past.
        self.missing_stops = found.tokens("stop", "missing")
        # Tokens that the engine stops on, although an answer must continue through them.
        self.harmful_stops = frozenset(found.tokens("stop")).difference(self.missing_stops)

        by_name = resolved.llama_vocab.by_name - self.harmful_stops if resolved.llama_vocab else ()
        controls = filter(vocabulary.is_control, vocabulary.matched_whole.values())
        special = {*controls, *needed.turn_tokens, *needed.stop, *needed.prefix, *needed.suffix, *by_name}
        special = {token for token in special if token in vocabulary and not vocabulary.is_plain_text(token)}
        self.special_tokens = SpecialTokens(vocabulary, special)
        # Tags that parsers must see, such as </think>, are tokens in an assistant's text, but plain text in a user's.
        tags = _parsed_tags(resolved)
        self.all_special_tokens = SpecialTokens(vocabulary, special | tags) if tags else self.special_tokens
        self.parsed_tags = SpecialTokens(vocabulary, tags)
        # The ids (usually BOS) that a rendered chat must start with, including one that the engine strips.
        stripped = applied.chat_prefix.strips
        self.chat_prefix = needed.prefix or (stripped if resolved.turns.opening[:1] == stripped else ())
        outputs = resolved.rendering.outputs if resolved.rendering else {}
        self.has_reasoning = "reasoning" in outputs or any(
            REASONING_END in t for t in resolved.metadata.chat_templates.values()
        )
        self.system_message = dict(package.texts).get("SYSTEM") if package else None
        self.stop_strings = _harmless_stop_strings(resolved, [text for text in package.stop if text]) if package else []

    @property
    def engine(self) -> Engine:
        """The backend, for a request that needs more than vectors and scores."""
        if not isinstance(self.backend, Engine):
            raise RequestError(f"this model's kind is {self.contract.kind}, so it has no chat format", "messages")
        return self.backend

    @property
    def prints_special(self) -> bool:
        return bool(self.engine.launch and self.engine.launch.special)

    def escape_request(self, fields: Json, separator: str) -> Json:
        """Returns these fields of a chat request with their special tokens escaped by `separator`."""
        if self.policy.parse_special:
            return fields
        escaped: Json = self.special_tokens.escape_value(fields, separator)
        for index, message in enumerate(escaped["messages"] if self.parsed_tags.ids else ()):
            if message.get("role") not in _TRUSTED_ROLES:
                escaped["messages"][index] = self.parsed_tags.escape_value(message, separator)
        if "documents" in escaped:
            escaped["documents"] = self.parsed_tags.escape_value(escaped["documents"], separator)
        return escaped

    @property
    def prompt_fault(self) -> str | None:
        """Why the engine's own chat route would give the model the wrong token ids, or None."""
        found, applied, describe = self.differences, self.applied, self.vocabulary.describe_all
        if applied.suffix:
            return f"the engine appends {describe(applied.suffix)} to prompts"
        if found.of("prefix") and (self.contract.chat_opening is None or found.of("prefix.chat")):
            return f"the engine starts prompts with {describe(applied.prefix)}"
        split = found.tokens("special_tokens")
        return f"the engine splits {describe(split)} into several tokens" if split else None

    @property
    def chat_lacks_prefix(self) -> bool:
        return bool(self.differences.of("prefix.chat", "missing"))


def _harmless_stop_strings(resolved: ResolvedModel, strings: list[str]) -> list[str]:
    """Leaves out a package's stop strings that would end generation between the reasoning and the answer."""
    vocabulary = resolved.vocabulary
    found = compare(resolved.needed, AppliedContract({"stop": AppliedStops(tuple(vocabulary.find_all(strings)))}))
    harmful = {vocabulary.text(token) for token in found.tokens("stop", "mid-turn")}
    return [text for text in strings if text not in harmful]


def _parsed_tags(resolved: ResolvedModel) -> set[int]:
    """The added tokens that are not CONTROL tokens and yet give a chat its structure, such as `<tool_call>`."""
    if not resolved.generates:
        return set()
    vocabulary, templates = resolved.vocabulary, "".join(resolved.metadata.chat_templates.values())
    return {
        token
        for text, token in vocabulary.matched_whole.items()
        if not vocabulary.is_control(token)
        and not vocabulary.is_plain_text(token)
        and (is_structural_token(text) or text in templates)
    }
