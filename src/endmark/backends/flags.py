"""llama-server's command line."""

from itertools import pairwise
from pathlib import Path

from endmark.backends.settings import LOOPBACK, EngineOptions, LaunchConfig
from endmark.errors import UsageError
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Patch
from endmark.repair.launch_flags import override_flags

# These flags would make the engine unreachable for us, expose it to others, or load a different model.
_RESERVED_FLAGS = (
    *("--host", "--port", "--api-key", "--api-key-file", "--api-prefix", "--ssl-key-file", "--ssl-cert-file"),
    *("-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo", "--models-dir", "--models-preset"),
)


def refuse_reserved_flags(flags: tuple[str, ...]) -> None:
    if flags and not flags[0].startswith("-"):
        raise UsageError(f"unrecognized argument: {flags[0]}; the engine's own flags go after --")
    for flag in flags:
        if flag.partition("=")[0].replace("_", "-") in _RESERVED_FLAGS:
            raise UsageError(
                f"{flag} cannot be passed to the engine: endmark sets its model, its address and its API key"
            )


def slots_in(flags: tuple[str, ...]) -> int | None:
    """The number of slots, if the operator's own flags give one."""
    count = number_in(flags, "-np", "--parallel")
    return count if count and count > 0 else None


def number_in(flags: tuple[str, ...], *names: str) -> int | None:
    given = [value for flag, value in pairwise(flags) if flag in names and value.removeprefix("-").isdecimal()]
    return int(given[-1]) if given else None


def server_flags(launch: LaunchConfig, options: EngineOptions, port: int, scratch: Path) -> list[str]:
    """Builds the command line. The operator's flags come last, so that they override ours."""
    valued = {
        "--model": launch.model.absolute(),
        "--host": LOOPBACK,
        "--port": port,
        "--threads-http": None if slots_in(options.flags) else launch.http_threads,
        "--ctx-size": launch.context,
        "--parallel": launch.slots,
        "--batch-size": launch.batch,
        "--ubatch-size": launch.batch,
        "--pooling": launch.pooling,
        "--threads": options.threads,
        "--gpu-layers": options.gpu_layers,
        "--mmproj": options.mmproj,
    }
    flags = ["--jinja", "--no-context-shift", "--metrics"]
    flags += [word for flag, value in valued.items() if value is not None for word in (flag, str(value))]
    if launch.pooling:
        flags.append("--reranking" if launch.pooling == "rank" else "--embeddings")
    if launch.special:
        flags.append("--special")
    for patch in launch.overrides:
        flags += _flags_for(patch, scratch)
    return [*flags, *options.flags]


def _flags_for(patch: Patch, scratch: Path) -> list[str]:
    value = patch.value
    if value and patch.key == keys.CHAT_TEMPLATE:
        file = scratch / "template.jinja"
        file.write_bytes(value.data.encode())
        return ["--chat-template-file", str(file)]
    return override_flags(patch)
