"""How the weights of a GGUF relate to those of another model."""

from enum import Enum, auto
from typing import NamedTuple


class Kinship(Enum):
    OWN = auto()
    """The same weights, but for rounding and quantization."""
    RELATIVE = auto()
    """The same sizes and other weights, as in a base model and its fine-tune."""
    OTHER = auto()
    UNPROVED = auto()


class Proof(NamedTuple):
    kinship: Kinship
    reason: str = ""
