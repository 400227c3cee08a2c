"""What a model is for: chat, plain completion, embedding or reranking."""

from endmark.checks.identified import IdentifiedModel
from endmark.contract.values import Evidence, Kind
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.tasks import CLASSIFIER
from endmark.models.architectures import DIFFUSION_ARCHITECTURES, ENCODER_ARCHITECTURES
from endmark.text import excerpt


def has_classifier_head(metadata: Metadata) -> bool:
    return keys.CLASSIFIER in metadata.tensors or keys.POOLER in metadata.tensors


def is_causal(metadata: Metadata) -> bool:
    stated = metadata.flag(metadata.key(keys.CAUSAL))
    return metadata.architecture not in ENCODER_ARCHITECTURES if stated is None else stated


def source_lacks_the_head(model: IdentifiedModel) -> bool:
    """Whether the source is an embedder, and so at most the base model of this file, which has a reranker's head."""
    source, metadata = model.source, model.metadata
    if not source or not source.declared or source.declared[0] != "embedding" or source.is_classifier:
        return False
    return keys.CLASSIFIER in metadata.tensors and metadata.pooling in (None, "rank")


def unhandled_task(model: IdentifiedModel) -> str | None:
    """What the model is, in words, if it is of no kind that endmark handles."""
    metadata, task = model.stated, model.source.other_task if model.source else None
    is_declared = model.has_named_source and not task
    if not model.is_hf_folder:
        # A GGUF of an encoder can only be run for its vectors, whatever its source was for, unless it has a head.
        has_labels = len(metadata.texts(metadata.key(keys.CLASSIFIER_LABELS))) > 1
        task = CLASSIFIER if has_labels and metadata.architecture in ENCODER_ARCHITECTURES else None
    # A few rerankers have two labels.
    return None if task == CLASSIFIER and (is_declared or metadata.pooling or metadata.names.suggest_reranker) else task


def resolve_kind(model: IdentifiedModel) -> tuple[Kind, Evidence]:
    metadata, named = model.stated, model.source if model.has_named_source else None
    pooling_key, pooling = metadata.pooling_key, metadata.pooling
    if not (pooling and model.is_overridden(pooling_key)):
        if named and named.declared and not source_lacks_the_head(model):
            return named.declared
        if model.family and model.family.kind:
            return model.family.kind, model.family_evidence("is recognised by its name")
    if pooling:
        return "reranker" if pooling == "rank" else "embedding", model.key_evidence(pooling_key, f"is {pooling}")
    if "{query}" in metadata.text(keys.RERANK_PROMPT):
        return "reranker", model.key_evidence(keys.RERANK_PROMPT, "is present")
    if metadata.architecture in ENCODER_ARCHITECTURES:
        head = has_classifier_head(metadata)
        said = f"is {excerpt(metadata.architecture)}, an encoder{' with a classifier head' if head else ''}"
        return "reranker" if head else "embedding", model.key_evidence(keys.ARCHITECTURE, said)
    if not is_causal(metadata) and metadata.architecture not in DIFFUSION_ARCHITECTURES:
        evidence = model.key_evidence(metadata.key(keys.CAUSAL), "is false, so the model cannot generate")
        return "reranker" if has_classifier_head(metadata) else "embedding", evidence
    if metadata.chat_templates:
        return "chat", Evidence("source" if model.is_hf_folder else "GGUF", keys.CHAT_TEMPLATE, "is present")
    if model.manifest and model.manifest.has_chat_format:
        return "chat", Evidence("Ollama manifest", "a template", "is present")
    if named and named.templates:
        return "chat", Evidence("source", "chat_template", "is present")
    return "base", Evidence("GGUF", keys.CHAT_TEMPLATE, "is absent, and nothing marks an embedder")
