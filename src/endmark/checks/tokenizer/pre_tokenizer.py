"""`tokenizer.ggml.pre`, which says where a BPE vocabulary's text is cut before any merging."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import ne
from typing import NamedTuple

from endmark.checks.model import ResolvedModel
from endmark.checks.preconditions.tokenizer_keys import RESTORE, state_of, unloadable
from endmark.checks.rule import NAME_THE_SOURCE, Fault, Rule, warning
from endmark.checks.tokenizer.needed import lacks_pre
from endmark.contract.compare import Differences
from endmark.contract.merges import unreachable
from endmark.contract.pre_tokenization import TEXTS, split_differences
from endmark.contract.tokenizer import BYTE_LEVEL, Mismatch, Tokenizer
from endmark.engines.llama_cpp import vocab
from endmark.engines.llama_cpp.builds import BUILDS, NEWEST, Build
from endmark.engines.llama_cpp.pre_tokenizers import DEFAULT, pre_tokenizers
from endmark.engines.llama_cpp.tokenization import pre_name, reads_pre
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_flag, set_text
from endmark.formats.gguf.metadata import Edit
from endmark.formats.gguf.values import ValueType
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


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    metadata, needed = model.metadata, model.needed.tokenizer
    if (
        not (view.llama_vocab and view.applied.tokenizer and reads_pre(metadata, view.llama_vocab.build))
        or model.facts.is_hf_folder
    ):
        return
    build, name = view.llama_vocab.build, pre_name(metadata)
    found = [
        each.example for aspect in ("pre_tokenizer", "ignores_merges") for each in differences.of(f"tokenizer.{aspect}")
    ]
    example = found[0] if found else None
    source = needed if model.source and model.source.tokenizer.pre_tokenizer else None
    value = metadata.values.get(keys.PRE_TOKENIZER)
    if model.facts.is_overridden(keys.PRE_TOKENIZER):
        yield from _against_the_user(model, build, example)
    elif name not in pre_tokenizers(build) or (value and value.type is not ValueType.STRING):
        names = _better_names(model, source, build) if source else _intended_names(model, build)
        cause = f"{state_of(model, keys.PRE_TOKENIZER)}, which is no name that the engine knows"
        cure = _UPGRADE if name != DEFAULT else RESTORE
        if model.source_departure and source:
            names, cure = [], _choose_a_name(model, source)
        yield unloadable(keys.PRE_TOKENIZER, cause, _edits(model, names), cure)
    elif source and (example or (differences.of("tokenizer.kind") and source.kind == BYTE_LEVEL)):
        yield _against_source(model, source, build, example)
    elif not source and name == DEFAULT and (needed is None or needed.kind in (None, BYTE_LEVEL)):
        yield _without_source(model, build, example)


def for_all_builds(fault: Fault, model: ResolvedModel, chosen: Iterable[str]) -> Fault:
    """The fault without its edits, if they write a name that one of the chosen engines refuses."""
    for name in (edit.value.data for edit in fault.edits if edit.key == keys.PRE_TOKENIZER and edit.value):
        for view in map(model.view, chosen):
            if view.llama_vocab and name not in pre_tokenizers(view.llama_vocab.build):
                return replace(fault, edits=(), cure=f'"{name}" fits, but {view.name} does not know that name')
    return fault


def shown_both_ways(example: Mismatch, other: str = "the source") -> str:
    applied, needed = map(example.quoted, (example.applied, example.needed))
    return f'the engine takes "{excerpt(example.text)}" as {applied} and {other} as {needed}'


def _evidence(model: ResolvedModel, example: Mismatch | None, other: str = "the source") -> str:
    state = f"{keys.PRE_TOKENIZER} {state_of(model, keys.PRE_TOKENIZER)}"
    return f"{state}, so {shown_both_ways(example, other)}" if example else f"{state}, which is not how {other} cuts"


def _without_source(model: ResolvedModel, build: Build, example: Mismatch | None) -> Fault:
    if (known := model.facts.known_vocabulary) is None:
        evidence = (
            f'{keys.PRE_TOKENIZER} {state_of(model, keys.PRE_TOKENIZER)}, so the engine takes "it\'s (see)" as '
            '"it|\'|s| |(|see|)", where most models have "it|\'s| (|see|)"'
        )
        return warning(
            TOKENIZER_SPLIT, "text is probably cut at other places than in training", evidence, NAME_THE_SOURCE
        )
    evidence = _evidence(model, example, f"{known.name}, whose tokens these are,")
    is_as_shipped = (
        known.shipped_bare_as == model.metadata.architecture and keys.PRE_TOKENIZER not in model.metadata.values
    )
    edits = _edits(model, _intended_names(model, build))
    return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, edits, _UPGRADE, severity="warning" if is_as_shipped else "error")


def _intended_names(model: ResolvedModel, build: Build) -> list[str]:
    """The names in `build` for what the file's own `pre`, or else its well-known vocabulary, means."""
    known = model.facts.known_vocabulary if lacks_pre(model.metadata) else None
    name = known.pre if known else pre_name(model.metadata)
    if name == DEFAULT or name not in pre_tokenizers(NEWEST):
        return []
    if name in pre_tokenizers(build):
        return [name]
    return [other for other, row in pre_tokenizers(build).items() if row == pre_tokenizers(NEWEST)[name]]


