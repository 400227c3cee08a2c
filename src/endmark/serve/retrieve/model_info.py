"""Describes an embedder or reranker: in the log at startup, and in Text Embeddings Inference's `/info` format."""

from collections.abc import Iterator
from importlib.metadata import version

from endmark.backends.client import Json
from endmark.serve.requests import MAX_BATCH
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.requests import TruncationOptions
from endmark.serve.retrieve.reranking import Reranker
from endmark.text import excerpt, listed


def startup_notes(service: Embedder | Reranker) -> Iterator[str]:
    """Yields the startup log lines about length limits and task prompts."""
    inputs, policy = service.inputs, service.inputs.served.policy
    if inputs.source:
        encoding = inputs.source.encoding
        lengths = [
            f"{length} tokens for a {task}"
            for task, length in {**encoding.lengths, "text": encoding.max_length}.items()
            if length and length <= inputs.limit
        ]
        if lengths:
            refusal = (
                "" if policy.truncate else f"; without --truncate, an input of over {inputs.limit} tokens is refused"
            )
            yield f"the source's length limit applies: {listed(lengths)}{refusal}"
    else:
        yield f"an input may have {inputs.limit} tokens; --source applies the model's own limit, which may be lower"
    if isinstance(service, Embedder):
        for task, prompt in service.prompt_selector.by_task.items():
            if prompt:
                yield f'an input gets the prompt "{excerpt(prompt, 200)}" if its request has "input_type": "{task}"'


def info(service: Embedder | Reranker) -> Json:
    inputs, served = service.inputs, service.inputs.served
    if isinstance(service, Embedder):
        kind: Json = {"embedding": {"pooling": (served.contract.pooling or "").replace("last", "last_token")}}
    else:
        kind = {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
    longest, slots = inputs.budget(TruncationOptions()).tokens, served.backend.info.slots or 1
    return {
        "model_id": served.name,
        "served_model_name": served.name,
        "model_sha": None,
        "model_dtype": "float32",  # Of the results. A GGUF's weights have several types.
        "model_type": kind,
        "max_concurrent_requests": slots,
        "max_input_length": longest,
        "max_batch_tokens": served.backend.info.batch_tokens or inputs.limit * slots,
        "max_batch_requests": None,
        "max_client_batch_size": MAX_BATCH,
        "auto_truncate": True,
        "tokenization_workers": 1,
        "version": version("endmark"),
        "sha": None,
        "docker_label": None,
    }
