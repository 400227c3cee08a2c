"""Runs a model in transformers on given token ids, as the reference for another engine. Its own code is never run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from endmark.backends.transformers_model import cause_of, language_model, load_pretrained, quieten
from endmark.errors import EngineFailed
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.source import Source
from endmark.models.hf_classes import MODEL_TYPE_FOR_GGUF

# The default leaves out Gemma 2's softcapping of attention.
_EXACT = {"dtype": torch.float32, "attn_implementation": "eager"}


@contextmanager
def _running(what: str) -> Iterator[None]:
    quieten()
    try:
        with torch.no_grad():
            yield
    except Exception as error:  # transformers and torch raise errors of every kind.
        raise EngineFailed(f"transformers cannot run {what}: {cause_of(error)}") from error


def from_gguf(source: Source, path: Path, metadata: Metadata) -> Any:
    """A language model with the GGUF's dequantized weights, under the source's config."""
    with _running("the GGUF's weights"):
        config = load_pretrained(transformers.AutoConfig, source.files, subfolder=source.folder).get_text_config()
        if other_type := MODEL_TYPE_FOR_GGUF.get(config.model_type):
            settings = {key: value for key, value in config.to_dict().items() if key != "model_type"}
            config = transformers.AutoConfig.for_model(other_type, **settings)
        config.vocab_size = metadata.embedding_rows
        config.tie_word_embeddings = keys.OUTPUT not in metadata.tensors
        vars(config).pop("quantization_config", None)
        options = {"config": config, "output_loading_info": True, "trust_remote_code": False, **_EXACT}
        with redirect_stderr(StringIO()):  # It shows a progress bar whatever the settings.
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                path.absolute().parent, gguf_file=str(path.absolute()), **options
            )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"it finds no tensor for {missing[0]}")
        return model.eval()


def from_source(source: Source) -> Any:
    with _running("the source"):
        return language_model(source.files, **_EXACT)


def logprobs_after(model: Any, ids: Sequence[int], lengths: Sequence[int]) -> NDArray[np.float32]:
    """Of every token, after each of these numbers of `ids`."""
    with _running("the text"):
        places = torch.tensor(lengths) - 1
        logits = model(torch.tensor([ids]), use_cache=False, logits_to_keep=places).logits[0]
        # Some models ignore `logits_to_keep`.
        return np.asarray(torch.log_softmax(logits if len(logits) == len(places) else logits[places], -1).numpy())


@contextmanager
def with_other_rope(model: Any, power: float, factor: float) -> Iterator[None]:
    """Raises the RoPE base to `power`, and scales positions by `factor`, in the layers that attend to everything."""
    tables = [table for name, table in model.named_buffers() if name.endswith("inv_freq") and "sliding" not in name]
    saved = [table.clone() for table in tables]
    for table in tables:
        table.pow_(power).div_(factor)
    try:
        yield
    finally:
        for table, right in zip(tables, saved, strict=True):
            table.copy_(right)


def token_vectors(source: Source, ids: Sequence[int]) -> NDArray[np.float32]:
    with _running("the source"):
        model = load_pretrained(transformers.AutoModel, source.files, subfolder=source.folder, dtype=torch.float32)
        return np.asarray(model.eval()(torch.tensor([ids])).last_hidden_state[0].numpy())
