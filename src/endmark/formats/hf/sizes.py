"""The sizes of a model, as its config.json and a GGUF's header state them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from endmark.errors import SourceError
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.files import Node
from endmark.models.hyperparameters import ARCHITECTURES

LAYERS, WIDTH, _EXPERTS = "num_hidden_layers", "hidden_size", "num_local_experts"
# By the usual key in config.json: the key in a GGUF, and the spellings of other models.
_SIZES = {
    WIDTH: ("embedding_length", "n_embd", "d_model", "dim"),
    LAYERS: ("block_count", "n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("attention.head_count", "n_head", "n_heads"),
    "intermediate_size": ("feed_forward_length",),
    _EXPERTS: ("expert_count", "num_experts", "n_routed_experts"),
    "vocab_size": ("",),
    "type_vocab_size": ("",),
}


def read_sizes(config: Node) -> dict[str, int]:
    sizes = {}
    for key, (_, *others) in _SIZES.items():
        spellings = (holder[name] for holder in (config["text_config"], config) for name in (key, *others))
        if node := next(filter(None, spellings), None):
            with suppress(SourceError):  # Some models have a list, with a size for each layer.
                sizes[key] = node.require(int)
    return sizes


def differing_sizes(sizes: Mapping[str, int], metadata: Metadata) -> Iterator[tuple[str, str]]:
    """Each size that the two state differently, with that in words."""
    for key, (own_key, *_) in _SIZES.items():
        own = metadata.integers(metadata.key(own_key)) if own_key else ()
        if key == _EXPERTS and metadata.has_sizes and metadata.architecture in ARCHITECTURES and LAYERS in sizes:
            sizes, own = {key: 0, **sizes}, own or (0,)  # A dense model states none.
        # Some converters count the layers that predict further tokens.
        further = metadata.integer(metadata.key("nextn_predict_layers")) or 0 if key == LAYERS else 0
        if key in sizes and own and not {sizes[key], sizes[key] + further}.intersection(own):
            yield key, f"its {key} is {sizes[key]}, and the GGUF's {own_key} is {own[0]}"
