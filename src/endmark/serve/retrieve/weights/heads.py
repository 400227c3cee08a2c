"""A reranker's head: how its input is pooled, and the layers from that vector to the logit."""

from collections.abc import Sequence

import numpy as np

from endmark.backends.retrieval import Array, Layer, RerankHead
from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError
from endmark.formats.gguf import keys
from endmark.formats.hf.serving_settings import Settings
from endmark.locate.loader import LocatedModel
from endmark.locate.tensors import Safetensors
from endmark.models.retrievers import HEADS, LOGIT_SCALES, HeadSettings
from endmark.serve.retrieve.weights import layers
from endmark.serve.retrieve.weights.layers import LAYER_NORM_EPSILON, read_gguf_array
from endmark.text import excerpt

_CLS = keys.POOLING_NAMES.index("cls")


def source_head(settings: Settings) -> RerankHead | None:
    """Loads the head from the source's safetensors. Returns None if it is of an unknown kind or has no weights."""
    source = settings.source
    if source.pooling:
        if not source.declared or source.declared[0] != "reranker":
            return None
        if source.prompts.default_text and not source.pooling.includes_prompt and not settings.applies_chat_template:
            raise SourceError(f"{source.name}: a reranker that leaves its prompt out of the pooling is not supported")
        after, normalizes = layers.after_pooling(source, skip_dense=False)
        return RerankHead(source.pooling.name, [*after, layers.normalized] if normalizes else after)
    weights, names = Safetensors(source.files, source.folder), HEADS.get(source.model_type)
    if not names or f"{names.inner}.weight" not in weights or f"{names.outer}.weight" not in weights:
        return None
    inner, outer = layers.linear(weights, names.inner), layers.linear(weights, names.outer)
    if not names.norm:
        return RerankHead("cls", [inner, layers.activation(source.name, names.activation), outer])
    head_settings = _stated_head_settings(settings)
    norm = layers.saved_norm(weights, names.norm, _number(settings, "norm_eps") or LAYER_NORM_EPSILON)
    return RerankHead(
        head_settings.pooling, [inner, layers.activation(source.name, head_settings.activation), norm, outer]
    )


def normed_head_settings(resolved: ResolvedModel, settings: Settings | None) -> HeadSettings | None:
    """Returns the settings of a head with a layer norm, or None for another head.

    Earlier converters dropped these settings.
    """
    metadata = resolved.metadata
    if not {"cls.weight", "cls.norm.weight", keys.CLASSIFIER} <= metadata.tensors.keys():
        return None
    if settings and (names := HEADS.get(settings.source.model_type)) and names.norm:
        return _stated_head_settings(settings)
    pooling = "cls" if metadata.integer(metadata.key("classifier.pooling_type")) == _CLS else HeadSettings().pooling
    return HeadSettings(pooling, metadata.text(metadata.key("classifier.activation")) or HeadSettings().activation)


def _stated_head_settings(settings: Settings) -> HeadSettings:
    pooling = settings.stated("classifier_pooling")
    if pooling.get(str, "cls") not in ("cls", "mean"):
        raise pooling.wrong("cls or mean")
    return HeadSettings(pooling.get(str, "cls"), settings.stated("classifier_activation").get(str, "gelu"))


def file_head(model: LocatedModel, resolved: ResolvedModel, head_settings: HeadSettings | None) -> RerankHead:
    """Loads the head from the GGUF: a pooler and classifier, or, given `head_settings`, a head with a layer norm."""
    metadata = resolved.metadata

    def linear(name: str) -> Layer:
        bias = read_gguf_array(model, f"{name}.bias") if f"{name}.bias" in metadata.tensors else None
        return layers.affine(name, read_gguf_array(model, f"{name}.weight"), bias)

    if head_settings is None:
        return RerankHead("cls", [linear("cls"), np.tanh, linear("cls.output")])
    stated = metadata.values.get(metadata.key("attention.layer_norm_epsilon"))
    epsilon = stated.data if stated and isinstance(stated.data, float) else LAYER_NORM_EPSILON
    norm = layers.layer_norm(read_gguf_array(model, "cls.norm.weight"), None, epsilon)
    return RerankHead(
        head_settings.pooling,
        [linear("cls"), layers.activation(model.name, head_settings.activation), norm, linear("cls.output")],
    )


def yes_no_head(model: LocatedModel) -> RerankHead:
    """A softmax over the file's two rows is the sigmoid of their difference."""
    rows = read_gguf_array(model, keys.CLASSIFIER)
    return RerankHead("last", [layers.affine("cls.output", np.atleast_2d(rows)[:2], None), _first_minus_second])


def logit_head(model: LocatedModel, resolved: ResolvedModel, settings: Settings, tokens: Sequence[int]) -> RerankHead:
    """Computes a language model's logit for one token, minus that for an optional second, like a LogitScore module."""
    tensors = resolved.metadata.tensors
    if keys.OUTPUT in tensors or keys.CLASSIFIER not in tensors:
        rows = read_gguf_array(model, keys.OUTPUT if keys.OUTPUT in tensors else keys.EMBEDDINGS, tokens)
    elif set(tokens) <= set(answers := resolved.needed.answers or ()):
        # The converter keeps only these rows of a yes/no reranker's output table.
        rows = read_gguf_array(model, keys.CLASSIFIER, [answers.index(token) for token in tokens])
    else:
        scored = resolved.vocabulary.describe_all(tokens)
        raise SourceError(
            f"{settings.source.name}: it scores by {scored}, for which {excerpt(model.name)} has no output weights"
        )
    bias = read_gguf_array(model, "output.bias")[list(tokens)] if "output.bias" in tensors else None
    scale = float(np.prod([(_number(settings, key) or 1) ** power for key, power in LOGIT_SCALES.items()]))
    cap = _number(settings, "final_logit_softcapping")

    def scaled(logits: Array) -> Array:
        return np.asarray(cap * np.tanh(scale * logits / cap) if cap else scale * logits, dtype=np.float32)

    return RerankHead("last", [layers.affine("output", rows, bias), scaled, _first_minus_second])


def _first_minus_second(logits: Array) -> Array:
    return np.asarray(logits[:, :1] - logits[:, 1:2].sum(axis=1, keepdims=True), dtype=np.float32)


def _number(settings: Settings, key: str) -> float | None:
    node = settings.stated(key)
    if node and type(node.value) not in (int, float):
        raise node.wrong("a number")
    return float(node.value) if node else None
