"""The tokens around one input and around a pair: the source, then a known family, then the keys."""

from collections.abc import Sequence
from typing import NamedTuple

from endmark.checks.identified import IdentifiedModel
from endmark.contract.values import GENERATORS, Contract, End, Evidence, Kind, Pair
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.vocab import applied_contract
from endmark.formats.gguf import keys
from endmark.formats.hf.matching import SourceToken
from endmark.models.architectures import ENCODER_DECODER_ARCHITECTURES


class Wrapped(NamedTuple):
    tokens: tuple[int, ...]
    evidence: list[Evidence]
    known: bool = True
    """False where the value only repeats the file's own keys, and so cannot convict them."""
    doubt: str | None = None
    """Why a source that adds nothing here was not believed."""


def resolve_end(facts: IdentifiedModel, kind: Kind, end: End) -> Wrapped:
    metadata = facts.stated
    always = facts.llama_vocab is not None and facts.llama_vocab.always_wraps
    flag, slot = (keys.ADD_BOS, keys.BOS) if end == "prefix" else (keys.ADD_EOS, keys.SEP if always else keys.EOS)
    tokens: tuple[int, ...] = getattr(_by_keys(facts), end)
    said = f"gives {metadata.vocabulary.describe_all(tokens)}"
    by_keys = Wrapped(tokens, [facts.key_evidence(slot if always else flag, said)], known=False)

    known = _known_end(facts, kind, end)
    if facts.is_overridden(flag) and not always:
        if metadata.flag(flag) and known and known.tokens and not facts.is_overridden(slot):
            return known
        return Wrapped(tokens, by_keys.evidence)
    if facts.is_overridden(slot) and (known or by_keys).tokens and (token := metadata.token(slot)) is not None:
        return Wrapped((token,), [facts.key_evidence(slot, f"is {metadata.vocabulary.describe(token)}")])
    # A default id that lands on a comma is no part of what the model needs.
    special = tuple(token for token in tokens if not metadata.vocabulary.is_plain_text(token))
    if known is None:
        return Wrapped(special, by_keys.evidence, known=False)
    if not known.tokens and (why := _against_silence(facts, kind, end, special)):
        return Wrapped(special, by_keys.evidence, known=False, doubt=f"{known.evidence[0]}, but {why}")
    return known


def _against_silence(facts: IdentifiedModel, kind: Kind, end: End, by_keys: tuple[int, ...]) -> str | None:
    """What says that the model needs a token which its source does not add. Taking one away wrongly ruins it."""
    if facts.source is None or facts.is_hf_folder or _ends_a_chat_prompt(facts, kind, end):
        return None
    source, role = facts.source.source, "bos" if end == "prefix" else "eos"
    if source.adds_by_class(role):
        return f"its tokenizer class adds the {role.upper()}, by its own code or in transformers 4"
    if facts.family and getattr(facts.family, end):
        return f"{facts.family.name} models need a token there"
    if not by_keys:
        return None
    if not facts.source.named and kind not in GENERATORS:
        return "that file only lies beside the GGUF, and counts in full only as --source"
    if end == "prefix" and NEWEST.flags_by_pre.get(facts.metadata.text(keys.PRE_TOKENIZER)) == keys.ADD_BOS:
        return "other models with this vocabulary need the BOS"
    if end == "suffix" and kind == "embedding" and facts.stated.pooling == "last" and not source.pooling:
        return "the users of such a source may append the EOS themselves"
    return None


def _ends_a_chat_prompt(facts: IdentifiedModel, kind: Kind, end: End) -> bool:
    return end == "suffix" and kind == "chat" and facts.metadata.architecture not in ENCODER_DECODER_ARCHITECTURES


def _known_end(facts: IdentifiedModel, kind: Kind, end: End) -> Wrapped | None:
    vocabulary, family = facts.metadata.vocabulary, facts.family
    if _ends_a_chat_prompt(facts, kind, end):
        return Wrapped((), [Evidence("chat template", "a chat prompt", "ends where the answer starts")])
    verb = "prepends" if end == "prefix" else "appends"
    texts = getattr(family, end, None)
    if facts.source and not (end == "prefix" and family and family.leaves_prefix_to_template):
        wrapping = facts.source.source.wrapping
        stated: Sequence[SourceToken] | None = getattr(wrapping, end)
        tokens = [token for item in stated or () if (token := facts.source.token(item)) is not None]
        # A parent's or an early tokenizer lacks a family's token. It counts only if named, and if the keys agree.
        is_heard = bool(stated) or not texts or (facts.source.named and not getattr(_by_keys(facts), end))
        if stated is not None and len(tokens) == len(stated) and is_heard:
            said = f"{verb} {vocabulary.describe_all(tokens)}"
            return Wrapped(tuple(tokens), [Evidence(wrapping.file, wrapping.key, said)])
    if texts is not None and len(tokens := vocabulary.find_all(texts)) == len(texts):
        return Wrapped(tuple(tokens), [facts.family_evidence(f"{verb} {vocabulary.describe_all(tokens)}")])
    return None


def resolve_pair(facts: IdentifiedModel, kind: Kind) -> tuple[Pair | None, list[Evidence]]:
    vocabulary = facts.metadata.vocabulary
    if not facts.is_overridden(keys.ADD_SEP):
        if facts.source and (stated := (wrapping := facts.source.source.wrapping).pair):
            items = [item if isinstance(item, str) else facts.source.token(item) for item in stated]
            if len(pair := tuple(item for item in items if item is not None)) == len(items):
                return pair, [Evidence(wrapping.file, wrapping.key, f"pairs as {vocabulary.describe_pair(pair)}")]
        if facts.family and facts.family.pair:
            items = ["A" if t == "A" else "B" if t == "B" else vocabulary.find(t) for t in facts.family.pair]
            pair = tuple(item for item in items if item is not None)
            return pair, [facts.family_evidence(f"pairs as {vocabulary.describe_pair(pair)}")]
    if kind != "reranker":
        return None, []
    by_keys = _by_keys(facts).pair
    return by_keys, [facts.key_evidence(keys.ADD_SEP, f"gives {vocabulary.describe_pair(by_keys)}")]


def resolve_prompt(facts: IdentifiedModel, kind: Kind) -> tuple[str | None, tuple[int, int] | None, list[Evidence]]:
    """A yes/no reranker's prompt and answer ids. A file's own prompt may carry its own instruction."""
    metadata, family = facts.stated, facts.family
    if kind != "reranker":
        return None, None, []
    labels = metadata.texts(metadata.key("classifier.output_labels"))
    words = family.answers if family and family.answers else labels if len(labels) == 2 else ("yes", "no")
    found = metadata.vocabulary.find_all(words)
    answers = (found[0], found[1]) if len(found) == 2 else None
    prompt = metadata.text(keys.RERANK_PROMPT)
    if "{query}" in prompt and "{document}" in prompt:
        return prompt, answers, [facts.key_evidence(keys.RERANK_PROMPT, "holds the prompt")]
    if family and family.prompt:
        return family.prompt, answers, [facts.family_evidence("is asked with a fixed prompt")]
    return None, None, []


def _by_keys(facts: IdentifiedModel) -> Contract:
    return applied_contract(facts.stated, facts.llama_vocab) if facts.llama_vocab else Contract()
