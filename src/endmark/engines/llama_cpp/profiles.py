"""llama.cpp and llama-server: the newest known build, and each older one."""

from dataclasses import replace
from functools import partial

from endmark.contract.values import Kind
from endmark.engines.llama_cpp.builds import BUILDS, NEWEST, Build
from endmark.engines.llama_cpp.tokenization import applied_tokenizer, is_bidirectional
from endmark.engines.llama_cpp.vocab import applied_contract, load
from endmark.engines.profile import Profile, Refused, Unknown, View
from endmark.engines.templates import in_gguf
from endmark.formats.gguf import keys
from endmark.formats.loaded_model import LoadedModel
from endmark.text import excerpt

# For the engines that call its library, and not its server.
NO_PAIRS = dict.fromkeys(("pair", "prompt", "pooling"), "it has no call that scores a pair")


def unknown_tokenizer(loaded: LoadedModel) -> Unknown:
    return Unknown(f'it does not know the tokenizer "{excerpt(loaded.metadata.text(keys.TOKENIZER_MODEL))}"')


def read(loaded: LoadedModel, kind: Kind, build: Build = NEWEST) -> View:
    if (llama_vocab := load(loaded.metadata, build)) is None:
        raise Refused(*unknown_tokenizer(loaded).args)
    applied = applied_contract(loaded.metadata, llama_vocab)
    applied = replace(
        applied,
        template=in_gguf(loaded, loaded.own_rendering, applied.prefix),
        tokenizer=applied_tokenizer(loaded.metadata, llama_vocab),
        is_bidirectional=is_bidirectional(loaded.metadata),
    )
    if loaded.is_hf_folder and loaded.source:
        # The converter keeps the tokenizer and the attention, and drops dense layers unless told otherwise.
        applied = replace(applied, tokenizer=loaded.source.source.tokenizer, is_bidirectional=None, dense_layers=0)
    return View(
        applied,
        llama_vocab,
        keys.ID_SLOTS,
        suffix_key=keys.SEP if llama_vocab.always_wraps else keys.EOS,
        has_own_jinja=True,
    )


def read_as_library(loaded: LoadedModel, kind: Kind) -> View:
    view = read(loaded, kind)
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
