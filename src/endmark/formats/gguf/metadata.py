"""A model's keys, vocabulary and tensor names, read leniently: the rules judge whether they are right."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from endmark.contract.vocabulary import Vocabulary
from endmark.formats.gguf import keys
from endmark.formats.gguf.header import F32, FLOAT_TYPES, Header, Tensor
from endmark.formats.gguf.reader import MAX_ARRAY_ITEMS
from endmark.formats.gguf.values import Value, ValueType
from endmark.models.names import ModelNames


@dataclass(frozen=True)
class Patch:
    """A change to a model's files, as a writer makes it of an `Edit`. This one sets a GGUF key, or removes it."""

    key: str
    value: Value | None
    shown: str = field(compare=False)
    """The patch in words, such as `tokenizer.ggml.eot_token_id = 2`."""


@dataclass(frozen=True)
class NonKeyPatch(Patch):
    """A patch to a tensor, a Hugging Face file or a Modelfile. `key` then only names what it changes."""

    value: None = field(default=None, init=False)


@dataclass(frozen=True)
class NewTensor(NonKeyPatch):
    """A tensor to add under the name `key`. Its data is fetched only when the file is written."""

    shape: tuple[int, ...]
    origin: str
    """The folder of a source's Dense module, or with `rows` the name of a table in the GGUF."""
    rows: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Metadata:
    values: Mapping[str, Value]
    vocabulary: Vocabulary
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    big_endian: bool = False

    @classmethod
    def from_header(cls, header: Header, like: "Metadata | None" = None) -> "Metadata":
        values = {key: entry.value for key, entry in header.fields.items()}
        tokens = values.get(keys.TOKENS)
        texts = tokens.data.items if tokens and tokens.item_type is ValueType.STRING else []
        types = _integers(values.get(keys.TOKEN_TYPES))
        is_same = like and like.vocabulary.tokens is texts and like.vocabulary.types == types
        vocabulary = like.vocabulary if like and is_same else Vocabulary(texts, types)
        return cls(values, vocabulary, {tensor.name: tensor for tensor in header.tensors}, header.order == ">")

    def edited(self, patches: Iterable[Patch]) -> "Metadata":
        patches = list(patches)
        changes = {patch.key: patch.value for patch in patches}
        added = {patch.key: Tensor(patch.key, patch.shape, F32, 0) for patch in patches if isinstance(patch, NewTensor)}
        values = {key: value for key, value in {**self.values, **changes}.items() if value is not None}
        vocabulary = self.vocabulary
        if tokens := changes.get(keys.TOKENS):
            vocabulary = Vocabulary(tokens.data.items, vocabulary.types)
        if keys.TOKEN_TYPES in changes:
            vocabulary = vocabulary.retyped(_integers(changes[keys.TOKEN_TYPES]))
        return replace(self, values=values, vocabulary=vocabulary, tensors={**self.tensors, **added})

    def text(self, key: str) -> str:
        value = self.values.get(key)
        return str(value.data) if value and value.type is ValueType.STRING else ""

    def texts(self, key: str) -> list[str]:
        value = self.values.get(key)
        items = value.data if value and value.item_type is ValueType.STRING else ()
        return [item.decode(errors="replace") for item in items]

    def integers(self, key: str) -> Sequence[int]:
        """The whole numbers under `key`, whether it holds one or a list, of whatever type."""
        return _integers(self.values.get(key))

    def integer(self, key: str) -> int | None:
        return next(iter(self.integers(key)), None)

    def token(self, key: str) -> int | None:
        """The id under `key`, if the vocabulary has it."""
        token = self.integer(key)
        return token if token in self.vocabulary else None

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        if value is None or value.item_type is not None:
            return None
        return {"true": True, "1": True, "false": False, "0": False}.get(str(value.data).lower())

    @property
    def architecture(self) -> str:
        return self.text(keys.ARCHITECTURE)

    @property
    def names(self) -> ModelNames:
        name, basename, size, finetune = map(self.text, (keys.NAME, keys.BASENAME, keys.SIZE_LABEL, keys.FINETUNE))
        return ModelNames(name, basename, size, finetune, tuple(self.texts(keys.TAGS)))

    def key(self, name: str) -> str:
        """The full name of one of the architecture's own keys."""
        return f"{self.architecture}.{name}"

    @property
    def is_whole_model(self) -> bool:
        """Whether it has weights and their sizes, and is not a vocabulary alone."""
        return keys.EMBEDDINGS in self.tensors and self.key("embedding_length") in self.values

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def has_sizes(self) -> bool:
        """Whether its keys describe a model's layers. That holds for a vocabulary that the converter wrote, too."""
        return all(
            self.key(size) in self.values for size in ("block_count", "embedding_length", "attention.head_count")
        )

    @property
    def embedding_rows(self) -> int | None:
        """None too for a table that is plainly not this vocabulary's."""
        shape = self.tensors[keys.EMBEDDINGS].shape if keys.EMBEDDINGS in self.tensors else ()
        rows = shape[1] if len(shape) == 2 and shape[1] <= MAX_ARRAY_ITEMS else 0
        return rows if rows and (self.is_whole_model or rows < len(self.vocabulary) < 2 * rows) else None

    @property
    def pooling_key(self) -> str:
        return self.key("pooling_type")

    @property
    def pooling(self) -> str | None:
        number = self.integer(self.pooling_key)
        return keys.POOLING_NAMES[number] if number and 0 < number < len(keys.POOLING_NAMES) else None

    @property
    def chat_templates(self) -> dict[str, str]:
        """Chat templates by name. The rerank prompt shares their prefix but is no template."""
        start = keys.CHAT_TEMPLATE + "."
        held = (key for key in self.values if key.startswith(start) and key != keys.RERANK_PROMPT)
        named = {key.removeprefix(start): self.text(key) for key in held}
        templates = {**named, "default": self.text(keys.CHAT_TEMPLATE) or named.get("default", "")}
        return {name: template for name, template in templates.items() if template}


def _integers(value: Value | None) -> Sequence[int]:
    if value is None:
        return ()
    kind = value.type if value.item_type is None else value.item_type
    items = [value.data] if value.item_type is None else value.data
    if kind is ValueType.STRING:
        return [int(item) for item in items if item.isascii() and item.isdigit() and len(item) < 20]
    if kind in (ValueType.FLOAT32, ValueType.FLOAT64):
        return [int(item) for item in items if item.is_integer()]
    return () if kind in (ValueType.BOOL, ValueType.ARRAY) else items
