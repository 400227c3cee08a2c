"""Compares a llama.cpp profile with the real library, on headers drawn at random."""

import random

import endmark
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.llama_cpp.vocab import load_vocab
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.gguf.reader import read_header
from support.headers import CONTROL, NORMAL, ORDINARY, USER_DEFINED, Model

NAMES = sorted(
    {*NEWEST.stop_names, *(name for names in NEWEST.names_by_key.values() for name in names), *NEWEST.spares_s_with}
    | {"<|plamo:eos|>", "<|user|>", "<|observation|>", "<|end_of_turn|>", "<|EOT|>", "<|eos|>", "<x>", "<y>"}
)
PRE_TOKENIZERS = sorted(
    {*NEWEST.flags_by_pre, *NEWEST.pre_without_bos, *NEWEST.pre_forcing_bos, "flint", "qwen2", "smollm", "default"}
)
PAIRED_NAMES = [
    "<|end|>",
    "<|call|>",
    "<|calls|>",
    "<|return|>",
    "<|flush|>",
    "</s>",
    "<|tool_response>",
    "<|plamo:eos|>",
]


def generated_models(count):
    yield from (Model(name, eos=0) for name in NAMES)
    yield from (Model("<|user|>", "<x>", pre=pre, bos="<x>") for pre in PRE_TOKENIZERS)
    yield from (Model("<x>", pre=pre, add_bos=True) for pre in PRE_TOKENIZERS)
    draw = random.Random(0)
    for _ in range(count):
        tokenizer = draw.choice(sorted(ORDINARY))
        names = {*draw.sample(NAMES, 4), *draw.sample(PAIRED_NAMES, draw.randrange(5))}
        names = sorted(names - {text for text, _ in ORDINARY[tokenizer]})
        slots = draw.sample(["bos", "eos", "eot", "eom", "sep", "fim_pad", "fim_rep", "fim_sep"], draw.randrange(6))
        keys = {slot: draw.choice([*names, 3, 99999]) for slot in slots}
        keys |= {flag: draw.random() < 0.5 for flag in ("add_bos", "add_eos", "add_sep") if draw.random() < 0.5}
        specials = [(name, draw.choice([CONTROL, NORMAL, USER_DEFINED])) for name in names]
        yield Model(*specials, tokenizer=tokenizer, **keys)


def compare(path, engine, build, oracle):
    """Checks the profile if the library runs. False if it does not, and neither an abort nor a refusal was foreseen."""
    real = oracle(path)
    aborts = any(
        finding.rule in ("flag-aborts", "tokenizer-unloadable")
        for finding in endmark.check(path, engines=[engine]).findings
        if engine in finding.engines
    )
    if real is None:
        return aborts
    assert not aborts
    applied = endmark.show(path).engines[engine]
    with path.open("rb") as stream:
        by_chance = load_vocab(Metadata.from_header(read_header(stream, path.stat().st_size, "")), build).by_chance
    assert set(applied.stop) - by_chance == set(real["stop"]) - by_chance
    assert [*applied.prefix, *real["plain"], *applied.suffix] == real["wrapped"]
    return True


def compare_generated(folder, engine, build, oracle, count=250):
    for model in generated_models(count):
        path = model.write(folder / "generated.gguf")
        try:
            accounted_for = compare(path, engine, build, oracle)
        except AssertionError as error:
            error.add_note(f"{model.tokenizer} {model.tokens[len(ORDINARY[model.tokenizer]) :]} {model.values}")
            raise
        assert accounted_for, f"{model.tokenizer} {model.values}"
