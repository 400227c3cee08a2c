"""`tokenizer.ggml.pre`, which says where a BPE vocabulary's text is cut before any merging."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import ne
from typing import NamedTuple

from endmark.contract.compare import Differences
from endmark.contract.merging import unreachable
from endmark.contract.splitting import TEXTS, partings
from endmark.contract.tokenizer import BYTE_LEVEL, Mismatch, Tokenizer
from endmark.profiles import loader
from endmark.profiles.builds import BUILDS, NEWEST, Build
from endmark.profiles.pre_tokenizers import DEFAULT, pre_tokenizers
from endmark.profiles.profile import View
from endmark.profiles.tokenizing import pre_name, reads_pre
from endmark.read.gguf import keys
from endmark.read.gguf.edits import set_flag, set_text
from endmark.read.gguf.metadata import Edit
from endmark.read.gguf.values import ValueType
from endmark.resolve.case import Case
from endmark.resolve.tokenizer import lacks_pre
from endmark.rules.rule import NAME_THE_SOURCE, Fault, Rule, warning
from endmark.rules.tokenizer_keys import RESTORE, state_of, unloadable
from endmark.text import excerpt

TOKENIZER_SPLIT = Rule("""tokenizer-split: Text is cut at other places than in training, so the model gets other tokens.
    `pre` is absent, `default`, or does not do what the source's tokenizer.json does. Names are judged by what they
    do, and only where a token lies across a cut. The repair writes a name that gives the source's ids and that the
    chosen builds know, unless the source may be damaged (`source-tokenizer`). Without a source it does so for a
    well-known vocabulary, and for any other this is a doubt. It is a warning
    where no name fits better and few texts are touched.""")

_SUMMARY = "words, numbers and punctuation reach the model as tokens that it was not trained on"
_UPGRADE = "use a newer llama.cpp"
# From this many everyday texts on, a fault is an error even if no name cures it.
_MANY_TEXTS = 3
_MOST_OTHER_CUTS = len(TEXTS) // 2


class _Misfit(NamedTuple):
    """How badly a name fits a source. The less the better, in this order."""

    everyday_texts: int
    texts: int
    whole_words: bool


def check(case: Case, view: View, differences: Differences) -> Iterator[Fault]:
    metadata, needed = case.metadata, case.needed.tokenizer
    if not (view.loaded and view.applied.tokenizer and reads_pre(metadata, view.loaded.build)) or case.facts.predicted:
        return
    build, name = view.loaded.build, pre_name(metadata)
    found = [
        each.example for aspect in ("splitter", "ignores_merges") for each in differences.of(f"tokenizer.{aspect}")
    ]
    example = found[0] if found else None
    source = needed if case.source and case.source.tokenizer.splitter else None
    value = metadata.values.get(keys.PRE_TOKENIZER)
    if case.facts.is_overridden(keys.PRE_TOKENIZER):
        yield from _against_the_user(case, build, example)
    elif name not in pre_tokenizers(build) or (value and value.type is not ValueType.STRING):
        names = _better_names(case, source, build) if source else _intended_names(case, build)
        cause = f"{state_of(case, keys.PRE_TOKENIZER)}, which is no name that the engine knows"
        cure = _UPGRADE if name != DEFAULT else RESTORE
        if case.source_departure and source:
            names, cure = [], _choose_a_name(case, source)
        yield unloadable(keys.PRE_TOKENIZER, cause, _edits(case, names), cure)
    elif source and (example or (differences.of("tokenizer.kind") and source.kind == BYTE_LEVEL)):
        yield _against_source(case, source, build, example)
    elif not source and name == DEFAULT and (needed is None or needed.kind in (None, BYTE_LEVEL)):
        yield _without_source(case, build, example)


def for_all_builds(fault: Fault, case: Case, chosen: Iterable[str]) -> Fault:
    """The fault without its edits, if they write a name that one of the chosen engines refuses."""
    for name in (edit.value.data for edit in fault.edits if edit.key == keys.PRE_TOKENIZER and edit.value):
        for view in map(case.view, chosen):
            if view.loaded and name not in pre_tokenizers(view.loaded.build):
                return replace(fault, edits=(), cure=f'"{name}" fits, but {view.name} does not know that name')
    return fault


def shown_both_ways(example: Mismatch, other: str = "the source") -> str:
    applied, needed = map(example.quoted, (example.applied, example.needed))
    return f'the engine takes "{excerpt(example.text)}" as {applied} and {other} as {needed}'


def _evidence(case: Case, example: Mismatch | None, other: str = "the source") -> str:
    state = f"{keys.PRE_TOKENIZER} {state_of(case, keys.PRE_TOKENIZER)}"
    return f"{state}, so {shown_both_ways(example, other)}" if example else f"{state}, which is not how {other} cuts"


def _without_source(case: Case, build: Build, example: Mismatch | None) -> Fault:
    if (known := case.facts.known_vocabulary) is None:
        evidence = (
            f'{keys.PRE_TOKENIZER} {state_of(case, keys.PRE_TOKENIZER)}, so the engine takes "it\'s (see)" as '
            '"it|\'|s| |(|see|)", where most models have "it|\'s| (|see|)"'
        )
        return warning(
            TOKENIZER_SPLIT, "text is probably cut at other places than in training", evidence, NAME_THE_SOURCE
        )
    evidence = _evidence(case, example, f"{known.name}, whose tokens these are,")
    is_as_shipped = (
        known.shipped_bare_as == case.metadata.architecture and keys.PRE_TOKENIZER not in case.metadata.values
    )
    edits = _edits(case, _intended_names(case, build))
    return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, edits, _UPGRADE, severity="warning" if is_as_shipped else "error")


def _intended_names(case: Case, build: Build) -> list[str]:
    """The names in `build` for what the file's own `pre`, or else its well-known vocabulary, means."""
    known = case.facts.known_vocabulary if lacks_pre(case.metadata) else None
    name = known.pre if known else pre_name(case.metadata)
    if name == DEFAULT or name not in pre_tokenizers(NEWEST):
        return []
    if name in pre_tokenizers(build):
        return [name]
    return [other for other, row in pre_tokenizers(build).items() if row == pre_tokenizers(NEWEST)[name]]


