"""mlx-lm 0.32."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from endmark.advice import Advice
from endmark.engines.hf_files import read_hf_files
from endmark.engines.profile import Profile
from endmark.formats.template import shapes

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source


def _stops(source: "Source", eos: int | None) -> Iterable[int | None]:
    """`load_config` and `TokenizerWrapper`. It does not look under `text_config`."""
    return eos, *(source.loaded_eos_ids.generation or source.eos_ids.config)


PROFILE = Profile(
    name="mlx-lm",
    read=partial(read_hf_files, stops=_stops, template_loaders=("tokenizer",)),
    stop_advice=lambda _: Advice("mlx-lm does not read the GGUF's keys, so run `fix` on the source"),
    stop_flags=lambda stops: ["--extra-eos-token", *stops.missing_texts],
    flags_note="Only mlx_lm.generate takes --extra-eos-token; mlx_lm.server and mlx_lm.chat need the edit.",
    # `process_message_content` in its server.
    passes_on=lambda *_: (*shapes.DEVELOPER_MESSAGES, shapes.OBJECT_ARGUMENTS),
    runs_hf_folders=True,
    only_if_chosen=True,
)
