"""Proves that a source, or another GGUF, has a GGUF's own weights. It reads a few rows of two layers from each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from endmark.errors import EndmarkError
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.sizes import LAYERS, WIDTH, differing_sizes
from endmark.formats.kinship import Kinship, Proof
from endmark.locate.tensors import GgufWeights, Weights
from endmark.models.hyperparameters import ARCHITECTURES
from endmark.models.tensor_names import HEAD, NORM, QUERY, place_of
from endmark.text import excerpt

_WEIGHTS_PER_MATRIX = 12288
_MAX_WIDTH = 1 << 16
_MAX_NORMS_PER_LAYER = 8
_Places = dict[tuple[int, str], list[str]]


class _Compared(NamedTuple):
    name: str
    role: str
    is_same: bool | None


def prove_source(own: GgufWeights, sizes: Mapping[str, int], theirs: Weights) -> Proof:
    differing, is_known = dict(differing_sizes(sizes, own.metadata)), _is_known(own.metadata)
    if certain := differing.get(WIDTH) or (is_known and differing.get(LAYERS)):
        return Proof(Kinship.OTHER, certain)
    proof = prove_weights(own, theirs)
    # The converter may count an unknown architecture's sizes in its own way.
    if differing and (proof.kinship is Kinship.RELATIVE or (proof.kinship is Kinship.UNPROVED and is_known)):
        return Proof(Kinship.OTHER, next(iter(differing.values())))
    return proof


def prove_weights(own: GgufWeights, theirs: Weights) -> Proof:
    """For two models of the same sizes. Weights that cannot be read prove nothing."""
    try:
        if not (their_places := _places(theirs)):
            return Proof(Kinship.UNPROVED, "it has no weights to compare, in a safetensors or GGUF file")
        if not (own_places := _places(own)):
            return Proof(Kinship.UNPROVED, "the GGUF has no weights to compare")
        confirmed = set()
        for name, role, is_same in _comparisons(own, own_places, theirs, their_places):
            if is_same is False:
                return Proof(Kinship.RELATIVE, f"it has other weights than the GGUF's {excerpt(name)}")
            confirmed |= {role} if is_same else set()
    except EndmarkError as error:
        return Proof(Kinship.UNPROVED, f"the weights cannot be read: {excerpt(str(error), 300)}")
    if confirmed - {NORM, HEAD}:
        return Proof(Kinship.OWN, "its norms and sampled matrix rows are the GGUF's")
    if confirmed:
        cause = "its norms are the GGUF's, but a LoRA merge shares those with its base, and no matrix can be compared"
        return Proof(Kinship.UNPROVED, cause)
    return Proof(Kinship.UNPROVED, "none of its tensors can be matched with the GGUF's")


def _is_known(metadata: Metadata) -> bool:
    return metadata.architecture in ARCHITECTURES


def _places(weights: Weights) -> _Places:
    places: _Places = defaultdict(list)
    for name in weights.names:
        if place := place_of(name):
            places[place].append(name)
    return places


def _comparisons(own: GgufWeights, own_places: _Places, theirs: Weights, their_places: _Places) -> Iterator[_Compared]:
    """Norms come first, since they are small and tell most models apart."""
    from endmark.formats.same_weights import can_compare, have_same_weights

    is_copied = _is_known(own.metadata) or isinstance(theirs, GgufWeights)

    def comparable(weights: Weights, names: list[str]) -> dict[str, tuple[int, ...]]:
        shapes = {name: weights.shape(name) for name in names[:_MAX_NORMS_PER_LAYER] if can_compare(weights.type(name))}
        return {name: shape for name, shape in shapes.items() if shape and 1 < shape[0] <= _MAX_WIDTH}

    shared = sorted(own_places.keys() & their_places.keys(), key=lambda place: (place[1] != NORM, place))
    for layer, role in _sampled(shared):
        candidates = comparable(theirs, their_places[layer, role])
        for name, shape in comparable(own, own_places[layer, role]).items():
            # The converter permutes the rows of a query matrix, all but the first.
            count = 1 if role in (QUERY, HEAD) else max(1, _WEIGHTS_PER_MATRIX // shape[0])
            rows = range(min(count, (*shape, 1)[1]))
            # Architectures name their norms differently, so any norm of the layer may be the counterpart.
            if alike := [each for each in candidates if (*candidates[each], 1)[:2] == (*shape, 1)[:2]]:
                sample = own.read(name, rows)
                verdicts = {have_same_weights(sample, theirs.read(each, rows), is_copied) for each in alike}
                yield _Compared(name, role, next((each for each in (True, False) if each in verdicts), None))
                break


def _sampled(places: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Those of the classifier, and of the middle and the last layer. Training often freezes the first layers."""
    roles: dict[int, int] = defaultdict(int)
    for layer, _ in places:
        roles[layer] += 1
    # A shard may hold only a part of a layer.
    whole = sorted(layer for layer in roles if layer >= 0 and 2 * roles[layer] > max(roles.values()))
    layers = {-1, *whole[len(whole) // 2 :][:1], *whole[-1:]}
    return [place for place in places if place[0] in layers]
