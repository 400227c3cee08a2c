"""SGLang 1.0.1, by its source code alone."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from endmark.contract.values import Kind
from endmark.engines import transformers
from endmark.engines.hf_files import read_source_files
from endmark.engines.profile import Profile, View
from endmark.formats.loaded_model import LoadedModel

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source

# `attach_additional_stop_token_ids` stops on each of these that is an added token.
_ENDS_BY_NAME = ("<|eom_id|>", "<|content_model_end_sampling|>", "<|ifm|im_end|>")


def _stops(source: "Source", eos: int | None) -> Iterable[int | None]:
    """`ModelConfig._get_hf_eos_token_id` joins the two files."""
    ends, tokens = source.loaded_eos_ids, source.tokens
    by_name = (token for token in tokens.added if tokens.texts[token] in _ENDS_BY_NAME)
    return eos, *(ends.config or ends.text_config), *(ends.generation or ()), *by_name


def _read(loaded: LoadedModel, kind: Kind) -> View:
    """What no file beside a GGUF says, it has transformers read from the GGUF (`_resolve_tokenizer_name`)."""
    if loaded.is_hf_folder or "tokenizer_config.json" in loaded.files_beside:
        return read_source_files(loaded, kind, _stops, template_loaders=("processor",))
    view, vocabulary = transformers.read_gguf(loaded, kind), loaded.metadata.vocabulary
    stop = {*view.applied.stop, *filter(vocabulary.is_control, vocabulary.find_all(_ENDS_BY_NAME))}
    if loaded.source:
        ends = loaded.source.source.loaded_eos_ids
        stop.update(ends.config or ends.text_config if "config.json" in loaded.files_beside else ())
        stop.update(ends.generation or () if "generation_config.json" in loaded.files_beside else ())
    return view._replace(applied=replace(view.applied, stop=tuple(sorted(stop))))


PROFILE = Profile(
    name="sglang",
    read=_read,
    stop_cure="send stop_token_ids {ids} in each request, or list them in a generation_config.json beside the GGUF",
    end_flags=lambda ends: ["--json-model-override-args", json.dumps({"eos_token_id": ends.ids})],
    template_flag="--chat-template",
    runs_sources=True,
    only_if_chosen=True,
)
