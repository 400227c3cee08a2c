"""The tokens on which generation must stop."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from endmark.checks.identified import IdentifiedModel
from endmark.checks.stop.scanning import text_between
from endmark.checks.stop.turns import TurnAnalysis, Turns
from endmark.contract.values import Evidence, HarmfulStop
from endmark.contract.vocabulary import TokenType
from endmark.formats.gguf import keys
from endmark.formats.template.chats import ONE_TURN
from endmark.formats.template.probes import ANSWER, EOS, QUESTION, THOUGHT, Rendering

# The keys of `StopTokens.templates`.
OWN_TEMPLATE, MANIFEST_TEMPLATE = "chat template", "Ollama template"
_MAX_LISTED_IDS = 256


class StopTokens(NamedTuple):
    reasons: Mapping[int, list[Evidence]] = {}
    """Each id that must stop, with all that says so."""
    eos: int | None = None
    turns: Turns = Turns()
    """Of the model's own template, unless only Ollama's shows an end-of-turn token."""
    templates: Mapping[str, Turns] = {}
    declared: frozenset[int] = frozenset()
    """Those that keys and source files name, and not only a template."""
    source_turns: Turns | None = None
    shipped_turns: Turns | None = None
    """For a base model, those of the chat template that it comes with."""

    @property
    def end_of_answer(self) -> int | None:
        return self.turns.answer.token if self.turns.answer else self.eos

    @property
    def alternatives(self) -> dict[int, frozenset[int]]:
        ends = (end for turns in self.templates.values() for end in (turns.answer, turns.call) if end)
        return {end.token: end.sufficient for end in ends if end.token not in self.declared}


def markup_before_answer(model: IdentifiedModel, stops: StopTokens) -> tuple[str, ...]:
    """What the model writes between the end of a prompt and its answer, and between reasoning and answer."""
    outputs = model.rendering.outputs if model.rendering else {}
    of_manifest = model.manifest.rendering if model.manifest else None
    prompt = of_manifest.chats.get(ONE_TURN, "") if of_manifest else outputs.get("prompt", "")
    given, lead = text_between(prompt, QUESTION), text_between(outputs.get("answer", ""), QUESTION, ANSWER)
    parts = [lead.removeprefix(given)] if given and lead.startswith(given) else []
    parts.append(text_between(outputs.get("reasoning", ""), THOUGHT, ANSWER))
    # After a real stop token, what follows belongs to the next generation.
    ends = [EOS, *map(model.vocabulary.text, stops.reasons)]
    return tuple(part for part in parts if part.strip() and not any(end in part for end in ends))


def why_harmful(model: IdentifiedModel, turns: Turns, token: int) -> HarmfulStop | None:
    """Why generation must not stop on `token`. This is the one place that decides it."""
    vocabulary, llama_vocab = model.vocabulary, model.llama_vocab
    if token not in vocabulary:
        return None
    if token in turns.mid_turn:
        return "mid-turn"
    if vocabulary.is_plain_text(token) and not (llama_vocab and token in llama_vocab.by_name):
        return "text"
    if not llama_vocab or token not in llama_vocab.by_name:
        return None
    # Nobody writes <|this|> in prose, and SentencePiece's own EOS is no HTML tag, whatever their types.
    is_default_eos = not llama_vocab.tokenizer.is_bpe and token == llama_vocab.tokenizer.ids.get(keys.EOS)
    is_special = is_default_eos or not {"|", "｜"}.isdisjoint(vocabulary.text(token))
    return "tag" if vocabulary.type(token) in (TokenType.NORMAL, TokenType.USER_DEFINED) and not is_special else None


def resolve_stops(model: IdentifiedModel, is_chat: bool, prefix: tuple[int, ...]) -> StopTokens:
    vocabulary = model.vocabulary
    statements = [*_from_keys(model), *_from_source(model)]
    named = (model.stated.token(keys.EOS), source_eos(model))
    eos = next((token for token in named if any(token == stated for stated, _ in statements)), None)
    if eos is None and (default := _default_eos(model)) is not None:
        eos = default
        statements.append((eos, Evidence("engine default", keys.EOS, f"is {vocabulary.describe(eos)}")))

    bos = model.llama_vocab.ids.get(keys.BOS) if model.llama_vocab else None
    bos = next(iter(prefix), None) if bos is None else bos
    declared = {token for token, _ in statements}
    separators = vocabulary.find_all(model.family.separators if model.family else ())
    renderings = {OWN_TEMPLATE: model.rendering, MANIFEST_TEMPLATE: model.manifest and model.manifest.rendering}

    def analysed(rendering: Rendering) -> Turns:
        return TurnAnalysis(rendering.outputs, vocabulary, bos, eos, declared).turns(separators)

    found = {origin: analysed(rendering) for origin, rendering in renderings.items() if rendering and is_chat}
    for origin, each in found.items():
        for end, what in (each.answer, "each answer"), (each.call, "a tool call"):
            if end:
                said = f"ends {what} with {vocabulary.describe(end.token)}"
                statements.append((end.token, Evidence(origin, "its output", said)))
    turns = next((each for each in found.values() if each.answer), next(iter(found.values()), Turns()))

    theirs = analysed(model.source_rendering) if model.source_rendering and is_chat else None
    set_by_user = {model.stated.token(key) for key in keys.STOP_KEYS if model.is_overridden(key)}
    reasons: dict[int, list[Evidence]] = {}
    for token, evidence in statements:
        if token not in turns.mid_turn or token in set_by_user:
            reasons.setdefault(token, []).append(evidence)
    if eos not in reasons:
        eos = turns.answer.token if turns.answer else next(iter(reasons), None)
    return StopTokens(reasons, eos, turns, found, frozenset(declared), theirs)


def _from_keys(model: IdentifiedModel) -> Iterator[tuple[int, Evidence]]:
    metadata = model.stated
    for key in (*keys.EOS_KEYS, *keys.STOP_LISTS, *filter(model.is_overridden, keys.STOP_KEYS[3:])):
        for token in metadata.integers(key)[:_MAX_LISTED_IDS]:
            if token in metadata.vocabulary and (model.is_overridden(key) or _can_stop(model, token, key)):
                verb = "lists" if key in keys.STOP_LISTS else "is"
                yield token, model.key_evidence(key, f"{verb} {metadata.vocabulary.describe(token)}")


def _can_stop(model: IdentifiedModel, token: int, key: str) -> bool:
    vocabulary, matched = model.vocabulary, model.matched_source
    if not vocabulary.is_plain_text(token):
        return True
    if matched and matched.source.tokens.added.get(token) and matched.by_id(token) == token:
        return True
    return (
        key == keys.EOT
        and model.llama_vocab is not None
        and vocabulary.text(token) in model.llama_vocab.tokenizer.text_ends
    )


def source_eos(model: IdentifiedModel) -> int | None:
    """The EOS of the source's tokenizer, unless that is ordinary text."""
    matched = model.matched_source
    if matched is None or (token := matched.by_text(text := matched.source.tokens.text_of("eos"))) is None:
        return None
    is_special = matched.is_special(matched.source.tokens.ids.get(text or "", token))
    return token if is_special or not matched.vocabulary.is_plain_text(token) else None


def _from_source(model: IdentifiedModel) -> Iterator[tuple[int, Evidence]]:
    matched, vocabulary = model.matched_source, model.vocabulary
    if matched is None:
        return
    source = matched.source
    if (token := source_eos(model)) is not None:
        yield token, Evidence(source.tokens.named["eos"].file, "eos_token", f"is {vocabulary.describe(token)}")
    for source_id in source.eos_ids.usual[:_MAX_LISTED_IDS]:
        if matched.is_special(source_id) and (token := matched.by_id(source_id)) is not None:
            yield token, Evidence(source.eos_ids.file, "eos_token_id", f"lists {vocabulary.describe(token)}")


def _default_eos(model: IdentifiedModel) -> int | None:
    """The engine's default counts where it is a real EOS, as `</s>` is in SentencePiece."""
    llama_vocab = model.llama_vocab
    if llama_vocab is None or (token := llama_vocab.tokenizer.ids.get(keys.EOS)) not in model.vocabulary:
        return None
    assert token is not None
    if llama_vocab.tokenizer.is_bpe:
        return token if token in llama_vocab.by_name else None
    return None if model.vocabulary.is_plain_text(token) else token
