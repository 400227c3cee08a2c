"""A folder's tokenizer that saving has changed or damaged, by its base model or by a well-known vocabulary."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from endmark.checks.findings import Problem, Rule, Skipped, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.source_files import COPY_FROM_BASE, GARBLED, SOURCE_TOKENIZER, unusual_split
from endmark.contract.tokenizer import BYTE_LEVEL, Mismatch, mismatches
from endmark.contract.vocabulary_diff import TokenFault
from endmark.formats.hf.restoring import TokenizerOfBase, can_take_generic_class
from endmark.models.hf_classes import GENERIC_TOKENIZER, SENTENCEPIECE_TOKENIZER
from endmark.text import excerpt, listed

SPECIAL_WORD = Rule("""tokenizer-special-word: An ordinary word was added as a special token.
    Engines leave special tokens out of a reply, so the word vanishes from every one. Add it with `add_tokens`, and not
    with `add_special_tokens`. This is a warning.""")

_NAME_THE_BASE = "run `fix` with --source BASE, which restores the base model's tokenizer and keeps your added tokens"
# What is saved is what was in memory during training.
_TRAINED_WITH = "the fine-tune was trained with the tokenizer that it saved, and its base with the original"
_CHANGED = "saving has changed the tokenizer, so text gets other ids than in pretraining"


def check_model(model: ResolvedModel) -> Iterator[Problem]:
    if model.is_hf_folder:
        yield from changed_tokenizer(model)
        yield from special_words(model)
        yield from _changed_special_tokens(model)


def left_unchecked(model: ResolvedModel) -> Iterator[Skipped]:
    base, own = model.base, model.source
    if model.why_base_unread:
        yield Skipped("base", f"could not compare the adapter with its base, because {model.why_base_unread}")
    elif base and own and not own.tokenizer.contradiction:
        for whose, why in ("the base's", base.why_tokenizer_unknown), ("its own", own.why_tokenizer_unknown):
            if why:
                yield Skipped("base", f"could compare the tokenizer only in part, because of {whose} files: {why}")


def changed_tokenizer(model: ResolvedModel) -> Iterator[Problem]:
    own = model.source
    assert own is not None
    if contradiction := own.tokenizer.contradiction:
        evidence = f"{contradiction}; a fine-tune that saved this was trained on garbled text, so train it again"
        yield _repaired(model, Problem(SOURCE_TOKENIZER, GARBLED, evidence, f"{_NAME_THE_BASE}; or {COPY_FROM_BASE}"))
    elif own.decoder_contradiction and model.generates:
        problem = Problem(SOURCE_TOKENIZER, "replies will be garbled", own.decoder_contradiction, _NAME_THE_BASE)
        yield _repaired(model, problem)
    elif change := next(_changes(model), None):
        evidence = f"it {change.in_words(change.applied)}, and its base gives {change.quoted(change.needed)}"
        problem = Problem(
            SOURCE_TOKENIZER, _CHANGED, f"{evidence}; {_TRAINED_WITH}", COPY_FROM_BASE, severity="warning"
        )
        if change.part == "space_after_special":
            # transformers 5 makes this change on purpose, and a short fine-tune learns it.
            yield replace(problem, advice="keep it, and serve the fine-tune with its own tokenizer")
        else:
            yield _repaired(model, replace(problem, severity="error") if change.part in ("kind", "merges") else problem)
    elif model.source_tokenizer_mismatch and not (model.base and model.base.tokenizer.pre_tokenizer):
        evidence = f"{unusual_split(model, 'it')}; a fine-tune was trained with the tokenizer that it saved"
        yield warning(SOURCE_TOKENIZER, "saving may have changed the tokenizer", evidence, _NAME_THE_BASE)
    elif own.tokenizer.kind == BYTE_LEVEL and own.tokenizer_class.removesuffix("Fast") == SENTENCEPIECE_TOKENIZER:
        shown = f"tokenizer_config.json: tokenizer_class = {GENERIC_TOKENIZER}"
        yield Problem(
            SOURCE_TOKENIZER,
            f"in some releases of transformers 5, {GARBLED}",
            f"tokenizer_class is {own.tokenizer_class}, which is for SentencePiece, but tokenizer.json is byte-level",
            "use a current release of transformers",
            patches=(TokenizerOfBase(shown, shown),) if model.generates and can_take_generic_class(own) else (),
            severity="warning",
        )


def special_words(model: ResolvedModel) -> Iterator[Problem]:
    assert model.source is not None
    tokens, of_base = model.source.tokens, model.base.tokens.added if model.base else {}
    words = [
        token
        for token, is_special in sorted(tokens.added.items())
        if is_special and not of_base.get(token) and token not in model.turns.delimiters
        if tokens.texts[token].replace(" ", "").replace("-", "").isalpha()
    ]
    if words:
        named = listed(f'"{excerpt(tokens.texts[token], 40)}" ({token})' for token in words)
        yield warning(
            SPECIAL_WORD,
            "a word will vanish from every reply",
            f"{named} {'is' if len(words) == 1 else 'are'} added as special, and special tokens are not decoded",
            'add a word with add_tokens and not add_special_tokens; in saved files, set its "special" to false',
        )


def _changes(model: ResolvedModel) -> Iterator[Mismatch]:
    """A fine-tune adds and renames tokens on purpose. If it adds ordinary ones, it has its own merges too."""
    if model.base is None or model.source is None or model.base.tokenizer.contradiction:
        return
    original, own = model.base.tokenizer, model.source.tokenizer
    ignored = (*get_args(TokenFault), "unknown", *(() if _has_same_tokens(model) else ("merges", "scores")))
    found = [each for each in mismatches(original, own) if each.part not in ignored]
    if own.rewrite and not original.rewrite and original.kind == own.kind:
        found.append(Mismatch("rewrite", own.rewrite[0], own.rewrite[:1], own.rewrite[1:]))
    yield from sorted(found, key=lambda each: (each.part not in ("kind", "merges"), each.part == "space_after_special"))


def _has_same_tokens(model: ResolvedModel) -> bool:
    assert model.base is not None and model.source is not None
    ours, theirs = (
        {token: text for token, text in each.texts.items() if token not in model.source.tokens.added}
        for each in (model.source.tokens, model.base.tokens)
    )
    return ours == theirs


def _repaired(model: ResolvedModel, problem: Problem) -> Problem:
    base, own = model.base, model.source
    if base is None or own is None or base.why_tokenizer_unknown or base.decoder_contradiction:
        return problem
    # An encoder's tokenizer class does more than run tokenizer.json, so it must stay.
    is_rewritable = model.generates and own.tokens.model_type == base.tokens.model_type
    if not is_rewritable or not own.files.has(own.folder + "tokenizer.json"):
        return replace(problem, advice=COPY_FROM_BASE)
    shown = "tokenizer.json: restore the base model's normalizer, pre-tokenizer and decoder, and keep the added tokens"
    may_differ = own.tokenizer.merges is None or any(each.part == "merges" for each in _changes(model))
    with_merges = may_differ and base.tokenizer.merges is not None and _has_same_tokens(model)
    shown = shown.replace("normalizer", "merges, normalizer") if with_merges else shown
    shown += f"; tokenizer_config.json: tokenizer_class = {GENERIC_TOKENIZER}" if can_take_generic_class(own) else ""
    return replace(problem, patches=(TokenizerOfBase("tokenizer.json", shown, base, with_merges),))


def _changed_special_tokens(model: ResolvedModel) -> Iterator[Problem]:
    """A fine-tune may choose other tokens, but a BOS that is gone was more likely lost."""
    if model.base is None or model.source is None:
        return
    original, own = model.base.added_tokens.prefix, model.source.added_tokens.prefix
    if original and own == ():
        added = listed(excerpt(token.text or f"id {token.id}") for token in original)
        evidence = f"its base starts each text with {added}, and it adds nothing; {_TRAINED_WITH}"
        advice = "if that was not on purpose, set add_bos_token=True and train again"
        yield warning(SOURCE_TOKENIZER, "BOS is no longer added to inputs", evidence, advice, "prefix")
