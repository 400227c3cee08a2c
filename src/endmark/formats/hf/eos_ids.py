"""`eos_token_id` in each of a source's config files. Engines differ in which of them they read."""

from dataclasses import dataclass
from typing import NamedTuple

from endmark.formats.gguf.metadata import NonKeyPatch
from endmark.formats.hf.files import Node


class EosIds(NamedTuple):
    generation: tuple[int, ...] | None
    """None without a generation config."""
    config: tuple[int, ...]
    text_config: tuple[int, ...]
    has_config: bool

    @property
    def file(self) -> str:
        return "config.json" if self.generation is None else "generation_config.json"

    @property
    def usual(self) -> tuple[int, ...]:
        """Those of transformers' `GenerationConfig`, which is made of config.json where it has no file."""
        return (self.config or self.text_config) if self.generation is None else self.generation


@dataclass(frozen=True)
class EosIdsPatch(NonKeyPatch):
    """A change to the ids that a source's generation config lists."""

    added: tuple[int, ...] = ()
    dropped: tuple[int, ...] = ()


def read_eos_ids(config: Node, generation: Node) -> EosIds:
    def ids(document: Node) -> tuple[int, ...]:
        return tuple(dict.fromkeys(node.require(int) for node in document["eos_token_id"].one_or_more() if node))

    return EosIds(
        generation=ids(generation) if generation else None,
        config=ids(config),
        text_config=ids(config["text_config"]),
        has_config=bool(config),
    )
