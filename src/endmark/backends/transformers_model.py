"""Loads a Hugging Face folder or a PEFT adapter in transformers, and generates with it."""

import sys
import warnings
from importlib import import_module
from typing import Any

import torch
import transformers

from endmark.errors import EngineFailed
from endmark.formats.hf.files import Files, Folder
from endmark.formats.hf.overlay import WithTokenizerOf
from endmark.formats.hf.source import Source
from endmark.locate.hub import Repository
from endmark.locate.hub_models import RepositoryWithoutVocabulary
from endmark.locate.tensors import Safetensors
from endmark.text import excerpt

# Most CPUs are several times faster in F32, and a model of this size fits in memory either way.
_MAX_PARAMETERS_IN_F32 = 1_000_000_000


class TransformersModel:
    name = f"transformers {transformers.__version__}"

    def __init__(self, source: Source, base: Source | None, threads: int | None) -> None:
        """A model's own Python code is never run."""
        if source.adapter:
            import_module("peft")  # Without it, say so before the base model is loaded.
        quieten()
        if threads:
            torch.set_num_threads(threads)
        files = source.files
        of_tokenizer, files = (files.base, files.adapter) if isinstance(files, WithTokenizerOf) else (files, files)
        try:
            self.tokenizer = load_pretrained(transformers.AutoTokenizer, of_tokenizer)
            self.tokenizer.chat_template = self.tokenizer.chat_template or source.templates.get("default")
            self._model = self._with_adapter(files, base) if source.adapter else language_model(files)
        except Exception as error:  # transformers and torch raise errors of every kind.
            raise EngineFailed(f"{self.name} cannot load it: {cause_of(error)}") from error
        if self._model.device.type == "cpu" and self._model.num_parameters() <= _MAX_PARAMETERS_IN_F32:
            self._model.float()

    def _with_adapter(self, files: Files, base: Source | None) -> Any:
        from peft import PeftModel

        assert base is not None
        model = language_model(base.files)
        saved = Safetensors(files, "", "adapter_model").embedding_rows()
        if saved or len(self.tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(saved or len(self.tokenizer))
        name, revision = _location(files)
        return PeftModel.from_pretrained(model, name, revision=revision).eval()

    @property
    def stop_ids(self) -> tuple[int, ...]:
        stated = self._model.generation_config.eos_token_id
        return () if stated is None else tuple(stated) if isinstance(stated, list) else (stated,)

    @property
    def output_rows(self) -> int:
        return int(self._model.get_output_embeddings().weight.shape[0])

    def read_output_rows(self, rows: list[int]) -> list[list[float]]:
        return list(self._model.get_output_embeddings().weight.detach()[rows].float().tolist())

    def generate(self, question: str, limit: int, stops: tuple[int, ...]) -> list[int]:
        chat = [{"role": "user", "content": question}]
        settings = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": True}
        try:
            prompt = self.tokenizer.apply_chat_template(chat, return_tensors="pt", **settings).to(self._model.device)
            output = self._model.generate(
                input_ids=prompt["input_ids"],
                attention_mask=torch.ones_like(prompt["input_ids"]),
                max_new_tokens=limit,
                do_sample=False,
                use_cache=True,
                eos_token_id=list(stops) or None,
            )
        except Exception as error:
            raise EngineFailed(f"{self.name} cannot generate with it: {cause_of(error)}") from error
        return list(output[0, prompt["input_ids"].shape[1] :].tolist())


def quieten() -> None:
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="peft")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def language_model(files: Files, **options: Any) -> Any:
    """Without `options`, in its own precision and on a GPU if there is one."""
    options = options or {"dtype": "auto", **({"device_map": "auto"} if torch.cuda.is_available() else {})}
    config = load_pretrained(transformers.AutoConfig, files)
    takes_images = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    return load_pretrained(loader, files, **options).eval()


def load_pretrained(loader: Any, files: Files, **options: Any) -> Any:
    name, revision = _location(files)
    return loader.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def _location(files: Files) -> tuple[str, str | None]:
    files = files.repository if isinstance(files, RepositoryWithoutVocabulary) else files
    if isinstance(files, Repository):
        return files.repo, files.revision
    assert isinstance(files, Folder)
    return str(files.root), None


def cause_of(error: Exception) -> str:
    return excerpt(" ".join(str(error).split()) or type(error).__name__, 300)
