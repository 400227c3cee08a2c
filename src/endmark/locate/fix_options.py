"""What the user asks of a repair besides fixing what `check` finds: a template, or the keys of another upload."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from endmark.contract.hyperparameters import spelled
from endmark.errors import UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.hyperparameter_keys import TYPES, parsed, set_hyperparameter, stated
from endmark.formats.gguf.key_patches import remove, set_templates
from endmark.formats.gguf.metadata import Metadata, Patch
from endmark.formats.gguf.values import Value, ValueType
from endmark.formats.hf.files import Folder, read_text
from endmark.formats.hf.matching import TOLERATED_SHARE
from endmark.formats.kinship import Kinship
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template.render import render_probes
from endmark.locate.headers import HeaderReader
from endmark.locate.location import Location
from endmark.locate.names import find_one
from endmark.locate.tensors import GgufWeights
from endmark.text import counted, excerpt

OWN_TEMPLATE = "gguf"
"""For an Ollama model, `--template gguf` makes the Modelfile follow the GGUF's chat template."""
_SIZES = ("block_count", "embedding_length", "feed_forward_length", "attention.head_count", "expert_count")


class FixOptions(NamedTuple):
    template: str | os.PathLike[str] | None = None
    """The word `source` or `gguf`, or a file."""
    lenient: bool = False
    other: str | os.PathLike[str] | None = None
    """Another file of the same model, whose tokenizer keys are wanted."""
    force: bool = False
    """Whether a relative of the model may stand in for it, as `other` or as the source."""


def template_patches(fix_options: FixOptions, loaded: LoadedModel, metadata: Metadata) -> tuple[Patch, ...]:
    if fix_options.template is None:
        return ()
    if fix_options.template == "source":
        if not (loaded.source and (templates := loaded.source.templates)):
            lack = "the source has no chat template" if loaded.source else "name the source with --source"
            raise UsageError(f"--template source: {lack}")
        name = loaded.source.name
    else:
        path = Path(name := os.fspath(fix_options.template))
        if path.suffix == ".json":
            raise UsageError(f"{name}: --template takes a Jinja file; for a source's files, use --template source")
        if (text := read_text(Folder(path.parent), path.name)) is None and name == OWN_TEMPLATE:
            raise UsageError(f"--template {OWN_TEMPLATE} is for a model in Ollama; name it as ollama:NAME")
        if not text:
            raise UsageError(f"{name}: {'no such file' if text is None else 'the template is empty'}")
        templates = {"default": text}
    rendering = render_probes(templates)
    if rendering and rendering.failure and (rendering.broken or not rendering.dialect):
        raise UsageError(f"{name}: the template is unusable, as {rendering.failure}")
    return set_templates(metadata, templates)


def with_keys_of_other(
    loaded: LoadedModel, fix_options: FixOptions, weights: GgufWeights, revision: str | None
) -> LoadedModel:
    """With the patches that give the model the other file's tokenizer keys, and no more of them."""
    if fix_options.other is None:
        return loaded
    from endmark.locate.proving import prove_weights

    found = find_one(os.fspath(fix_options.other), revision)
    if not isinstance(found, Location):
        raise UsageError(f"{found.name} is a source model; --from takes a GGUF, and --source a source")
    their_weights = HeaderReader().read(found)[1]
    own, other = weights.metadata, their_weights.metadata
    if cause := _another_model(own, other):
        raise UsageError(f"{found.name} is another model: {cause}")
    if not fix_options.force and (proof := prove_weights(weights, their_weights)).kinship is Kinship.RELATIVE:
        cause = f"is a relative, such as a base model or a fine-tune, and not the same model: {proof.reason}"
        raise UsageError(f"{found.name} {cause}; to take its tokenizer and chat template anyway, add --force")
    if not fix_options.force and (cause := _another_name(own, other)):
        raise UsageError(f"{found.name} is another model: {cause}")
    held = [key for key in {**own.values, **other.values} if key.startswith("tokenizer.")]
    requested = tuple(
        Patch(key, other.values[key], f"{excerpt(key)} = {_shown(other.values[key])}")
        if key in other.values
        else remove(key)
        for key in held
    )
    numbers = (
        (key, parsed(key, spelled(stated(other, key)))) for key in TYPES if stated(other, key) != stated(own, key)
    )
    theirs = tuple(set_hyperparameter(own, key, value) for key, value in numbers if value is not None)
    return replace(loaded, requested=requested, hyperparameters_of_other=theirs)


def _shown(value: Value) -> str:
    if value.item_type is not None:
        return f"the other file's {counted(len(value.data), 'item')}"
    return f'"{excerpt(value.data, 40)}"' if value.type is ValueType.STRING else str(value.data).lower()


def _another_model(own: Metadata, other: Metadata) -> str | None:
    if own.architecture != other.architecture:
        return f"its architecture is {excerpt(other.architecture)}, not {excerpt(own.architecture)}"
    for key in map(own.key, _SIZES):
        if own.integer(key) != other.integer(key):
            return f"its {excerpt(key)} is {other.integer(key)}, not {own.integer(key)}"
    for name in sorted(own.tensors.keys() & other.tensors.keys()):
        if own.tensors[name].shape != other.tensors[name].shape:
            return f"its tensor {excerpt(name)} has another shape"
    # A quantizer may add or drop a few, such as a tied output table, but never a layer's.
    layers = [{name for name in side.tensors if name.startswith("blk.")} for side in (own, other)]
    if all(layers) and layers[0] != layers[1]:
        return f"only one of the two has the tensor {excerpt(min(layers[0] ^ layers[1]))}"
    ours, theirs = own.vocabulary.tokens, other.vocabulary.tokens
    differing = sum(map(bytes.__ne__, ours, theirs)) + abs(len(ours) - len(theirs))
    if not theirs or (ours and differing > TOLERATED_SHARE * len(ours)):
        return f"{differing:,} of the {len(ours):,} tokens differ"
    return None


def _another_name(own: Metadata, other: Metadata) -> str | None:
    """The rows that were compared are only a sample, and some quantizations let none be compared."""
    for key in keys.NAME, keys.FINETUNE:
        ours, theirs = (re.sub(r"[\W_]", "", side.text(key).lower()) for side in (own, other))
        if ours not in theirs and theirs not in ours:
            names = f'"{excerpt(other.text(key))}", not "{excerpt(own.text(key))}"'
            return f"its {key} is {names}; if it was only renamed, add --force"
    return None
