"""SGLang 1.0.1, by its source code alone."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from endmark.advice import Advice
from endmark.contract.values import Kind
from endmark.engines import transformers
from endmark.engines.hf_files import read_hf_files
from endmark.engines.profile import EngineView, Profile
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template import shapes
from endmark.formats.template.probes import Rendering

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source

# `attach_additional_stop_token_ids` stops on each of these that is an added token.
_STOPS_BY_NAME = ("<|eom_id|>", "<|content_model_end_sampling|>", "<|ifm|im_end|>")
# `detect_jinja_template_content_format` takes a template with one of these for one that reads text parts.
_MEDIA_WORDS = ("image", "audio", "video", "vision")
_CONTENT_LOOPS = {"message.content", "msg.content", "m.content"}


def _stops(source: "Source", eos: int | None) -> Iterable[int | None]:
    """`ModelConfig._get_hf_eos_token_id` joins the two files."""
    ends, tokens = source.loaded_eos_ids, source.tokens
    by_name = (token for token in tokens.added if tokens.texts[token] in _STOPS_BY_NAME)
    return eos, *(ends.config or ends.text_config), *(ends.generation or ()), *by_name


def _read(model: LoadedModel, kind: Kind) -> EngineView:
    """What no file beside a GGUF says, SGLang has transformers read from the GGUF (`_resolve_tokenizer_name`)."""
    if model.is_hf_folder or "tokenizer_config.json" in model.files_beside:
        return read_hf_files(model, kind, _stops, template_loaders=("processor",))
    view, vocabulary = transformers.read_gguf(model, kind), model.metadata.vocabulary
    stop = {*view.applied.stop, *filter(vocabulary.is_control, vocabulary.find_all(_STOPS_BY_NAME))}
    if model.source:
        ends = model.source.loaded_eos_ids
        stop.update(ends.config or ends.text_config if "config.json" in model.files_beside else ())
        stop.update(ends.generation or () if "generation_config.json" in model.files_beside else ())
    return view.updated({"stop": view.applied.stops._replace(ids=tuple(sorted(stop)))})


def _passes_on(template: str, rendering: Rendering) -> Iterator[str]:
    yield from (*shapes.DEVELOPER_MESSAGES, shapes.OBJECT_ARGUMENTS)
    if rendering.content_loops & _CONTENT_LOOPS or any(word in template for word in _MEDIA_WORDS):
        yield from (shape for shape in shapes.PARTS if shape != shapes.TOOL_PARTS)


PROFILE = Profile(
    name="sglang",
    read=_read,
    stop_advice=lambda ids: Advice(
        f"send stop_token_ids {ids} in each request, or list them in a generation_config.json beside the GGUF"
    ),
    stop_flags=lambda stops: ["--json-model-override-args", json.dumps({"eos_token_id": stops.ids})],
    template_flag="--chat-template",
    passes_on=_passes_on,
    runs_hf_folders=True,
    only_if_chosen=True,
)
