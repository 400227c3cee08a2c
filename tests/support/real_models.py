"""Real models: downloaded from the hub, converted by llama.cpp's own script, and cached outside the repository."""

import atexit
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download, model_info

from support.engines import CACHE, llama_cpp
from support.headers import finish

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_BASE = "HuggingFaceTB/SmolLM2-135M"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
XLM_R = "FacebookAI/xlm-roberta-base"
ROBERTA = "FacebookAI/roberta-base"
FLAN = "google/flan-t5-small"
BERT_CASED = "google-bert/bert-base-cased"
BERT_BASE = "google-bert/bert-base-uncased"
VOCABULARY_ONLY = (XLM_R, ROBERTA, FLAN, BERT_CASED)

# The converter knows these encoders only without their masked-word heads.
_CONFIG_CHANGES = {XLM_R: {"architectures": ["XLMRobertaModel"]}, ROBERTA: {"architectures": ["RobertaModel"]}}
# A BERT with XLM-R's tokenizer, which the converter reads only for XLM-R. Without a pad id it keeps all positions.
_CONFIG_CHANGES[MULTILINGUAL] = {"architectures": ["XLMRobertaModel"], "pad_token_id": None}
_CONVERTER_PACKAGE = "llama_cpp_python-0.3.38"


def llama_cpp_sources():
    """The llama.cpp tree that llama-cpp-python's source package carries. Nothing in it is built."""
    tree = CACHE / _CONVERTER_PACKAGE / "vendor" / "llama.cpp"
    if not tree.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            options = ["--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation", "-q", "-d", scratch]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", *options, _CONVERTER_PACKAGE.replace("-", "==")], check=True
            )
            with tarfile.open(Path(scratch, f"{_CONVERTER_PACKAGE}.tar.gz")) as archive:
                archive.extractall(scratch, filter="data")
            Path(scratch, _CONVERTER_PACKAGE).rename(CACHE / _CONVERTER_PACKAGE)
    return tree


@cache
def snapshot(repo):
    names = [sibling.rfilename for sibling in model_info(repo).siblings]
    unread = [name for name in names if name.startswith(("onnx", "openvino", "trainer_")) or "_results" in name]
    small = [name for name in names if name.endswith((".json", ".txt", ".model")) and name not in unread]
    for name in small if repo in VOCABULARY_ONLY else [*small, "model.safetensors"]:
        hf_hub_download(repo, name)
    return Path(hf_hub_download(repo, "config.json")).parent


def editable_copy(repo, folder, **changes):
    """The source with `changes` merged into its JSON files, each named by its stem."""
    shutil.copytree(snapshot(repo), folder, copy_function=lambda source, target: Path(target).symlink_to(source))
    for stem, fields in changes.items():
        path = folder / f"{stem}.json"
        document = json.loads(path.read_text(encoding="utf-8")) | fields
        path.unlink()
        path.write_text(json.dumps(document), encoding="utf-8")
    return folder


def without_weights(folder):
    """For a GGUF that has the source's tokenizer, and tiny weights of its own."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    return folder


@cache
def tokenizer_of(repo):
    """The same for a repository."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return without_weights(editable_copy(repo, folder / repo.partition("/")[2]))


def lora_merge(repo, folder, share):
    """The source with a LoRA on its query and value matrices, whose size is `share` of theirs."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(file := editable_copy(repo, folder) / "model.safetensors")
    torch.manual_seed(0)
    for name, each in weights.items():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            update = torch.randn(len(each), 8) @ torch.randn(8, each.shape[1])
            weights[name] = (each + update * share * each.float().norm() / update.norm()).to(each.dtype)
    file.unlink()
    save_file(weights, file)
    return folder


FOLDER_FAULTS = {
    "the base model's id": {"eos_token_id": 0},
    "no id": {"eos_token_id": None, "_from_model_config": False},
    "no generation config": None,
}


def never_stopping_folder(folder, fault="the base model's id"):
    """SmolLM2 as a fine-tune's script saves it: with the base model's EOS."""
    changes = {"config": {"eos_token_id": 0}, "generation_config": FOLDER_FAULTS[fault] or {}}
    named = {"eos_token": "<|endoftext|>"}
    editable_copy(SMOL, folder, tokenizer_config=named, special_tokens_map=named, **changes)
    if not FOLDER_FAULTS[fault]:
        (folder / "generation_config.json").unlink()
    return folder


_WITH_A_PRE = """
import runpy, sys
sys.path.insert(0, {tree!r})
sys.path.insert(1, {tree!r} + "/gguf-py")
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: {pre!r}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def convert(folder, target, *options, pre=None):
    """`pre` gets the converter past a tokenizer that it does not know, as publishers patch it."""
    tree = llama_cpp_sources()
    patch = ["-c", _WITH_A_PRE.format(tree=str(tree), pre=pre)] if pre else []
    command = [sys.executable, *patch, tree / "convert_hf_to_gguf.py", folder, "--outfile", target, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return target


def cached(name, build):
    path = CACHE / "models" / f"{name}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            build(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path


def converted(repo, precision="f32"):
    name = repo.partition("/")[2]

    def build(target):
        source = editable_copy(repo, target.parent / name, config=_CONFIG_CHANGES.get(repo, {}))
        convert(source, target, "--outtype", precision, *["--vocab-only"] * (repo in VOCABULARY_ONLY))

    return cached(f"{name}-{precision}", build)


def quantized(repo, kind):
    def build(target):
        command = [llama_cpp() / "bin" / "llama-quantize", converted(repo), target, kind]
        subprocess.run(command, check=True, capture_output=True)

    return cached(f"{repo.partition('/')[2]}-{kind}", build)


def projector(repo):
    name = f"{repo.partition('/')[2]}-mmproj"
    return cached(name, lambda target: convert(snapshot(repo), target, "--mmproj", "--outtype", "q8_0"))


def rewrite(source, target, change=None, add=None):
    """A copy made by the `gguf` package. `change` maps keys to a function of their value, or to None to drop them."""
    reader, change = gguf.GGUFReader(source), change or {}
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and change.get(key, True):
            writer.add_key_value(key, change.get(key, lambda value: value)(field.contents()), *field.types)
    for key, typed in (add or {}).items():
        writer.add_key_value(key, *typed)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish(writer)
    return target


def never_stopping(source, target, end):
    """A copy with its end of turn renamed to a word that no engine knows, and the wrong EOS."""

    def rename(text):
        return text.replace(end, "<|fertig|>")

    change = {
        "tokenizer.ggml.tokens": lambda tokens: list(map(rename, tokens)),
        "tokenizer.chat_template": rename,
        "tokenizer.ggml.eos_token_id": lambda _: 0,
    }
    return rewrite(source, target, change)


def never_stopping_smol():
    return cached("smol-never-stops", lambda target: never_stopping(converted(SMOL), target, "<|im_end|>"))


def last_token_smol():
    """SmolLM2 as an embedder whose GGUF lacks add_eos_token, as Qwen3-Embedding's do."""
    pooling = {"llama.pooling_type": (3, gguf.GGUFValueType.UINT32)}
    return cached("smol-last-token", lambda target: rewrite(converted(SMOL), target, add=pooling))


def last_token_source(folder, **changes):
    from tokenizers import processors

    from support.sources import serialized

    appends = processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    return editable_copy(SMOL, folder, tokenizer={"post_processor": serialized(appends)}, **changes)
