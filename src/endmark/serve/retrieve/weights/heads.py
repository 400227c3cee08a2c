"""A reranker's head: how its input is pooled, and the layers from that vector to the logit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError
from endmark.formats.gguf import keys
from endmark.formats.hf.settings import Settings
from endmark.locate.loader import LocatedModel
from endmark.locate.tensors import Safetensors
from endmark.models.retrievers import HEADS, LOGIT_SCALES
from endmark.serve.retrieve.weights import layers
from endmark.serve.retrieve.weights.arrays import Array, read_gguf_array
from endmark.serve.retrieve.weights.layers import LAYER_NORM_EPSILON, Layer
from endmark.text import excerpt

_CLS = keys.POOLING_NAMES.index("cls")


class Head(NamedTuple):
    pooling: str
    layers: Sequence[Layer]


class Form(NamedTuple):
    """The settings of a head with a layer norm. The defaults are what every llama.cpp computes without a key."""

    pooling: str = "mean"
    activation: str = "gelu"


def source_head(settings: Settings) -> Head | None:
    """None for a head of another kind, or where the source has no weights for one."""
    source = settings.source
    if source.pooling:
        if not source.declared or source.declared[0] != "reranker":
            return None
        if source.prompts.default_text and not source.pooling.includes_prompt and not settings.wraps_in_template:
            raise SourceError(f"{source.name}: a reranker that leaves its prompt out of the pooling is not supported")
        after, normalizes = layers.after_pooling(source, skip_dense=False)
        return Head(source.pooling.name, [*after, layers.normalized] if normalizes else after)
    weights, names = Safetensors(source.files, source.folder), HEADS.get(source.model_type)
    if not names or f"{names.inner}.weight" not in weights or f"{names.outer}.weight" not in weights:
        return None
    inner, outer = layers.linear(weights, names.inner), layers.linear(weights, names.outer)
    if not names.norm:
        return Head("cls", [inner, layers.activation(source.name, names.activation), outer])
    form = _stated_form(settings)
    norm = layers.saved_norm(weights, names.norm, _number(settings, "norm_eps") or LAYER_NORM_EPSILON)
    return Head(form.pooling, [inner, layers.activation(source.name, form.activation), norm, outer])


def normed_form(resolved: ResolvedModel, settings: Settings | None) -> Form | None:
    """For a file whose head has a layer norm, as ModernBERT's does. Earlier converters dropped its settings."""
    metadata = resolved.metadata
    if not {"cls.weight", "cls.norm.weight", "cls.output.weight"} <= metadata.tensors.keys():
        return None
    if settings and (names := HEADS.get(settings.source.model_type)) and names.norm:
        return _stated_form(settings)
    pooling = "cls" if metadata.integer(metadata.key("classifier.pooling_type")) == _CLS else Form().pooling
    return Form(pooling, metadata.text(metadata.key("classifier.activation")) or Form().activation)


def _stated_form(settings: Settings) -> Form:
    pooling = settings.stated("classifier_pooling")
    if pooling.get(str, "cls") not in ("cls", "mean"):
        raise pooling.wrong("cls or mean")
    return Form(pooling.get(str, "cls"), settings.stated("classifier_activation").get(str, "gelu"))


def file_head(model: LocatedModel, resolved: ResolvedModel, form: Form | None) -> Head:
    """The head that the file holds: BERT's, or with `form` one that has a layer norm."""
    metadata = resolved.metadata

    def linear(name: str) -> Layer:
        bias = read_gguf_array(model, f"{name}.bias") if f"{name}.bias" in metadata.tensors else None
        return layers.affine(name, read_gguf_array(model, f"{name}.weight"), bias)

    if form is None:
        return Head("cls", [linear("cls"), np.tanh, linear("cls.output")])
    stated = metadata.values.get(metadata.key("attention.layer_norm_epsilon"))
    epsilon = stated.data if stated and isinstance(stated.data, float) else LAYER_NORM_EPSILON
    norm = layers.layer_norm(read_gguf_array(model, "cls.norm.weight"), None, epsilon)
    return Head(
        form.pooling, [linear("cls"), layers.activation(model.name, form.activation), norm, linear("cls.output")]
    )


def yes_no_head(model: LocatedModel) -> Head:
    """A softmax over the file's two rows is the sigmoid of their difference."""
    rows = read_gguf_array(model, "cls.output.weight")
    return Head("last", [layers.affine("cls.output", np.atleast_2d(rows)[:2], None), _first_less_second])


def logit_head(model: LocatedModel, resolved: ResolvedModel, settings: Settings, tokens: Sequence[int]) -> Head:
    """A language model's logit for one token, less that for a second, as a LogitScore module gives it."""
    tensors = resolved.metadata.tensors
    if "output.weight" in tensors or "cls.output.weight" not in tensors:
        rows = read_gguf_array(model, "output.weight" if "output.weight" in tensors else "token_embd.weight", tokens)
    elif set(tokens) <= set(answers := resolved.needed.answers or ()):
        # The converter keeps only these rows of a yes/no reranker's output table.
        rows = read_gguf_array(model, "cls.output.weight", [answers.index(token) for token in tokens])
    else:
        scored = resolved.vocabulary.describe_all(tokens)
        raise SourceError(f"{settings.source.name}: it scores by {scored}, which {excerpt(model.name)} has no rows for")
    bias = read_gguf_array(model, "output.bias")[list(tokens)] if "output.bias" in tensors else None
    scale = float(np.prod([(_number(settings, key) or 1) ** power for key, power in LOGIT_SCALES.items()]))
    cap = _number(settings, "final_logit_softcapping")

    def scaled(logits: Array) -> Array:
        return np.asarray(cap * np.tanh(scale * logits / cap) if cap else scale * logits, dtype=np.float32)

    return Head("last", [layers.affine("output", rows, bias), scaled, _first_less_second])


def _first_less_second(logits: Array) -> Array:
    return np.asarray(logits[:, :1] - logits[:, 1:2].sum(axis=1, keepdims=True), dtype=np.float32)


def _number(settings: Settings, key: str) -> float | None:
    node = settings.stated(key)
    if node and type(node.value) not in (int, float):
        raise node.wrong("a number")
    return float(node.value) if node else None
