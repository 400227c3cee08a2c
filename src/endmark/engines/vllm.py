"""vLLM 0.32, without our plugin. It takes the weights from a GGUF, and everything else from Hugging Face files."""

from functools import partial

from endmark.engines.hf_files import read_source_files
from endmark.engines.profile import Profile

PROFILE = Profile(
    name="vllm",
    # `SamplingParams.update_from_generation_config`. It takes the processor's template unless a request has tools.
    read=partial(read_source_files, stops=lambda source, eos: (eos, *source.loaded_eos_ids.usual)),
    stop_cure="no edit to the GGUF helps; install endmark beside vLLM, whose plugin then applies the contract, or use "
    "`endmark export`, `endmark serve --upstream`, or stop_token_ids {ids} in each request",
    end_flags=lambda ends: ["--generation-config", str(ends.generation_folder())],
    template_flag="--chat-template",
    runs_sources=True,
)
