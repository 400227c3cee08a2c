"""The special tokens that are added before and after an input, which `prefix.py` and `suffix.py` both build on.

The evidence, strongest first, is the source, then a known family, then the GGUF's own keys.
"""

from collections.abc import Sequence
from typing import NamedTuple

from endmark.advice import Advice
from endmark.checks.findings import Problem, Rule, set_key, warning
from endmark.checks.identified import IdentifiedModel
from endmark.contract.aspects import Difference
from endmark.contract.compare import Comparison
from endmark.contract.values import GENERATORS, Evidence, Ids, Kind, Known, Origin, Position, Unknown
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.formats.gguf import keys
from endmark.formats.hf.tokens import SourceToken
from endmark.models.architectures import ENCODER_DECODER_ARCHITECTURES

_VERBS = {"prefix": "prepends", "suffix": "appends"}
_ROLES = {"prefix": "bos", "suffix": "eos"}


class AddedIds(NamedTuple):
    tokens: Ids
    evidence: tuple[Evidence, ...]
    is_verified: bool = True
    """False where the value only repeats the file's own keys, and so cannot show them to be wrong."""
    conflict: str | None = None
    """If the source adds no token here and other evidence says that one is needed: both, in words."""

    def as_need(self, model: IdentifiedModel) -> Known | Unknown:
        known = Known(self.tokens, self.evidence)
        why = "other evidence contradicts the source" if self.conflict else "the source's tokenizer files do not say"
        return known if self.is_verified else model.unverified(known, why)


def resolve_added_ids(model: IdentifiedModel, kind: Kind, position: Position) -> AddedIds:
    metadata, always = model.stated, model.always_adds_tokens
    flag, key = (keys.ADD_BOS, keys.BOS) if position == "prefix" else (keys.ADD_EOS, keys.SEP if always else keys.EOS)
    tokens = _by_keys(model, position)
    evidence = (model.key_evidence(key if always else flag, f"gives {metadata.vocabulary.describe_all(tokens)}"),)
    stated = _by_source_or_family(model, kind, position)
    if model.is_overridden(flag) and not always:
        if metadata.flag(flag) and stated and stated.tokens and not model.is_overridden(key):
            return stated
        return AddedIds(tokens, evidence)
    if (
        model.is_overridden(key)
        and (stated.tokens if stated else tokens)
        and (token := metadata.token(key)) is not None
    ):
        return AddedIds((token,), (model.key_evidence(key, f"is {metadata.vocabulary.describe(token)}"),))
    # A default id that happens to be a comma is no part of what the model needs.
    special = tuple(token for token in tokens if not metadata.vocabulary.is_plain_text(token))
    if stated is None:
        return AddedIds(special, evidence, is_verified=False)
    if not stated.tokens and (why := _why_a_token_is_needed(model, kind, position, special)):
        return AddedIds(special, evidence, is_verified=False, conflict=f"{stated.evidence[0]}, but {why}")
    return stated


def _by_keys(model: IdentifiedModel, position: Position) -> Ids:
    return getattr(model.llama_vocab, position) if model.llama_vocab else ()


def _why_a_token_is_needed(model: IdentifiedModel, kind: Kind, position: Position, by_keys: Ids) -> str | None:
    """Evidence against a source that adds nothing. Wrongly taking BOS or EOS away ruins a model."""
    if (source := model.source) is None or model.is_hf_folder or _is_end_of_chat_prompt(model, kind, position):
        return None
    if source.adds_by_class(role := _ROLES[position]):
        return f"its tokenizer class adds {role.upper()}, by its own code or in transformers 4"
    if model.family and getattr(model.family, position):
        return f"{model.family.name} models need a token there"
    if not by_keys:
        return None
    if not model.has_named_source and kind not in GENERATORS:
        return "that file only lies beside the GGUF, and is trusted only if you name it with --source"
    if position == "prefix" and NEWEST.flags_by_pre.get(model.metadata.text(keys.PRE_TOKENIZER)) == keys.ADD_BOS:
        return "other models with this vocabulary need BOS"
    if position == "suffix" and kind == "embedding" and model.stated.pooling == "last" and not source.pooling:
        return "the users of such a source may append EOS themselves"
    return None


def _is_end_of_chat_prompt(model: IdentifiedModel, kind: Kind, position: Position) -> bool:
    return position == "suffix" and kind == "chat" and model.metadata.architecture not in ENCODER_DECODER_ARCHITECTURES


def _is_relative_of_another_kind(model: IdentifiedModel, kind: Kind) -> bool:
    """An embedder appends EOS where its base model does not."""
    return model.relative is not None and (model.relative.declared is None) != (kind in GENERATORS)


def _by_source_or_family(model: IdentifiedModel, kind: Kind, position: Position) -> AddedIds | None:
    vocabulary, family, matched = model.vocabulary, model.family, model.matched_source
    if _is_end_of_chat_prompt(model, kind, position):
        return AddedIds((), (Evidence("chat template", "a chat prompt", "ends where the answer starts"),))
    texts, verb = getattr(family, position, None), _VERBS[position]
    if position == "suffix" and _is_relative_of_another_kind(model, kind):
        matched = None
    if matched and not (position == "prefix" and family and family.leaves_prefix_to_template):
        added = matched.source.added_tokens
        stated: Sequence[SourceToken] | None = getattr(added, position)
        tokens = [token for item in stated or () if (token := matched.token(item)) is not None]
        # If the source adds nothing but the family needs a token, the family wins: a base model's or an early
        # tokenizer lacks it. The exception is a source that the user named and that the GGUF's keys agree with.
        counts = bool(stated) or not texts or (matched.named and not _by_keys(model, position))
        if stated is not None and len(tokens) == len(stated) and counts:
            return AddedIds(
                tuple(tokens), (Evidence(added.file, added.key, f"{verb} {vocabulary.describe_all(tokens)}"),)
            )
    if texts is not None and len(tokens := vocabulary.find_all(texts)) == len(texts):
        return AddedIds(tuple(tokens), (model.family_evidence(f"{verb} {vocabulary.describe_all(tokens)}"),))
    return None


def what_engine_adds(model: IdentifiedModel, comparison: Comparison, position: Position) -> str:
    return (
        f"{comparison.engine} {_VERBS[position]} {model.vocabulary.describe_all(getattr(comparison.applied, position))}"
    )


def is_certainly_lost(model: IdentifiedModel, comparison: Comparison, difference: Difference) -> bool:
    """Whether an engine that reads the source's files leaves out a token that an embedder's GGUF adds."""
    has_own_code = model.source is not None and model.source.has_own_tokenizer_code
    is_embedder = comparison.needed.kind not in GENERATORS
    return (
        difference.how == "missing"
        and comparison.applied.origin is Origin.HF_FILES
        and is_embedder
        and not has_own_code
    )


def conflicting_evidence(
    model: IdentifiedModel, comparison: Comparison, position: Position, conflict: str, missing: Rule, unwanted: Rule
) -> Problem:
    """The source adds nothing at this position, and other evidence contradicts it."""
    role, verb = _ROLES[position], "added" if position == "prefix" else "appended"
    if getattr(comparison.applied, position):
        rule, trained, flag = unwanted, "without", "false"
        summary = f"{role.upper()} is {verb} to inputs, and the model may have been trained without it"
    else:
        rule, trained, flag = missing, "with", "true"
        summary = f"{role.upper()} is not {verb} to inputs, and the model may need it"
    advice = Advice(f"if the model was trained {trained} it: ", set_key(f"add_{role}_token={flag}"))
    return warning(rule, summary, f"{what_engine_adds(model, comparison, position)}; {conflict}", advice)
