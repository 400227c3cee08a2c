"""The llama-server inside xllamacpp, run in a child process."""

import json
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from endmark.backends.client import Json
from endmark.backends.flags import server_flags
from endmark.backends.llama_server import LlamaServer
from endmark.backends.machine import threads_in_environment
from endmark.backends.process import CHILD
from endmark.backends.settings import DEFAULT_SLOTS, LOOPBACK, EngineOptions, LaunchConfig
from endmark.formats.gguf import keys


class Embedded(LlamaServer):
    profiles = LlamaServer.profiles[:1]

    @staticmethod
    def is_installed() -> bool:
        return find_spec("xllamacpp") is not None

    @staticmethod
    def always_normalizes() -> bool:
        return False

    @staticmethod
    @cache
    def takes_flags() -> bool:
        """xllamacpp has no API for flags, so a child tries whether this build's parser can be reached."""
        return _ask_a_child("takes_flags")

    @staticmethod
    def has_gpu() -> bool:
        return _ask_a_child("has_gpu")

    @staticmethod
    def job(launch: LaunchConfig, options: EngineOptions, scratch: Path, port: int, key: str) -> Json:
        # These are llama-server's defaults.
        usual_slots = {"n_parallel": DEFAULT_SLOTS, "kv_unified": True}
        if options.flags or (launch.overrides and Embedded.takes_flags()):
            flags = server_flags(launch, options, port, scratch)
            return {"embedded": {"api_keys": [key]}, "flags": flags, "usual_slots": usual_slots}
        threads = options.threads or threads_in_environment()
        settings = {
            "model.path": str(launch.model.absolute()),
            "hostnames": [LOOPBACK],
            "port": port,
            "api_keys": [key],
            "endpoint_metrics": True,
            "n_threads_http": launch.http_threads,
            "n_ctx": launch.context,
            **({"n_parallel": launch.slots, "kv_unified": False} if launch.slots else usual_slots),
            "n_batch": launch.batch,
            "n_ubatch": launch.batch,
            "embedding": bool(launch.pooling),
            "pooling_type": launch.pooling and keys.POOLING_NAMES.index(launch.pooling),
            "special": launch.special,
            "cpuparams.n_threads": threads,
            "cpuparams_batch.n_threads": threads,
            "n_gpu_layers": options.gpu_layers,
            "mmproj.path": options.mmproj,
        }
        return {"embedded": {name: value for name, value in settings.items() if value is not None}}


def _ask_a_child(question: str) -> bool:
    job = json.dumps({"question": question}).encode()
    return subprocess.run(CHILD, input=job, capture_output=True).returncode == 0
