"""The engines by name. A new one is a file beside this, and an entry in `PROFILES`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from endmark.contract.aspects import ASPECTS
from endmark.contract.values import AppliedContract, Kind, Unknown
from endmark.engines import llama_cpp_python, mlx_lm, ollama, sglang, transformers, vllm
from endmark.engines.llama_cpp import profiles as llama_cpp
from endmark.engines.profile import CannotPredict, EngineView
from endmark.errors import UsageError
from endmark.formats.loaded_model import LoadedModel
from endmark.text import excerpt

_ALL = (
    *llama_cpp.PROFILES,
    llama_cpp_python.PROFILE,
    *ollama.PROFILES,
    vllm.PROFILE,
    transformers.PROFILE,
    mlx_lm.PROFILE,
    sglang.PROFILE,
)
PROFILES = {profile.name: profile for profile in _ALL}
DEFAULT = _ALL[0].name


class App(NamedTuple):
    """A program that users know by its own name, and that runs one of the engines."""

    explanation: str
    for_ggufs: str = DEFAULT
    for_folders: str = DEFAULT
    unchecked_for_chat: str = ""
    """What it does with a chat model that the engine's profile does not cover."""


APPS = {
    "lmstudio": App(
        "LM Studio runs GGUFs in llama.cpp, and MLX folders in mlx-lm",
        for_folders=mlx_lm.PROFILE.name,
        unchecked_for_chat="LM Studio renders the chat template with its own Jinja, which was not checked; "
        "that has lacked features such as `is sequence` and `| safe`",
    ),
    "jan": App("Jan runs GGUFs in llama.cpp"),
    "koboldcpp": App("KoboldCpp runs GGUFs in a fork of llama.cpp, which may differ from it"),
}


def view(name: str, model: LoadedModel, kind: Kind) -> EngineView:
    try:
        read = PROFILES[name].read(model, kind)
    except CannotPredict as failure:
        unknown = {aspect.name: Unknown(str(failure)) for aspect in ASPECTS}
        # The traceback would keep the whole model in memory until the next garbage collection.
        return EngineView(AppliedContract(unknown, engine=name), failure=failure.with_traceback(None))
    return read._replace(applied=replace(read.applied, engine=name))


def checked_engines(chosen: Iterable[str]) -> tuple[str, ...]:
    """The user's choice of engines, in their usual spelling."""
    names = tuple(dict.fromkeys(map(str.lower, [chosen] if isinstance(chosen, str) else chosen)))
    for name in names:
        if name not in (*PROFILES, *APPS, "all"):
            raise UsageError(f"unknown engine {excerpt(name)}; choose from {', '.join([*PROFILES, *APPS])}, or all")
    return tuple(PROFILES) if "all" in names else names


def engines_for(model: LoadedModel, chosen: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The engines that must be right: the user's choice, or else those that run such a model."""
    by_app = {name: app.for_folders if model.is_hf_folder else app.for_ggufs for name, app in APPS.items()}
    chosen = tuple(dict.fromkeys(by_app.get(name, name) for name in chosen))
    if model.is_hf_folder:
        return chosen or tuple(name for name, profile in PROFILES.items() if profile.runs_hf_folders)
    for_manifest = (name for name, profile in PROFILES.items() if profile.runs_manifests and not profile.only_if_chosen)
    return chosen or (tuple(for_manifest) if model.manifest else (DEFAULT,))