def _against_source(model: ResolvedModel, source: Tokenizer, build: Build, example: Mismatch | None) -> Fault:
    evidence = _evidence(model, example)
    if model.source_departure:
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=_choose_a_name(model, source))
    if names := _better_names(model, source, build):
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, _edits(model, names))
    if _better_names(model, source, NEWEST):
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=f"{_UPGRADE}, as this build has no name that fits")
    misfit = _misfit(model, source, build, pre_name(model.metadata))
    cure = (
        _UPGRADE
        if _misfit(model, source, NEWEST, pre_name(model.metadata)) < misfit
        else "llama.cpp has no name that fits better"
    )
    nearest = next(iter(_nearest_names(model, source)), DEFAULT)
    if _misfit(model, source, build, nearest).everyday_texts < misfit.everyday_texts:
        cure = f"no name gives the source's ids for every text; this comes closest: `endmark fix --set pre={nearest}`"
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=cure)
    if misfit.everyday_texts >= _MANY_TEXTS:
        return Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, cure=cure)
    return warning(TOKENIZER_SPLIT, "a few texts reach the model as other tokens than in training", evidence, cure)


def _against_the_user(model: ResolvedModel, build: Build, example: Mismatch | None) -> Iterator[Fault]:
    chosen = pre_name(model.facts.stated)
    if pre_name(model.metadata) not in pre_tokenizers(build):
        cause = f"{state_of(model, keys.PRE_TOKENIZER)}, which is no name that the engine knows"
        yield unloadable(keys.PRE_TOKENIZER, cause, _edits(model, {chosen} & pre_tokenizers(build).keys()), _UPGRADE)
    elif example and chosen != pre_name(model.metadata):
        evidence = _evidence(model, example, f"--set pre={chosen}")
        yield Fault(TOKENIZER_SPLIT, _SUMMARY, evidence, (set_text(keys.PRE_TOKENIZER, chosen),))


def _choose_a_name(model: ResolvedModel, source: Tokenizer) -> str:
    """Where the source and its well-known vocabulary disagree, and the GGUF follows neither."""
    assert model.facts.known_vocabulary is not None
    theirs = next(
        (name for name in _nearest_names(model, source) if not any(_misfit(model, source, NEWEST, name))), None
    )
    otherwise = f"if the model was trained as the source splits, use --set pre={theirs}; " if theirs else ""
    return f"{otherwise}if the source is damaged: `endmark fix --set pre={model.facts.known_vocabulary.pre}`"


def _misfit(model: ResolvedModel, source: Tokenizer, build: Build, name: str) -> _Misfit:
    row = pre_tokenizers(build).get(name)
    if not (row and row.pre_tokenizer and source.pre_tokenizer):
        return _Misfit(1 << 16, 1 << 16, True)
    found = split_differences(source.pre_tokenizer, row.pre_tokenizer, model.vocabulary)
    merges = source.merges if not found and {row.ignores_merges, source.ignores_merges} == {True, False} else None
    whole_words = merges is not None and bool(unreachable(merges, model.vocabulary))
    return _Misfit(sum(parting.is_everyday for parting in found), len(found), whole_words)


def _nearest_names(model: ResolvedModel, source: Tokenizer) -> list[str]:
    """The names that fit the source best in the newest build. One that fits only by chance is none of them."""
    assert source.pre_tokenizer is not None
    ranks = {}
    for name, row in pre_tokenizers(NEWEST).items():
        other_cuts = (
            sum(map(ne, row.pre_tokenizer.pieces, source.pre_tokenizer.pieces)) if row.pre_tokenizer else len(TEXTS)
        )
        if name != DEFAULT and other_cuts <= _MOST_OTHER_CUTS:
            ranks[name] = (_misfit(model, source, NEWEST, name), other_cuts)
    best = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == best]


def _better_names(model: ResolvedModel, source: Tokenizer, build: Build) -> list[str]:
    """The names that give the source's ids, and do better in `build` than the file's. The best comes first."""
    current = _misfit(model, source, build, pre_name(model.metadata))
    usual = known.pre if (known := model.facts.known_vocabulary) else None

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


def _edits(model: ResolvedModel, names: Iterable[str]) -> tuple[Edit, ...]:
    """A name also brings defaults for the flags. Those that a meaningful name gave stay as they were."""
    if (name := next(iter(names), None)) is None:
        return ()
    edit = set_text(keys.PRE_TOKENIZER, name)
    before, after = model.facts.llama_vocab, vocab.load(model.metadata.edited([edit]), NEWEST)
    if model.source or lacks_pre(model.metadata) or not (before and after):
        return (edit,)
    return edit, *(set_flag(flag, flag in before.flags) for flag in sorted(before.flags ^ after.flags))
