"""The graph against BERT in plain numpy, and which models ONNX Runtime leaves to llama.cpp."""

import asyncio
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from endmark.backends.connect import chosen_backend
from endmark.backends.embedded import Embedded
from endmark.backends.errors import EngineError
from endmark.backends.llama_server import LlamaServer
from endmark.backends.onnx_runtime import choice
from endmark.backends.retrieval import ModelInput, pool
from endmark.backends.settings import EngineOptions
from endmark.errors import UsageError
from endmark.locate.loader import load_one
from endmark.serve.served_model import Policy
from endmark.serve.session import open_session
from support.tiny_bert import CONTEXT, TOKENS, WIDTH, random_weights, token_vectors, write_bert


def with_backend(path, use, backend="onnxruntime", **options):
    async def opened():
        chosen = EngineOptions(backend=backend, threads=1, **options)
        async with open_session(load_one(path, None, None, None), chosen, Policy()) as session:
            return await use(session.served.backend)

    return asyncio.run(opened())


def ids_of(length):
    return np.random.default_rng(length).integers(len(TOKENS), size=length).tolist()


# Lengths that repeat, one token, and more than a batch or a call of attention takes.
INPUTS = [
    *(ModelInput(ids_of(length)) for length in (7, 600, 1, 30, 512, CONTEXT, 513)),
    ModelInput(ids_of(7)[::-1], second_segment=3),
    ModelInput(ids_of(30), unpooled=4),
]


@pytest.mark.parametrize("pooling", ["mean", "cls", "last+max"])
@pytest.mark.parametrize("split", [{}, {"split_max_tensors": 20}])
def test_vectors_equal_plain_numpys(tmp_path, pooling, split):
    write_bert(tmp_path / "m.gguf", **split)
    vectors = with_backend(min(tmp_path.glob("*.gguf")), lambda backend: backend.vectors(INPUTS, pooling))
    rows = [token_vectors(random_weights(), each.ids, each.second_segment) for each in INPUTS]
    right = [pool(each, pooling, given.unpooled) for each, given in zip(rows, INPUTS, strict=True)]
    assert np.allclose(vectors, right, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"arch": "nomic-bert"}, {}, "its architecture is nomic-bert"),
        ({"keys": {"attention.causal": True}}, {}, "causal attention"),
        ({"endianess": gguf.GGUFEndian.BIG}, {}, "big-endian"),
        ({"keys": {"attention.layer_norm_epsilon": None}}, {}, "layer_norm_epsilon is absent"),
        ({"keys": {"attention.head_count": 0}}, {}, "head_count is absent or unusable"),
        ({"keys": {"attention.head_count": 5}}, {}, "5 attention heads"),
        ({"keys": {"block_count": 4_000_000_000}}, {}, "4000000000 layers"),
        ({"keys": {"feed_forward_length": 4_000_000}}, {}, "over the limit of 500,000,000"),
        ({"keys": {"feed_forward_length": WIDTH}}, {}, "ffn_up.weight has the shape"),
        ({"weights": {"blk.1.ffn_up.bias": None}}, {}, "lacks the tensor blk.1.ffn_up.bias"),
        ({"weights": {"blk.0.attn_q_norm.weight": np.ones(WIDTH, np.float32)}}, {}, "which a plain BERT lacks"),
        ({"weights": {"token_embd_norm.bias": np.ones(WIDTH, np.int32)}}, {}, "cannot dequantize"),
        ({"tokenizer": "llama"}, {}, "cannot load this file's tokenizer"),
        ({}, {"flags": ("--flash-attn", "on")}, "a flag after -- is only for llama.cpp"),
        ({}, {"gpu_layers": -1}, "--gpu-layers is only for llama.cpp"),
    ],
)
def test_what_it_does_not_run(tmp_path, changes, options, cause):
    with pytest.raises(UsageError, match=f"ONNX Runtime cannot run this model, because .*{cause}"):
        with_backend(write_bert(tmp_path / "m.gguf", **changes), None, **options)


@pytest.fixture
def metadata(tmp_path):
    return load_one(write_bert(tmp_path / "m.gguf"), None, None, None).loaded.metadata


