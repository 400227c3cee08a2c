"""The child process that runs an engine. It reads one line of JSON, and exits when its standard input closes.

Standard input closes however the parent dies, so no engine is ever left running.
"""

import ctypes
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

# llama.cpp's common_params_parse(argc, argv, common_params &, llama_example, print_usage), and LLAMA_EXAMPLE_SERVER.
_PARSER = "_Z19common_params_parseiPPcR13common_params13llama_examplePFviS0_E"
_SERVER = 12


def _at_end_of_input(action: Callable[[], object]) -> None:
    def wait() -> None:
        while os.read(0, 1024):
            pass
        action()

    threading.Thread(target=wait, daemon=True).start()


def _run_program(command: list[str]) -> None:
    engine = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    _at_end_of_input(engine.kill)
    os._exit(1 if engine.wait() else 0)


def _parse_flags(params: Any, flags: list[str]) -> bool:
    """Fills xllamacpp's CommonParams with llama.cpp's own parser, which its library exports."""
    import xllamacpp

    # The C++ struct must lie directly after the Python object header. Its first field is n_predict, so test that.
    struct, usual = id(params) + object.__basicsize__, params.n_predict
    params.n_predict = 0x656E646D
    if ctypes.c_int32.from_address(struct).value != params.n_predict:
        return False
    params.n_predict = usual
    parse = getattr(ctypes.CDLL(xllamacpp.xllamacpp.__file__), _PARSER)
    parse.restype = ctypes.c_bool
    words = [os.fsencode(word) for word in ("llama-server", *flags)]
    return bool(parse(len(words), (ctypes.c_char_p * len(words))(*words), ctypes.c_void_p(struct), _SERVER, None))


def _takes_flags() -> bool:
    import xllamacpp

    params = xllamacpp.CommonParams()
    return _parse_flags(params, ["--model", "none", "--port", "7", "--metrics"]) and params.port == 7


def _has_gpu() -> bool:
    import xllamacpp

    return any(device["type"].name.endswith("GPU") for device in xllamacpp.get_device_info())


def _run_embedded(job: dict[str, Any]) -> None:
    _at_end_of_input(lambda: os._exit(0))
    import xllamacpp

    params, settings = xllamacpp.CommonParams(), job["embedded"]
    if "flags" in job:
        if not _parse_flags(params, job["flags"]):
            os._exit(1)
        if params.n_parallel < 0:
            settings |= job["usual_slots"]
    for path, value in settings.items():
        owner, _, name = path.rpartition(".")
        setattr(getattr(params, owner) if owner else params, name, value)
    server = xllamacpp.Server(params)
    threading.Event().wait()
    del server


if __name__ == "__main__":
    _job = json.loads(sys.stdin.readline())
    if "command" in _job:
        _run_program(_job["command"])
    elif "question" in _job:
        sys.exit(0 if {"takes_flags": _takes_flags, "has_gpu": _has_gpu}[_job["question"]]() else 1)
    else:
        _run_embedded(_job)
