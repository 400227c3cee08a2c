"""llama.cpp and llama-server: the newest known build, and each older one."""

from dataclasses import replace
from functools import partial

from endmark.contract.terms import Kind
from endmark.profiles.builds import BUILDS, NEWEST, Build
from endmark.profiles.loader import applied_contract, load
from endmark.profiles.profile import Profile, Refused, Unknown, View
from endmark.profiles.templates import in_gguf
from endmark.profiles.tokenizing import applied_tokenizer, looks_both_ways
from endmark.read.gguf import keys
from endmark.read.reading import Reading
from endmark.text import excerpt

# For the engines that call its library, and not its server.
NO_PAIRS = dict.fromkeys(("pair", "prompt", "pooling"), "it has no call that scores a pair")


def unknown_tokenizer(reading: Reading) -> Unknown:
    return Unknown(f'it does not know the tokenizer "{excerpt(reading.metadata.text(keys.TOKENIZER_MODEL))}"')


def read(reading: Reading, kind: Kind, build: Build = NEWEST) -> View:
    if (loaded := load(reading.metadata, build)) is None:
        raise Refused(*unknown_tokenizer(reading).args)
    applied = applied_contract(reading.metadata, loaded)
    applied = replace(
        applied,
        template=in_gguf(reading, reading.own_rendering, applied.prefix),
        tokenizer=applied_tokenizer(reading.metadata, loaded),
        looks_both_ways=looks_both_ways(reading.metadata),
    )
    if reading.predicted and reading.source:
        # The converter keeps the tokenizer and the attention, and drops dense layers unless told otherwise.
        applied = replace(applied, tokenizer=reading.source.source.tokenizer, looks_both_ways=None, dense_layers=0)
    return View(
        applied, loaded, keys.ID_SLOTS, suffix_key=keys.SEP if loaded.always_wraps else keys.EOS, has_own_jinja=True
    )


def read_as_library(reading: Reading, kind: Kind) -> View:
    view = read(reading, kind)
    unknown = NO_PAIRS if kind == "reranker" else {}
    return view._replace(applied=replace(view.applied, pair=None, prompt=None, unknown=unknown))


_NEWEST = Profile(name="llama.cpp", read=read, takes_keys=True, template_flag="--chat-template-file")
PROFILES = (
    _NEWEST,
    *(
        _NEWEST._replace(name=f"llama.cpp@{build.name}", read=partial(read, build=build), only_if_chosen=True)
        for build in reversed(BUILDS[:-1])
    ),
)
