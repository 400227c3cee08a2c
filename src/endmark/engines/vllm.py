"""vLLM 0.32, without our plugin. It takes the weights from a GGUF, and everything else from Hugging Face files."""

from functools import partial

from endmark.advice import Advice, Command
from endmark.engines.hf_files import read_hf_files
from endmark.engines.profile import Profile


def _stop_advice(ids: list[int]) -> Advice:
    return Advice(
        "vLLM does not read the GGUF's keys; install endmark beside vLLM, so that its plugin sets the stop tokens, "
        "or use ",
        Command("export"),
        ", ",
        Command("serve", "--upstream", "URL"),
        f", or stop_token_ids {ids} in each request",
    )


PROFILE = Profile(
    name="vllm",
    # `SamplingParams.update_from_generation_config`. It takes the processor's template unless a request has tools.
    read=partial(read_hf_files, stops=lambda source, eos: (eos, *source.loaded_eos_ids.usual)),
    stop_advice=_stop_advice,
    stop_flags=lambda stops: ["--generation-config", str(stops.generation_folder())],
    template_flag="--chat-template",
    runs_hf_folders=True,
)
