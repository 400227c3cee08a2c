"""transformers 5.27, given a source folder or `gguf_file`."""

import re
from dataclasses import replace

from endmark.contract.values import AppliedContract, Kind
from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.engines.hf_files import read_source_files
from endmark.engines.llama_cpp.profiles import NO_PAIRS, unknown_tokenizer
from endmark.engines.profile import Profile, View
from endmark.engines.templates import in_gguf
from endmark.formats.gguf import keys
from endmark.formats.loaded_model import LoadedModel

_TOKENIZERS = ("llama", "gpt2", "t5", "gemma4")
_ID_KEYS = (keys.BOS, keys.EOS, keys.UNK, keys.PAD)
_IN_BYTE_ALPHABET = re.compile("[!-~¡-¬®-Ń]*")
_GEMMA4_STOP = (1, 50, 106)


def _in_a_folder(loaded: LoadedModel, kind: Kind) -> View:
    # `generate` ignores the tokenizer's EOS.
    view = read_source_files(loaded, kind, lambda source, _: source.loaded_eos_ids.usual)
    if loaded.source and (ends := loaded.source.source.ends).generation is None and not ends.has_config:
        unknown = {"stop": "it stops as the base model's files say, and the folder has no config.json"}
        return view._replace(applied=replace(view.applied, unknown={**view.applied.unknown, **unknown}))
    return view


def _read(loaded: LoadedModel, kind: Kind) -> View:
    return _in_a_folder(loaded, kind) if loaded.is_hf_folder else read_gguf(loaded, kind)


def read_gguf(loaded: LoadedModel, kind: Kind) -> View:
    """`get_gguf_tokenizer` and `load_gguf_checkpoint`."""
    metadata, model = loaded.metadata, loaded.metadata.text(keys.TOKENIZER_MODEL)
    if model not in _TOKENIZERS:
        raise unknown_tokenizer(loaded)
    bos, eos = metadata.token(keys.BOS), metadata.token(keys.EOS)
    stated_bos, stated_eos = metadata.flag(keys.ADD_BOS), metadata.flag(keys.ADD_EOS)
    add_bos = model != "gemma4" and (model == "llama" if stated_bos is None else stated_bos)
    add_eos = (model == "t5" and stated_bos is None) if stated_eos is None else stated_eos
    stop = () if eos is None else (eos,)
    applied = AppliedContract(
        prefix=(bos,) if add_bos and bos is not None else (),
        suffix=stop if add_eos else (),
        stop=_GEMMA4_STOP if metadata.architecture == "gemma4" else stop,
        eos=eos,
        template=in_gguf(loaded, loaded.own_rendering, ()),
        lost_markers=_lost_markers(metadata.vocabulary) if model == "gpt2" else (),
        unknown=NO_PAIRS if kind == "reranker" else {"pooling": "it leaves the pooling to its caller"},
    )
    return View(applied, id_keys=_ID_KEYS)


def _lost_markers(vocabulary: Vocabulary) -> tuple[int, ...]:
    """`add_gguf_special_tokens` leaves out the CONTROL tokens that are not spelled in the alphabet of bytes."""
    return tuple(
        token
        for text, token in vocabulary.matched_whole.items()
        if vocabulary.type(token) == TokenType.CONTROL and not _IN_BYTE_ALPHABET.fullmatch(text)
    )


PROFILE = Profile(
    name="transformers",
    read=_read,
    stop_cure="use endmark.for_transformers(), or `endmark export`, or pass eos_token_id={ids} to generate()",
    runs_sources=True,
)
