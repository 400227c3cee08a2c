"""The ids on which generation must end."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from endmark.checks.identified import IdentifiedModel
from endmark.checks.stop.pieces import text_between
from endmark.checks.stop.turns import Analysis, Turns
from endmark.contract.values import Evidence, NoEnd
from endmark.contract.vocabulary import TokenType
from endmark.formats.gguf import keys
from endmark.formats.template.chats import ONE_TURN
from endmark.formats.template.probes import ANSWER, EOS, QUESTION, THOUGHT, Rendering

# Whose template, in `Stops.templates`.
OWN, PACKAGED = "chat template", "Ollama template"
_MAX_LISTED_IDS = 256


class Stops(NamedTuple):
    reasons: Mapping[int, list[Evidence]] = {}
    """Each id that must stop, with all that says so."""
    eos: int | None = None
    turns: Turns = Turns()
    """Of the model's own template, unless only Ollama's shows an end."""
    templates: Mapping[str, Turns] = {}
    declared: frozenset[int] = frozenset()
    """Those that keys and source files name, and not only a template."""
    of_the_source: Turns | None = None

    @property
    def alternatives(self) -> dict[int, frozenset[int]]:
        closers = (closer for turns in self.templates.values() for closer in (turns.answer, turns.call) if closer)
        return {closer.token: closer.enough for closer in closers if closer.token not in self.declared}


def before_answer(facts: IdentifiedModel, stops: Stops) -> tuple[str, ...]:
    """What the model writes between the end of a prompt and its answer, and between reasoning and answer."""
    outputs = facts.rendering.outputs if facts.rendering else {}
    packaged = facts.packaging.rendering if facts.packaging else None
    prompt = packaged.chats.get(ONE_TURN, "") if packaged else outputs.get("prompt", "")
    given, lead = text_between(prompt, QUESTION), text_between(outputs.get("answer", ""), QUESTION, ANSWER)
    parts = [lead.removeprefix(given)] if given and lead.startswith(given) else []
    parts.append(text_between(outputs.get("reasoning", ""), THOUGHT, ANSWER))
    # After a real end, what follows belongs to the next generation.
    ends = [EOS, *map(facts.metadata.vocabulary.text, stops.reasons)]
    return tuple(part for part in parts if part.strip() and not any(end in part for end in ends))


def why_no_end(facts: IdentifiedModel, turns: Turns, token: int) -> NoEnd | None:
    vocabulary, llama_vocab = facts.metadata.vocabulary, facts.llama_vocab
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


def resolve_stops(facts: IdentifiedModel, is_chat: bool, prefix: tuple[int, ...]) -> Stops:
    vocabulary = facts.metadata.vocabulary
    statements = [*_from_keys(facts), *_from_source(facts)]
    named = (facts.stated.token(keys.EOS), source_eos(facts))
    eos = next((token for token in named if any(token == stated for stated, _ in statements)), None)
    if eos is None and (default := _default_eos(facts)) is not None:
        eos = default
        statements.append((eos, Evidence("engine default", keys.EOS, f"is {vocabulary.describe(eos)}")))

    bos = facts.llama_vocab.ids.get(keys.BOS) if facts.llama_vocab else None
    bos = next(iter(prefix), None) if bos is None else bos
    declared = {token for token, _ in statements}
    separators = vocabulary.find_all(facts.family.separators if facts.family else ())
    renderings = {OWN: facts.rendering, PACKAGED: facts.packaging and facts.packaging.rendering}

    def analysed(rendering: Rendering) -> Turns:
        return Analysis(rendering.outputs, vocabulary, bos, eos, declared).turns(separators)

    found = {origin: analysed(rendering) for origin, rendering in renderings.items() if rendering and is_chat}
    for origin, each in found.items():
        for closer, what in (each.answer, "each answer"), (each.call, "a tool call"):
            if closer:
                said = f"ends {what} with {vocabulary.describe(closer.token)}"
                statements.append((closer.token, Evidence(origin, "its output", said)))
    turns = next((each for each in found.values() if each.answer), next(iter(found.values()), Turns()))

    theirs = analysed(facts.source_rendering) if facts.source_rendering and is_chat else None
    users_word = {facts.stated.token(key) for key in keys.STOP_SLOTS if facts.is_overridden(key)}
    reasons: dict[int, list[Evidence]] = {}
    for token, evidence in statements:
        if token not in turns.mid_turn or token in users_word:
            reasons.setdefault(token, []).append(evidence)
    if eos not in reasons:
        eos = turns.answer.token if turns.answer else next(iter(reasons), None)
    return Stops(reasons, eos, turns, found, frozenset(declared), theirs)


def _from_keys(facts: IdentifiedModel) -> Iterator[tuple[int, Evidence]]:
    metadata = facts.stated
    for key in (*keys.END_SLOTS, *keys.STOP_LISTS, *filter(facts.is_overridden, keys.STOP_SLOTS[3:])):
        for token in metadata.integers(key)[:_MAX_LISTED_IDS]:
            if token in metadata.vocabulary and (facts.is_overridden(key) or _can_end(facts, token, key)):
                verb = "lists" if key in keys.STOP_LISTS else "is"
                yield token, facts.key_evidence(key, f"{verb} {metadata.vocabulary.describe(token)}")


def _can_end(facts: IdentifiedModel, token: int, key: str) -> bool:
    vocabulary, matched = facts.metadata.vocabulary, facts.source
    if not vocabulary.is_plain_text(token):
        return True
    if matched and matched.source.tokens.added.get(token) and matched.by_id(token) == token:
        return True
    return (
        key == keys.EOT
        and facts.llama_vocab is not None
        and vocabulary.text(token) in facts.llama_vocab.tokenizer.text_ends
    )


def source_eos(facts: IdentifiedModel) -> int | None:
    """The EOS of the source's tokenizer, unless that is ordinary text."""
    matched = facts.source
    if matched is None or (token := matched.by_text(text := matched.source.tokens.text_of("eos"))) is None:
        return None
    is_special = matched.is_special(matched.source.tokens.ids.get(text or "", token))
    return token if is_special or not matched.vocabulary.is_plain_text(token) else None


def _from_source(facts: IdentifiedModel) -> Iterator[tuple[int, Evidence]]:
    matched, vocabulary = facts.source, facts.metadata.vocabulary
    if matched is None:
        return
    source = matched.source
    if (token := source_eos(facts)) is not None:
        yield token, Evidence(source.tokens.named["eos"].file, "eos_token", f"is {vocabulary.describe(token)}")
    for source_id in source.ends.usual[:_MAX_LISTED_IDS]:
        if matched.is_special(source_id) and (token := matched.by_id(source_id)) is not None:
            yield token, Evidence(source.ends.file, "eos_token_id", f"lists {vocabulary.describe(token)}")


def _default_eos(facts: IdentifiedModel) -> int | None:
    """The engine's default counts where it is a real end token, as `</s>` is in SentencePiece."""
    llama_vocab = facts.llama_vocab
    if llama_vocab is None or (token := llama_vocab.tokenizer.ids.get(keys.EOS)) not in facts.metadata.vocabulary:
        return None
    assert token is not None
    if llama_vocab.tokenizer.is_bpe:
        return token if token in llama_vocab.by_name else None
    return None if facts.metadata.vocabulary.is_plain_text(token) else token
