"""llama.cpp and llama-server: the newest known build, and each older one."""

import re
from collections.abc import Iterator
from functools import partial

from endmark.contract.values import (
    NOT_APPLICABLE,
    AppliedContract,
    AppliedStops,
    ChatPrefix,
    HeadLayers,
    Kind,
    Known,
    Origin,
    SplitTokens,
    Unknown,
)
from endmark.contract.vocabulary import TokenType
from endmark.engines.chat_templates import gguf_template
from endmark.engines.llama_cpp.builds import BUILDS, NEWEST, Build
from endmark.engines.llama_cpp.hyperparameters import applied_hyperparameters
from endmark.engines.llama_cpp.tokenization import applied_tokenizer, is_bidirectional
from endmark.engines.llama_cpp.vocab import LlamaVocab, load_vocab
from endmark.engines.profile import EngineView, Profile, UnknownTokenizer
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template import shapes
from endmark.formats.template.probes import Rendering
from endmark.models.retrievers import HEADS
from endmark.text import excerpt

# llama.cpp does not notice a loop over a sorted copy, as in Ministral's template.
_SORTED_CONTENT = re.compile(r"""content['"\]]{0,2} ?\| ?sort\b""")
# For the engines that have no reranking route.
_CANNOT_RERANK = "the engine has no call that scores a query and a document"
CANNOT_RERANK: dict[str, object] = dict.fromkeys(
    ("pair", "pooling", "rerank.prompt", "rerank.head", "rerank.answers", "rerank.segment_ids"),
    Unknown(_CANNOT_RERANK),
)


def does_not_know_tokenizer(metadata: Metadata) -> str:
    return f'the engine does not know the tokenizer type "{excerpt(metadata.text(keys.TOKENIZER_MODEL))}"'


def read(model: LoadedModel, kind: Kind, build: Build = NEWEST, *, is_server: bool = True) -> EngineView:
    """llama-server has a Jinja of its own and a reranking route, which the library lacks."""
    metadata = model.metadata
    if (vocab := load_vocab(metadata, build)) is None:
        raise UnknownTokenizer(does_not_know_tokenizer(metadata))
    lacking = (
        build.jinja.lacking(model.own_rendering.dialect) if is_server and build.jinja and model.own_rendering else []
    )
    prompt = metadata.text(keys.RERANK_PROMPT) if build.reads_pair_keys else ""
    values: dict[str, object] = {
        "tokenizer": applied_tokenizer(metadata, vocab),
        "template": gguf_template(model, model.own_rendering, vocab.prefix, unsupported=tuple(lacking)),
        "eos": vocab.ids.get(keys.EOS),
        "stop": _stops(metadata, vocab),
        "special_tokens": SplitTokens(
            lambda token: metadata.vocabulary.type(token) == TokenType.NORMAL and token not in vocab.by_name
        ),
        "prefix": vocab.prefix,
        "prefix.chat": ChatPrefix(adds=vocab.prefix, strips=vocab.prefix),
        "suffix": vocab.suffix,
        "pair": None if prompt else vocab.pair,
        "rerank.prompt": prompt or None,
        "rerank.segment_ids": False,
        "pooling": metadata.pooling,
        "pooling.refuses_chat": False,
        "pooling.prompt": True,
        "pooling.attention": is_bidirectional(metadata),
        "infill": _infill(metadata, vocab),
        "hyperparameters": applied_hyperparameters(model, build),
    }
    values |= _after_conversion(model) if model.is_hf_folder else _from_tensors(metadata, build)
    if not is_server and kind == "reranker":
        values |= CANNOT_RERANK | {"pooling": Unknown(_CANNOT_RERANK, assumed=Known(metadata.pooling))}
    elif not is_server:
        values |= dict.fromkeys(("pair", "rerank.prompt"), NOT_APPLICABLE)
    applied = AppliedContract(values, origin=Origin.CONVERTED_GGUF if model.is_hf_folder else Origin.GGUF)
    return EngineView(applied, vocab, keys.ID_KEYS, suffix_key=keys.SEP if vocab.always_adds_tokens else keys.EOS)


def _stops(metadata: Metadata, vocab: LlamaVocab) -> AppliedStops:
    return AppliedStops(
        ids=tuple(sorted(vocab.stop - vocab.suppressed)),
        by_chance=vocab.by_chance,
        by_name=vocab.by_name,
        by_key={key: token for key in keys.STOP_KEYS if (token := metadata.token(key)) is not None},
        suppressed=vocab.suppressed,
    )


def _infill(metadata: Metadata, vocab: LlamaVocab) -> dict[str, int]:
    tokens = {key: vocab.ids.get(key, metadata.token(older)) for key, older in keys.OLD_FIM_KEYS.items()}
    return {key: token for key, token in tokens.items() if token is not None}


def _from_tensors(metadata: Metadata, build: Build) -> dict[str, object]:
    tensors = metadata.tensors
    if not tensors:
        reason = "the file has no tensors"
        of_head = dict.fromkeys(("rerank.head", "rerank.answers"), Unknown(reason, "rerank-head-missing"))
        return {**of_head, "pooling.dense": Unknown(reason)}
    layers = 2 if keys.POOLER in tensors else int(keys.CLASSIFIER in tensors)
    answers = tuple(metadata.vocabulary.find_all(metadata.texts(metadata.key(keys.CLASSIFIER_LABELS))))
    unlabelled = Unknown(f"{excerpt(metadata.key(keys.CLASSIFIER_LABELS))} does not name two tokens")
    return {
        "rerank.head": HeadLayers(layers, "Tanh" if metadata.architecture in build.pooler_heads else None),
        "rerank.answers": NOT_APPLICABLE if not layers else answers if len(answers) == 2 else unlabelled,
        "pooling.dense": sum(name.startswith("dense_") and name.endswith(".weight") for name in tensors),
    }


def _after_conversion(model: LoadedModel) -> dict[str, object]:
    """The converter drops dense layers unless it is told otherwise, and BERT's pooler always."""
    assert model.source is not None
    reason = "that depends on the conversion, so check the GGUF afterwards"
    head = HEADS.get(model.source.model_type)
    return {
        "tokenizer": Unknown(reason, assumed=Known(model.source.tokenizer)),
        "rerank.head": HeadLayers(2 if head.survives_conversion else 1, "Tanh") if head else Unknown(reason),
        "rerank.answers": Unknown(reason),
        "pooling.attention": Unknown(reason),
        "pooling.dense": 0,
        "hyperparameters": Unknown(reason),
    }


def passes_on(template: str, rendering: Rendering, build: Build = NEWEST) -> Iterator[str]:
    """`common_chat_templates_apply_jinja` normalises all other shapes."""
    if "<|channel|>" in template:
        yield from shapes.DEVELOPER_MESSAGES
    loops_over_a_users_parts = rendering.content_loops and shapes.USER_PARTS not in rendering.lost_shapes
    if build.passes_parts_on and loops_over_a_users_parts and not _SORTED_CONTENT.search(template):
        yield from shapes.PARTS


def _profile(name: str, build: Build) -> Profile:
    return Profile(
        name=name,
        read=partial(read, build=build),
        passes_on=partial(passes_on, build=build),
        overrides_keys=True,
        template_flag="--chat-template-file",
        only_if_chosen=build is not NEWEST,
    )


PROFILES = (_profile("llama.cpp", NEWEST), *(_profile(f"llama.cpp@{b.name}", b) for b in reversed(BUILDS[:-1])))