@pytest.mark.skipif(os.name != "posix", reason="the stand-in is a shell script")
@pytest.mark.parametrize(
    ("device", "is_gpu"),
    [
        ("BLAS: Accelerate (0 MiB, 0 MiB free)", False),
        ("CUDA0: NVIDIA GeForce RTX 4090 (24080 MiB, 23680 MiB free)", True),
        ("Vulkan0: AMD Radeon Graphics (RADV RENOIR) (8192 MiB, 0 MiB free)", True),
    ],
)
def test_a_gpu_keeps_llama_cpp_unless_it_is_turned_off(tmp_path, monkeypatch, metadata, device, is_gpu):
    program = tmp_path / "llama-server"
    program.write_text(f"#!/bin/sh\necho 'Available devices:'\necho '  {device}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert LlamaServer.has_gpu() == is_gpu
    if is_gpu:
        with pytest.raises(choice.CannotRun, match="GPU"):
            choice.runnable_config(metadata, EngineOptions())
    assert choice.runnable_config(metadata, EngineOptions(gpu_layers=0 if is_gpu else None)).width == WIDTH


def test_a_small_machine_keeps_llama_cpp(monkeypatch, metadata):
    for engine in LlamaServer, Embedded:
        monkeypatch.setattr(engine, "has_gpu", lambda: False)
    parameters = choice.runnable_config(metadata, EngineOptions()).parameters
    monkeypatch.setattr(choice, "memory_limit", lambda: 10 * parameters)
    with pytest.raises(choice.CannotRun, match="over half"):
        choice.runnable_config(metadata, EngineOptions())
    assert choice.runnable_config(metadata, EngineOptions(backend="onnxruntime")).parameters == parameters


def test_without_llama_cpp_the_error_says_why_onnx_runtime_does_not_run(tmp_path, monkeypatch):
    for engine in LlamaServer, Embedded:
        monkeypatch.setattr(engine, "is_installed", lambda: False)
    with pytest.raises(UsageError, match=r"no engine: .* because its architecture is nomic-bert"):
        with_backend(write_bert(tmp_path / "m.gguf", arch="nomic-bert"), None, backend=None)


def test_a_missing_backend_is_told_from_no_engine_at_all(monkeypatch):
    monkeypatch.setattr(LlamaServer, "is_installed", lambda: False)
    monkeypatch.setattr(Embedded, "is_installed", lambda: True)
    for backend, advice in ("llama-server", "pass --backend embedded"), ("upstream", "needs --upstream URL"):
        with pytest.raises(UsageError, match=advice):
            chosen_backend(EngineOptions(backend=backend))


def test_weights_that_are_not_finite_give_no_vector(tmp_path):
    path = write_bert(tmp_path / "m.gguf", {"blk.1.ffn_up.bias": np.full(2 * WIDTH, np.nan, np.float32)})
    with pytest.raises(EngineError, match="not finite"):
        with_backend(path, lambda backend: backend.vectors(INPUTS[:1], "mean"))


@pytest.mark.skipif(os.name != "posix", reason="Windows lets nobody write over a mapped file")
@pytest.mark.parametrize("changed_row", [None, 5, len(TOKENS) - 1])
def test_a_file_that_is_overwritten_gives_no_vector(tmp_path, changed_row):
    path, table = write_bert(tmp_path / "m.gguf"), random_weights()["token_embd.weight"]
    table[changed_row, -1] += 1
    other = write_bert(tmp_path / "other.gguf", {"token_embd.weight": table})

    async def overwrite(backend):
        os.utime(path, (0, 0))
        assert await backend.is_healthy()
        path.write_bytes(other.read_bytes() if changed_row else b"")
        assert not await backend.is_healthy()
        await backend.vectors(INPUTS[:1], "mean")

    with pytest.raises(EngineError, match="overwritten"):
        with_backend(path, overwrite)


@pytest.mark.skipif(sys.platform != "linux", reason="the folder differs")
def test_onnx_runtimes_telemetry_is_off(tmp_path):
    """With it on, importing the library stores a device id in the home folder."""
    code = "import endmark.backends.onnx_runtime.backend"
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []
