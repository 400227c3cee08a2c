"""transformers 5.27, given a Hugging Face folder or `gguf_file`."""

import re

from endmark.advice import Advice, Command
from endmark.contract.tokenizer import BYTE_LEVEL, Tokenizer
from endmark.contract.values import NOT_APPLICABLE, AppliedContract, AppliedStops, Kind, Known, SplitTokens, Unknown
from endmark.contract.vocabulary import TokenType, Vocabulary
from endmark.engines.chat_templates import gguf_template
from endmark.engines.hf_files import HF_TOKENIZER, read_hf_files
from endmark.engines.llama_cpp.profiles import CANNOT_RERANK, does_not_know_tokenizer
from endmark.engines.llama_cpp.tokenization import array_under
from endmark.engines.profile import CannotPredict, EngineView, Profile
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import LoadedModel
from endmark.models.architectures import GEMMA4

_TOKENIZER_TYPES = ("llama", "gpt2", "t5", "gemma4")
_ID_KEYS = (keys.BOS, keys.EOS, keys.UNK, keys.PAD)
_IN_BYTE_ALPHABET = re.compile("[!-~¡-¬®-Ń]*")
# Stop tokens that it sets whatever the keys say.
_FIXED_STOPS = {GEMMA4: (1, 50, 106)}


def _read(model: LoadedModel, kind: Kind) -> EngineView:
    return _read_folder(model, kind) if model.is_hf_folder else read_gguf(model, kind)


def _read_folder(model: LoadedModel, kind: Kind) -> EngineView:
    # `generate` ignores the tokenizer's EOS.
    view = read_hf_files(model, kind, lambda source, _: source.loaded_eos_ids.usual)
    if model.source and (ids := model.source.base_eos_ids) is not None:
        return view.updated({"stop": AppliedStops(tuple(sorted(ids)), are_of_base_model=True)})
    if model.source and model.source.eos_ids.generation is None and not model.source.eos_ids.has_config:
        return view.updated({"stop": Unknown("the folder has no config.json, so the base model's files decide")})
    return view


def read_gguf(model: LoadedModel, kind: Kind) -> EngineView:
    """`get_gguf_tokenizer` and `load_gguf_checkpoint`."""
    metadata, tokenizer_type = model.metadata, model.metadata.text(keys.TOKENIZER_MODEL)
    if tokenizer_type not in _TOKENIZER_TYPES:
        raise CannotPredict(does_not_know_tokenizer(metadata))
    bos, eos = metadata.token(keys.BOS), metadata.token(keys.EOS)
    stated_bos, stated_eos = metadata.flag(keys.ADD_BOS), metadata.flag(keys.ADD_EOS)
    add_bos = tokenizer_type != "gemma4" and (tokenizer_type == "llama" if stated_bos is None else stated_bos)
    add_eos = (tokenizer_type == "t5" and stated_bos is None) if stated_eos is None else stated_eos
    by_key = {} if eos is None else {keys.EOS: eos}
    stop = _FIXED_STOPS.get(metadata.architecture, tuple(by_key.values()))
    values = HF_TOKENIZER | {
        "tokenizer": _tokenizer(metadata),
        "template": gguf_template(model, model.own_rendering, ()),
        "eos": eos,
        "stop": AppliedStops(stop, by_key=by_key, reads_only_eos_key=True),
        "special_tokens": SplitTokens(always=_lost_tokens(metadata.vocabulary) if tokenizer_type == "gpt2" else ()),
        "prefix": (bos,) if add_bos and bos is not None else (),
        "suffix": (eos,) if add_eos and eos is not None else (),
        "pooling": Unknown("transformers leaves pooling to its caller"),
        "hyperparameters": Unknown("transformers makes a config of its own from the GGUF's keys")
        if metadata.has_sizes
        else NOT_APPLICABLE,
    }
    return EngineView(AppliedContract(values | (CANNOT_RERANK if kind == "reranker" else {})), id_keys=_ID_KEYS)


def _tokenizer(metadata: Metadata) -> Unknown:
    """It takes a byte-level vocabulary's merges as they are, and chooses all else by the architecture."""
    reason = "transformers chooses its own normalizer and pre-tokenizer for a GGUF"
    is_byte_level = metadata.text(keys.TOKENIZER_MODEL) == "gpt2" and metadata.vocabulary.holds("Ġ")
    if is_byte_level and (merges := array_under(metadata, keys.MERGES)) is not None:
        return Unknown(
            f"{reason} (only the merges were compared)", assumed=Known(Tokenizer(kind=BYTE_LEVEL, merges=merges))
        )
    return Unknown(reason)


def _lost_tokens(vocabulary: Vocabulary) -> tuple[int, ...]:
    """`add_gguf_special_tokens` leaves out the CONTROL tokens that are not spelled in the byte-level alphabet."""
    return tuple(
        token
        for text, token in vocabulary.matched_whole.items()
        if vocabulary.type(token) == TokenType.CONTROL and not _IN_BYTE_ALPHABET.fullmatch(text)
    )


PROFILE = Profile(
    name="transformers",
    read=_read,
    stop_advice=lambda ids: Advice(
        "use endmark.for_transformers(), or ", Command("export"), f", or pass eos_token_id={ids} to generate()"
    ),
    runs_hf_folders=True,
)
