"""The request bodies for embeddings, reranking and tokenization, with the field names that other servers use as
aliases.

Validation of a list stops at its first invalid item, so that a long one is cheap to reject.
"""

import json
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from endmark.backends.errors import RequestError
from endmark.serve.requests import MAX_BATCH
from endmark.text import excerpt

_MAX_FIELDS = 256
_LIKENESS_OF_A_TYPO = 0.88

NeutralValues = Mapping[str, tuple[object, ...]]
# Not strict, because llama-server accepts 3.0 for 3.
Count = Annotated[int, Field(strict=False)]
Parts = Annotated[list[int | str], Field(fail_fast=True)]
"""Ids and texts that make up one input."""
Side = Annotated[
    Literal["left", "right"], BeforeValidator(lambda side: side.lower() if isinstance(side, str) else side)
]


def _with_aliases(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


def check_batch(count: int, field: str) -> None:
    if count > MAX_BATCH:
        raise RequestError(f"{field} has {count} items, over the limit of {MAX_BATCH}", field, 413)


class _Body(BaseModel):
    """Gateways add their own fields, so an unknown field is ignored, unless it is meant to change the result."""

    model_config = ConfigDict(strict=True)
    unsupported: ClassVar[NeutralValues] = {}
    """Fields that change the result on other servers, each with the values that are accepted because they change
    nothing.
    """

    model: str | None = None
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _checked(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if len(body) > _MAX_FIELDS:
            raise RequestError(f"the body has {len(body)} fields, over the limit of {_MAX_FIELDS}", status=413)
        # Clients send every field that their own service has, with null where it is unused.
        given = {name: value for name, value in body.items() if value is not None}
        for name in given.keys() - _field_names(cls):
            cls._check_unknown(name, given[name])
        return cls._translate_fields(given)

    @classmethod
    def _check_unknown(cls, name: str, value: Any) -> None:
        if name in cls.unsupported and value not in cls.unsupported[name]:
            raise RequestError(f"{name} would change the result, and is not supported", name)
        effective = _field_names(cls) - _field_names(_Body)
        if meant := get_close_matches(name[:64], effective, 1, _LIKENESS_OF_A_TYPO):
            raise RequestError(f"{excerpt(name)} is unknown; did you mean {meant[0]}?", excerpt(name))

    @classmethod
    def _translate_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        return body

    def with_defaults(self, **defaults: object) -> Self:
        """Fills in absent fields, for a route whose API has other defaults."""
        absent = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.model_copy(update=absent)


@cache
def _field_names(body: type[BaseModel]) -> frozenset[str]:
    aliases = (field.validation_alias for field in body.model_fields.values())
    others = (str(name) for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices)
    return frozenset({*body.model_fields, *others})


class TruncationOptions(_Body):
    """How an input that is too long is treated."""

    truncate: bool | None = _with_aliases("truncate", "truncation")
    truncate_prompt_tokens: Annotated[Count, Field(ge=-1)] | None = None
    truncation_side: Side | None = _with_aliases("truncation_side", "truncation_direction")

    @classmethod
    def _translate_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        """Cohere's and NVIDIA's APIs give the truncation side as the value of `truncate`."""
        match body.get("truncate"):
            case "NONE":
                return body | {"truncate": False}
            case "START" | "END" as end:
                return body | {"truncate": True, "truncation_side": "left" if end == "START" else "right"}
        return body


class PromptString(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    prompt_string: str


_Input = str | Annotated[Parts, Field(min_length=1)] | PromptString
_Inputs = _Input | Annotated[list[_Input], Field(min_length=1, fail_fast=True)]


class Embedding(TruncationOptions):
    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("instruction", "prompt", "messages", "task", "task_type", "pooling", "image_data"), ("", [])),
        **dict.fromkeys(("output_dtype", "embed_dtype", "embedding_type", "precision"), ("float", "float32")),
        "embedding_types": (["float"],),
        "endianness": ("native", "little"),
        "late_chunking": (False,),
        "add_special_tokens": (True,),
    }

    input: _Inputs | None = _with_aliases("input", "content", "inputs")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[Count, Field(ge=1)] | None = _with_aliases("dimensions", "output_dimension")
    embd_normalize: Annotated[Count, Field(ge=-1, le=16)] | None = None
    normalize: bool | None = _with_aliases("normalize", "normalized", "use_activation")
    prompt_name: str | None = None
    input_type: Literal["query", "document", "passage", "search_query", "search_document"] | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _few(cls, given: Any) -> Any:
        if _is_a_batch(given):
            check_batch(len(given), "input")
            for index, item in enumerate(given):
                if not isinstance(item, str | list | dict):
                    raise RequestError(f"input {index} is {json.dumps(item)}, not a text or a list of ids", "input")
        return given

    def refuse_numbers_among_texts(self) -> None:
        """For an API in which a list of texts is a batch. A stray number would turn it into one input."""
        if isinstance(self.input, list) and {int, str} <= set(kinds := list(map(type, self.input))):
            cause = f"input {kinds.index(int)} is a number among texts"
            raise RequestError(f"{cause}; send it as a string, or nest the list to join ids and texts", "input")

    @property
    def task(self) -> str | None:
        return self.input_type and ("query" if self.input_type.endswith("query") else "document")

    @property
    def norm(self) -> int | None:
        """In llama-server's numbering: -1 none, 0 to the range of int16, and otherwise the p of a p-norm."""
        if self.embd_normalize is not None or self.normalize is None:
            return self.embd_normalize
        return 2 if self.normalize else -1

    @property
    def items(self) -> list[str | list[int | str]]:
        given: Any = self.input
        if given is None:
            raise RequestError("give input, or content or inputs", "input")
        items = given if _is_a_batch(given) else [given]
        return [item.prompt_string if isinstance(item, PromptString) else item for item in items]

    @property
    def lengths(self) -> list[int]:
        """Each input's number of characters and ids."""
        return [
            len(item) if isinstance(item, str) else sum(len(part) if isinstance(part, str) else 1 for part in item)
            for item in self.items
        ]


def _is_a_batch(given: Any) -> bool:
    """As in llama-server, a list with a number in it is one input."""
    return isinstance(given, list) and int not in map(type, given)


class Document(BaseModel):
    model_config = ConfigDict(strict=True)
    text: str


class Rerank(TruncationOptions):
    unsupported: ClassVar[NeutralValues] = {
        **dict.fromkeys(("max_chunks_per_doc", "max_tokens_per_query"), (0,)),
        "rank_fields": ([], ["text"]),
        "chat_template_kwargs": ({},),
    }

    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, fail_fast=True)] | None = None
    texts: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    top_n: Annotated[Count, Field(ge=0)] | None = _with_aliases("top_n", "top_k")
    return_documents: bool | None = None
    return_text: bool | None = None
    instruction: str | None = None
    raw_scores: bool | None = None
    max_tokens_per_doc: Annotated[Count, Field(ge=0)] | None = None

    @field_validator("documents", "texts", mode="before")
    @classmethod
    def _few(cls, given: Any) -> Any:
        if isinstance(given, list):
            check_batch(len(given), "documents")
        return given

    @classmethod
    def _translate_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        """vLLM asks for the logit by turning the activation off."""
        return super()._translate_fields({"raw_scores": True} | body if body.get("use_activation") is False else body)

    @property
    def items(self) -> list[str]:
        if not (given := self.documents or self.texts):
            raise RequestError("give documents or texts", "documents")
        return [item if isinstance(item, str) else item.text for item in given]

    @property
    def lengths(self) -> list[int]:
        """Each pair's number of characters."""
        return [len(self.query) + len(self.instruction or "") + len(document) for document in self.items]


class Tokenize(_Body):
    """llama-server's request has `content`, and vLLM's has `prompt` or `messages`."""

    unsupported: ClassVar[NeutralValues] = {
        "continue_final_message": (False,),
        **dict.fromkeys(("chat_template", "inputs", "input", "text"), ()),
    }

    content: str | Parts | None = None
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)] | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special: bool | None = _with_aliases("add_special", "add_special_tokens")
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class Detokenize(_Body):
    tokens: list[int] = Field([], fail_fast=True)
