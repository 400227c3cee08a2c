"""`compare` walks the table of aspects, and an unknown value never compares equal."""

import sys
from types import SimpleNamespace

import pytest

import endmark
from endmark.checks.findings import Problem, Rule
from endmark.checks.resolve import resolve
from endmark.contract.aspects import ASPECTS, Aspect
from endmark.contract.compare import compare
from endmark.contract.values import (
    NOT_APPLICABLE,
    AppliedContract,
    AppliedStops,
    ChatOpening,
    ChatPrefix,
    Known,
    NeededContract,
    NeededStops,
    Unknown,
)
from endmark.engines.registry import PROFILES
from endmark.locate.loader import load_one
from support.headers import healthy_chat
from support.ollama import GO_CHATML, write_ollama_model
from support.random_models import random_model

STOPS = AppliedStops((1, 2))


@pytest.mark.parametrize(
    ("applied", "expected"),
    [
        ({}, []),
        ({"stop": AppliedStops((1, 3, 4))}, []),
        ({"stop": AppliedStops((1,))}, [("stop", "missing", (2,))]),
        ({"stop": AppliedStops((1, 2), by_chance=frozenset({2}))}, [("stop", "missing", (2,))]),
        ({"stop": AppliedStops((1, 2, 9))}, [("stop", "text", (9,))]),
        ({"prefix": (5,), "prefix.chat": ChatPrefix(adds=(5,), strips=(5,))}, []),
        ({"prefix": (5,), "prefix.chat": ChatPrefix(adds=(5,))}, [("prefix.chat", "doubled", ())]),
        ({"prefix.chat": ChatPrefix(strips=(5,))}, [("prefix.chat", "missing", ())]),
        ({"suffix": (1,)}, [("suffix", "unwanted", ())]),
    ],
)
def test_what_is_tolerated(applied, expected):
    stops = NeededStops((1, 2), alternatives={2: frozenset({2, 3})}, why_harmful={9: "text"}.get)
    needed = NeededContract(
        {"stop": stops, "prefix": (), "prefix.chat": ChatOpening((5, 6)), "suffix": ()}, kind="chat"
    )
    found = compare(needed, AppliedContract({"stop": STOPS, "prefix": (), "suffix": (), **applied}))
    assert [(each.aspect, each.how, each.tokens) for each in found.differences] == expected


@pytest.mark.parametrize(
    ("needed", "applied", "outcome"),
    [
        ({"eos": 1}, {"eos": 1}, {"compared"}),
        ({"eos": 1}, {"eos": 2}, {"compared", "differs"}),
        ({"eos": 1}, {}, {"not compared"}),
        ({}, {"eos": 1}, {"not compared"}),
        ({"eos": Unknown("a")}, {"eos": Unknown("a")}, {"not compared"}),
        ({"eos": Unknown("a", assumed=Known(1))}, {"eos": 1}, {"not compared"}),
        ({"eos": Unknown("a", assumed=Known(1))}, {"eos": 2}, {"not compared", "differs"}),
        ({"eos": NOT_APPLICABLE}, {}, set()),
    ],
)
def test_known_unknown_and_not_applicable(needed, applied, outcome):
    found = compare(NeededContract(needed, kind="chat"), AppliedContract(applied))
    states = {
        "compared": "eos" in [aspect.name for aspect in found.compared],
        "not compared": "eos" in [each.aspect.name for each in found.not_compared],
        "differs": found.of("eos"),
    }
    assert set(filter(states.get, states)) == outcome


def test_a_new_aspect_is_one_module_and_one_line(bench, monkeypatch, request):
    rule = Rule("rope-wrong: A made-up rule.")
    module = SimpleNamespace(
        needed=lambda model: {"rope": 10_000},
        explain=lambda model, comparison: (Problem(rule, "wrong", str(d.applied)) for d in comparison.of("rope")),
    )
    monkeypatch.setitem(sys.modules, "endmark.checks.rope", module)
    ASPECTS.append(Aspect("rope", "the RoPE base", ("chat",)))
    request.addfinalizer(ASPECTS.pop)
    file, profile = bench.file(healthy_chat()), PROFILES["llama.cpp"]
    assert "the RoPE base" in endmark.check(file).skipped[0].reason
    stating_it = profile._replace(read=lambda *arguments: profile.read(*arguments).updated({"rope": 500}))
    monkeypatch.setitem(PROFILES, "llama.cpp", stating_it)
    assert [(each.rule, each.evidence) for each in endmark.check(file).findings] == [("rope-wrong", "500")]


def written(bench, seed, monkeypatch):
    """A random model as a GGUF and in Ollama's store, and its source if it has one."""
    model, parts = random_model(seed)
    monkeypatch.setenv("OLLAMA_MODELS", str(store := bench.folder / "store"))
    write_ollama_model(store, "m", model, **({"template": GO_CHATML} if seed % 2 else {}))
    return bench.file(model), "ollama:m", parts and bench.source(**parts)


@pytest.mark.parametrize("seed", range(16))
def test_every_aspect_is_compared_or_listed_as_skipped(bench, seed, monkeypatch):
    file, in_ollama, folder = written(bench, seed, monkeypatch)
    for name, source in (file, folder), (in_ollama, folder), *([(folder, None)] if folder else []):
        model = resolve(load_one(name, source, None, None).loaded)
        for engine in PROFILES:
            listed = " ".join(each.reason for each in endmark.check(name, source=source, engines=[engine]).skipped)
            needed, applied = model.needed, model.view(engine).applied
            for aspect in (each for each in ASPECTS if model.kind in each.kinds):
                values = needed[aspect.name], applied[aspect.name]
                is_settled = NOT_APPLICABLE in values or all(isinstance(value, Known) for value in values)
                assert is_settled or aspect.label in listed or "nothing could be verified" in listed, (
                    engine,
                    aspect.name,
                )


@pytest.mark.parametrize("seed", range(48))
def test_a_repair_that_changes_what_an_engine_does_shows_in_diff(bench, seed, monkeypatch):
    file, _, source = written(bench, seed, monkeypatch)
    for number, engine in enumerate(PROFILES):
        repair = endmark.fix(file, source=source, engines=[engine])
        # The engine ignores such a key, and may have fallen back on the right token.
        if any(
            each.fixable and each.summary.partition(" in ")[0] != "the key is ignored"
            for each in repair.before.findings
        ):
            fixed = endmark.fix(file, source=source, engines=[engine], output=bench.folder / f"{number}.gguf").output
            assert endmark.diff(file, fixed, engine=engine, source=source), (engine, repair.edits)
            assert endmark.diff(fixed, fixed, engine=engine, source=source) == []
