"""`tokenizer.ggml.pre`, which names the pre-tokenizer: where BPE splits a text before any merging."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import ne
from typing import NamedTuple

from endmark.advice import Advice
from endmark.checks.findings import NAME_THE_SOURCE, RESTORE, UPGRADE, Problem, Rule, set_key, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.unloadable import state_of, unloadable
from endmark.checks.tokenizer.needed import lacks_pre
from endmark.contract.compare import Comparison
from endmark.contract.merges import unreachable
from endmark.contract.pre_tokenization import TEXTS, split_differences
from endmark.contract.tokenizer import BYTE_LEVEL, Mismatch, Tokenizer
from endmark.contract.values import Edit
from endmark.engines.llama_cpp.builds import BUILDS, NEWEST, Build
from endmark.engines.llama_cpp.pre_tokenizers import DEFAULT, pre_tokenizers
from endmark.engines.llama_cpp.tokenization import pre_name, reads_pre
from endmark.formats.gguf import keys
from endmark.formats.gguf.values import ValueType
from endmark.text import excerpt

TOKENIZER_SPLIT = Rule("""tokenizer-split: The pre-tokenizer splits text differently than in training.
    `tokenizer.ggml.pre` is absent, is `default`, or does not do what the source's `tokenizer.json` does. Names are
    compared by what they do, and a split counts only if it changes an id. The repair writes a name that gives the
    source's ids and that the chosen builds know, unless the source may be damaged (`source-tokenizer`). Without a
    source, it does so for a well-known vocabulary, and only warns about any other. It is also only a warning where no
    other value fits better and few texts are affected.""")

_SUMMARY = "words, numbers and punctuation are split into the wrong tokens"
# If this many everyday texts differ, it is an error even though no name repairs it.
_MANY_TEXTS = 3
_MOST_DIFFERING_TEXTS = len(TEXTS) // 2


class _Misfit(NamedTuple):
    """How badly a name fits a source. Less is better, in this order."""

    everyday_texts: int
    texts: int
    ignores_merges_wrongly: bool


def check_name(model: ResolvedModel, comparison: Comparison, build: Build) -> Iterator[Problem]:
    """Each build knows other names, and does other things under a few of them."""
    metadata, needed, name = model.metadata, model.needed.tokenizer, pre_name(model.metadata)
    if not reads_pre(metadata, build):
        return
    differences = (*comparison.of("tokenizer.pre_tokenizer"), *comparison.of("tokenizer.ignores_merges"))
    example = differences[0].example if differences else None
    source = needed if model.source and model.source.tokenizer.pre_tokenizer else None
    value = metadata.values.get(keys.PRE_TOKENIZER)
    if model.is_overridden(keys.PRE_TOKENIZER):
        chosen = pre_name(model.stated)
        if name not in pre_tokenizers(build):
            yield _unknown_name(model, {chosen} & pre_tokenizers(build).keys(), UPGRADE)
        elif example and chosen != name:
            yield Problem(
                TOKENIZER_SPLIT, _SUMMARY, _evidence(model, example, f"--set pre={chosen}"), edit=_edit([chosen])
            )
    elif name not in pre_tokenizers(build) or (value and value.type is not ValueType.STRING):
        if model.source_tokenizer_mismatch and source:
            yield _unknown_name(model, (), _choose_a_name(model, source))
        else:
            names = _better_names(model, source, build) if source else _intended_names(model, build)
            yield _unknown_name(model, names, UPGRADE if name != DEFAULT else RESTORE)
    elif source and (example or (comparison.of("tokenizer.kind") and source.kind == BYTE_LEVEL)):
        yield _against_source(model, source, build, example)
    elif not source and name == DEFAULT and (needed is None or needed.kind in (None, BYTE_LEVEL)):
        yield _without_source(model, build, example)


def _edit(names: Iterable[str]) -> Edit | None:
    return next((Edit("tokenizer.pre_tokenizer", name) for name in names), None)


def _unknown_name(model: ResolvedModel, names: Iterable[str], advice: str) -> Problem:
    cause = f"{state_of(model.metadata, keys.PRE_TOKENIZER)}, which is not a pre-tokenizer that the engine knows"
    return replace(unloadable(keys.PRE_TOKENIZER, cause, advice=advice), edit=_edit(names))


def both_results(example: Mismatch, other: str = "the source") -> str:
    applied, needed = map(example.quoted, (example.applied, example.needed))
    return f'the engine takes "{excerpt(example.text)}" as {applied} and {other} as {needed}'


def _evidence(model: ResolvedModel, example: Mismatch | None, other: str = "the source") -> str:
    state = f"{keys.PRE_TOKENIZER} {state_of(model.metadata, keys.PRE_TOKENIZER)}"
    return (
        f"{state}, so {both_results(example, other)}" if example else f"{state}, which is not how {other} splits text"
    )


def _without_source(model: ResolvedModel, build: Build, example: Mismatch | None) -> Problem:
    if (known := model.known_vocabulary) is None:
        evidence = (
            f"{keys.PRE_TOKENIZER} {state_of(model.metadata, keys.PRE_TOKENIZER)}, so the engine takes "
            '"it\'s (see)" as "it|\'|s| |(|see|)", where most models have "it|\'s| (|see|)"'
        )
        summary = "text is probably split into the wrong tokens"
        return warning(TOKENIZER_SPLIT, summary, evidence, NAME_THE_SOURCE)
    is_as_shipped = (
        known.shipped_bare_as == model.metadata.architecture and keys.PRE_TOKENIZER not in model.metadata.values
    )
    return Problem(
        TOKENIZER_SPLIT,
        _SUMMARY,
        _evidence(model, example, f"{known.name}, whose tokens these are,"),
        UPGRADE,
        edit=_edit(_intended_names(model, build)),
        severity="warning" if is_as_shipped else "error",
    )


def _intended_names(model: ResolvedModel, build: Build) -> list[str]:
    """The names in `build` for what the file's own `pre`, or else its well-known vocabulary, means."""
    known = model.known_vocabulary if lacks_pre(model.metadata) else None
    name = known.pre if known else pre_name(model.metadata)
    if name == DEFAULT or name not in pre_tokenizers(NEWEST):
        return []
    if name in pre_tokenizers(build):
        return [name]
    return [other for other, row in pre_tokenizers(build).items() if row == pre_tokenizers(NEWEST)[name]]


