"""The bodies of generation requests. They keep unknown fields, which go on to the engine."""

import math
import re
from typing import Annotated, Any, Literal, NotRequired, TypeAlias, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from typing_extensions import TypedDict

MAX_BATCH = 2048
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 1 << 18
MAX_MESSAGES = 1 << 15
_INT32 = 1 << 31

_Item = TypeVar("_Item")
# Stop at the first invalid item. Reporting every one would cost far more memory than the body.
Items: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]
History: TypeAlias = Annotated[list[_Item], Field(fail_fast=True, max_length=MAX_MESSAGES)]


def _whole(given: Any) -> Any:
    """Some languages write every number as a float. Like llama-server, drop the fraction."""
    return int(given) if isinstance(given, float) and math.isfinite(given) else given


TokenId = Annotated[int, Field(ge=0, lt=_INT32)]
Count = Annotated[int, Field(ge=-_INT32, lt=_INT32), BeforeValidator(_whole)]
Alternatives = Annotated[int, Field(ge=0, le=1000), BeforeValidator(_whole)]
Bias = Annotated[float, Field(allow_inf_nan=False)] | Literal[False]
BiasPairs = Items[Annotated[tuple[int | str, Bias], Field(strict=False)]]
Parts = Annotated[Items[TokenId | str], Field(min_length=1)]


class ExtensibleBody(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    @property
    def extra_fields(self) -> dict[str, Any]:
        """The fields that endmark does not declare, which are passed to the engine."""
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}


class StreamOptions(ExtensibleBody):
    include_usage: bool | None = None


class Generation(ExtensibleBody):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n_predict: Count | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=_INT32), BeforeValidator(_whole)] | None = None
    ignore_eos: bool | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Annotated[Items[TokenId], Field(max_length=MAX_BATCH)] | None = None
    logit_bias: Annotated[BiasPairs, Field(max_length=MAX_BIASES)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), BeforeValidator(_whole)] | None = None
    seed: Annotated[int, BeforeValidator(_whole)] | None = None
    sse_ping_interval: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _n_by_its_other_name(cls, body: Any) -> Any:
        if isinstance(body, dict) and body.get("n_cmpl") is not None:
            return body | {"n": body["n_cmpl"], "n_cmpl": None}
        return body

    @field_validator("stop")
    @classmethod
    def _few_and_short(cls, given: str | list[str] | None) -> str | list[str] | None:
        strings = [given] if isinstance(given, str) else given or []
        if len(strings) > MAX_STOP_STRINGS:
            raise ValueError(f"{len(strings)} stop strings are more than the limit of {MAX_STOP_STRINGS}")
        if any(len(string) > MAX_STOP_LENGTH for string in strings):
            raise ValueError(f"a stop string is longer than the limit of {MAX_STOP_LENGTH} characters")
        return given

    @field_validator("logit_bias", mode="before", json_schema_input_type=dict[str, Bias] | BiasPairs | None)
    @classmethod
    def _as_pairs(cls, given: Any) -> Any:
        """An object's keys are ids where they are numbers, and otherwise text."""
        if not isinstance(given, dict):
            return given
        return [(int(key) if re.fullmatch(r"[0-9]{1,19}", key) else key, bias) for key, bias in given.items()]

    @property
    def limit(self) -> int | None:
        stated = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        count = next((count for count in stated if count is not None), -1)
        return None if count < 0 else count

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))


class Chat(Generation):
    messages: Annotated[History[dict[str, Any]], Field(min_length=1)]
    logprobs: Annotated[bool, Field(strict=False)] | None = None
    top_logprobs: Alternatives | None = None


class _Continuation(Generation):
    logprobs: Alternatives | None = None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _switch_as_count(cls, given: Any) -> Any:
        """Accepts `logprobs` as a boolean, like the chat route, because llama-server does."""
        return (1 if given else None) if isinstance(given, bool) else given


class MediaPrompt(TypedDict):
    prompt_string: str
    multimodal_data: NotRequired[Items[str]]


class Completion(_Continuation):
    prompt: str | Annotated[Items[TokenId | str | Parts], Field(min_length=1)] | MediaPrompt
    echo: bool | None = None

    @property
    def has_media(self) -> bool:
        return isinstance(self.prompt, dict) and bool(self.prompt.get("multimodal_data"))

    @property
    def prompts(self) -> list[list[int | str]]:
        """Each prompt as its parts. As in llama-server, a list with a number in it is one prompt."""
        if isinstance(self.prompt, str):
            return [[self.prompt]]
        if isinstance(self.prompt, dict):
            return [[self.prompt["prompt_string"]]]
        kinds = set(map(type, self.prompt))
        if int not in kinds:
            return [item if isinstance(item, list) else [item] for item in self.prompt]
        if list not in kinds:
            return [cast(list[int | str], self.prompt)]
        return [[part for item in self.prompt for part in (item if isinstance(item, list) else [item])]]


class ExtraFile(TypedDict):
    text: str
    filename: NotRequired[str]


class Infill(_Continuation):
    input_prefix: str | Items[TokenId | str]
    input_suffix: str | Items[TokenId | str]
    input_extra: Items[ExtraFile] | None = None
    prompt: str | None = None
    """Text that follows `input_prefix`."""
