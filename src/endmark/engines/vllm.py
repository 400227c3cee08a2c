"""vLLM 0.32, without our plugin. It takes the weights from a GGUF, and everything else from Hugging Face files."""

import json
from collections.abc import Iterator

from endmark.advice import Advice, Command
from endmark.contract.aspects import ASPECTS
from endmark.contract.values import AppliedContract, Kind, Origin, Unknown
from endmark.engines.hf_files import read_hf_files
from endmark.engines.profile import CannotPredict, EngineView, Profile, ScoreSettings
from endmark.formats.loaded_model import LoadedModel
from endmark.formats.template import shapes
from endmark.formats.template.probes import Rendering


def _read(model: LoadedModel, kind: Kind) -> EngineView:
    try:
        # `SamplingParams.update_from_generation_config`. It takes the processor's template unless a request has tools.
        view = read_hf_files(model, kind, lambda source, eos: (eos, *source.loaded_eos_ids.usual))
    except CannotPredict as failure:
        if kind != "reranker":
            raise
        unknown = {aspect.name: Unknown(str(failure)) for aspect in ASPECTS}
        view = EngineView(AppliedContract(unknown, origin=Origin.HF_FILES))
    # Whatever the files say, it scores with a template only if --chat-template names one (`get_score_prompt`).
    return view.updated({"rerank.prompt": None})


def _passes_on(template: str, rendering: Rendering) -> Iterator[str]:
    """`renderers/hf.py`. A template that loops over content gets every text but a tool's as a list of parts."""
    yield shapes.OBJECT_ARGUMENTS
    if "'developer'" in template or '"developer"' in template:
        yield from shapes.DEVELOPER_MESSAGES
    if rendering.content_loops:
        yield from (shape for shape in shapes.PARTS if shape != shapes.TOOL_PARTS)


def _score_flags(settings: ScoreSettings) -> list[str]:
    head = {"classifier_from_token": [settings.no, settings.yes], "method": "from_2_way_softmax"}
    conversion = [] if settings.has_head else ["--convert", "classify", "--hf-overrides", json.dumps(head)]
    return ["--runner", "pooling", *conversion, "--chat-template", str(settings.template_file)]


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
    read=_read,
    stop_advice=_stop_advice,
    stop_flags=lambda stops: ["--generation-config", str(stops.generation_folder())],
    template_flag="--chat-template",
    passes_on=_passes_on,
    score_flags=_score_flags,
    runs_hf_folders=True,
)