def _against_source(case: Case, source: Tokenizer, build: Build, example: Mismatch | None) -> Fault:
    evidence = _evidence(case, example)
    if case.source_departure:
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=_choose_a_name(case, source))
    if names := _better_names(case, source, build):
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, _edits(case, names))
    if _better_names(case, source, NEWEST):
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=f"{_UPGRADE}, as this build has no name that fits")
    misfit = _misfit(case, source, build, pre_name(case.metadata))
    cure = (
        _UPGRADE
        if _misfit(case, source, NEWEST, pre_name(case.metadata)) < misfit
        else "llama.cpp has no name that fits better"
    )
    nearest = next(iter(_nearest_names(case, source)), DEFAULT)
    if _misfit(case, source, build, nearest).everyday_texts < misfit.everyday_texts:
        cure = f"no name gives the source's ids for every text; this comes closest: `endmark fix --set pre={nearest}`"
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=cure)
    if misfit.everyday_texts >= _MANY_TEXTS:
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=cure)
    return warning(TOKENIZER_SPLIT, "a few texts reach the model as other tokens than in training", evidence, cure)


def _against_the_user(case: Case, build: Build, example: Mismatch | None) -> Iterator[Fault]:
    chosen = pre_name(case.facts.stated)
    if pre_name(case.metadata) not in pre_tokenizers(build):
        cause = f"{state_of(case, keys.PRE_TOKENIZER)}, which is no name that the engine knows"
        yield unloadable(keys.PRE_TOKENIZER, cause, _edits(case, {chosen} & pre_tokenizers(build).keys()), _UPGRADE)
    elif example and chosen != pre_name(case.metadata):
        evidence = _evidence(case, example, f"--set pre={chosen}")
        yield Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, (set_text(keys.PRE_TOKENIZER, chosen),))


def _choose_a_name(case: Case, source: Tokenizer) -> str:
    """Where the source and its well-known vocabulary disagree, and the GGUF follows neither."""
    assert case.facts.known_vocabulary is not None
    theirs = next((name for name in _nearest_names(case, source) if not any(_misfit(case, source, NEWEST, name))), None)
    otherwise = f"if the model was trained as the source splits, use --set pre={theirs}; " if theirs else ""
    return f"{otherwise}if the source is damaged: `endmark fix --set pre={case.facts.known_vocabulary.pre}`"


def _misfit(case: Case, source: Tokenizer, build: Build, name: str) -> _Misfit:
    row = pre_tokenizers(build).get(name)
    if not (row and row.splitter and source.splitter):
        return _Misfit(1 << 16, 1 << 16, True)
    found = partings(source.splitter, row.splitter, case.vocabulary)
    merges = source.merges if not found and {row.ignores_merges, source.ignores_merges} == {True, False} else None
    whole_words = merges is not None and bool(unreachable(merges, case.vocabulary))
    return _Misfit(sum(parting.is_everyday for parting in found), len(found), whole_words)


def _nearest_names(case: Case, source: Tokenizer) -> list[str]:
    """The names that fit the source best in the newest build. One that fits only by chance is none of them."""
    assert source.splitter is not None
    ranks = {}
    for name, row in pre_tokenizers(NEWEST).items():
        other_cuts = sum(map(ne, row.splitter.pieces, source.splitter.pieces)) if row.splitter else len(TEXTS)
        if name != DEFAULT and other_cuts <= _MOST_OTHER_CUTS:
            ranks[name] = (_misfit(case, source, NEWEST, name), other_cuts)
    best = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == best]


def _better_names(case: Case, source: Tokenizer, build: Build) -> list[str]:
    """The names that give the source's ids, and do better in `build` than the file's. The best comes first."""
    current = _misfit(case, source, build, pre_name(case.metadata))
    usual = known.pre if (known := case.facts.known_vocabulary) else None

    def is_better(name: str) -> bool:
        return not any(_misfit(case, source, NEWEST, name)) and _misfit(case, source, build, name) < current

    def preference(name: str) -> tuple[object, ...]:
        row, everywhere = pre_tokenizers(build)[name], [pre_tokenizers(each).get(name) for each in BUILDS]
        is_unlike = row.ignores_merges != bool(source.ignores_merges)
        return (
            _misfit(case, source, build, name),
            name != usual,
            everywhere.count(None),
            -everywhere.count(row),
            is_unlike,
        )

    return sorted(filter(is_better, _nearest_names(case, source)), key=preference)


def _edits(case: Case, names: Iterable[str]) -> tuple[Edit, ...]:
    """A name also brings defaults for the flags. Those that a meaningful name gave stay as they were."""
    if (name := next(iter(names), None)) is None:
        return ()
    edit = set_text(keys.PRE_TOKENIZER, name)
    before, after = case.facts.loaded, loader.load(case.metadata.edited([edit]), NEWEST)
    if case.source or lacks_pre(case.metadata) or not (before and after):
        return (edit,)
    return edit, *(set_flag(flag, flag in before.flags) for flag in sorted(before.flags ^ after.flags))
