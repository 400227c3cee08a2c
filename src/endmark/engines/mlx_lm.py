"""mlx-lm 0.32."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from endmark.engines.hf_files import read_source_files
from endmark.engines.profile import Profile

if TYPE_CHECKING:
    from endmark.formats.hf.source import Source


def _stops(source: "Source", eos: int | None) -> Iterable[int | None]:
    """`load_config` and `TokenizerWrapper`. It does not look under `text_config`."""
    return eos, *(source.loaded_eos_ids.generation or source.ends.config)


PROFILE = Profile(
    name="mlx-lm",
    read=partial(read_source_files, stops=_stops, template_loaders=("tokenizer",)),
    stop_cure="no edit to the GGUF helps; run `fix` on the source",
    end_flags=lambda ends: ["--extra-eos-token", *ends.missing_texts],
    flags_note="Only mlx_lm.generate takes --extra-eos-token; mlx_lm.server and mlx_lm.chat need the edit.",
    runs_sources=True,
    only_if_chosen=True,
)