def _against_source(model: ResolvedModel, source: Tokenizer, build: Build, example: Mismatch | None) -> Problem:
    problem = Problem(TOKENIZER_SPLIT, _SUMMARY, _evidence(model, example))
    if model.source_tokenizer_mismatch:
        return replace(problem, advice=_choose_a_name(model, source))
    if names := _better_names(model, source, build):
        return replace(problem, edit=_edit(names))
    if _better_names(model, source, NEWEST):
        return replace(problem, advice=f"{UPGRADE}, because this build has no pre-tokenizer that fits")
    misfit = _misfit(model, source, build, pre_name(model.metadata))
    nearest = next(iter(_nearest_names(model, source)), DEFAULT)
    if _misfit(model, source, build, nearest).everyday_texts < misfit.everyday_texts:
        closest = "no pre-tokenizer gives the source's ids for every text; this comes closest: "
        return replace(problem, advice=Advice(closest, set_key(f"pre={nearest}")))
    is_better_in_newest = _misfit(model, source, NEWEST, pre_name(model.metadata)) < misfit
    advice = UPGRADE if is_better_in_newest else "llama.cpp has no pre-tokenizer that fits better"
    if misfit.everyday_texts >= _MANY_TEXTS:
        return replace(problem, advice=advice)
    return warning(TOKENIZER_SPLIT, "a few texts are split into the wrong tokens", problem.evidence, advice)


def _choose_a_name(model: ResolvedModel, source: Tokenizer) -> Advice:
    """Where the source and its well-known vocabulary disagree, and the GGUF follows neither."""
    assert model.known_vocabulary is not None
    exact = (name for name in _nearest_names(model, source) if not any(_misfit(model, source, NEWEST, name)))
    theirs = next(exact, None)
    otherwise = f"if the model was trained with the source's pre-tokenizer, use --set pre={theirs}; " if theirs else ""
    return Advice(f"{otherwise}if the source is damaged: ", set_key(f"pre={model.known_vocabulary.pre}"))


def _misfit(model: ResolvedModel, source: Tokenizer, build: Build, name: str) -> _Misfit:
    row = pre_tokenizers(build).get(name)
    if not (row and row.pre_tokenizer and source.pre_tokenizer):
        return _Misfit(1 << 16, 1 << 16, True)
    found = split_differences(source.pre_tokenizer, row.pre_tokenizer, model.vocabulary)
    merges = source.merges if not found and {row.ignores_merges, source.ignores_merges} == {True, False} else None
    ignores_wrongly = merges is not None and bool(unreachable(merges, model.vocabulary))
    return _Misfit(sum(parting.is_everyday for parting in found), len(found), ignores_wrongly)


def _nearest_names(model: ResolvedModel, source: Tokenizer) -> list[str]:
    """The names that fit the source best in the newest build. One that fits only by chance is none of them."""
    assert source.pre_tokenizer is not None
    ranks = {}
    for name, row in pre_tokenizers(NEWEST).items():
        differing = (
            sum(map(ne, row.pre_tokenizer.pieces, source.pre_tokenizer.pieces)) if row.pre_tokenizer else len(TEXTS)
        )
        if name != DEFAULT and differing <= _MOST_DIFFERING_TEXTS:
            ranks[name] = (_misfit(model, source, NEWEST, name), differing)
    best = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == best]


def _better_names(model: ResolvedModel, source: Tokenizer, build: Build) -> list[str]:
    """The names that give the source's ids, and do better in `build` than the file's. The best comes first."""
    current = _misfit(model, source, build, pre_name(model.metadata))
    usual = known.pre if (known := model.known_vocabulary) else None

    def is_better(name: str) -> bool:
        return not any(_misfit(model, source, NEWEST, name)) and _misfit(model, source, build, name) < current

    def preference(name: str) -> tuple[object, ...]:
        row, everywhere = pre_tokenizers(build)[name], [pre_tokenizers(each).get(name) for each in BUILDS]
        is_unlike = row.ignores_merges != bool(source.ignores_merges)
        return (
            _misfit(model, source, build, name),
            name != usual,
            everywhere.count(None),
            -everywhere.count(row),
            is_unlike,
        )

    return sorted(filter(is_better, _nearest_names(model, source)), key=preference)
