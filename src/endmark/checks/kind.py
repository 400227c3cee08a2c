"""What a model is for, and how its vectors are pooled."""

from endmark.checks.identified import IdentifiedModel
from endmark.contract.values import GENERATORS, Evidence, Kind
from endmark.formats.gguf import keys
from endmark.formats.gguf.metadata import Metadata
from endmark.formats.hf.tasks import CLASSIFIER
from endmark.models.architectures import DIFFUSION_ARCHITECTURES, ENCODER_ARCHITECTURES
from endmark.text import counted, excerpt


def has_classifier_head(metadata: Metadata) -> bool:
    return "cls.output.weight" in metadata.tensors or "cls.weight" in metadata.tensors


def is_causal(metadata: Metadata) -> bool:
    stated = metadata.flag(metadata.key("attention.causal"))
    return metadata.architecture not in ENCODER_ARCHITECTURES if stated is None else stated


def source_lacks_the_head(facts: IdentifiedModel) -> bool:
    """Whether the source is an embedder, and so at most the parent of this file, which scores with a head."""
    source, metadata = facts.source and facts.source.source, facts.metadata
    if not source or not source.declared or source.declared[0] != "embedding" or source.is_classifier:
        return False
    return "cls.output.weight" in metadata.tensors and metadata.pooling in (None, "rank")


def other_task(facts: IdentifiedModel) -> str | None:
    """What the model is, if it is of no kind that endmark handles."""
    metadata, task = facts.stated, facts.source.source.other_task if facts.source else None
    if not facts.is_hf_folder:
        # A GGUF of an encoder can only be run for its vectors, whatever its source was for, unless it has a head.
        has_labels = len(metadata.texts(metadata.key("classifier.output_labels"))) > 1
        task = CLASSIFIER if has_labels and metadata.architecture in ENCODER_ARCHITECTURES else None
    if task != CLASSIFIER:
        return task
    # A few rerankers have two labels.
    is_declared = facts.source and facts.source.named and not facts.source.source.other_task
    return None if is_declared or metadata.pooling or metadata.names.suggest_reranker else task


def resolve_kind(facts: IdentifiedModel) -> tuple[Kind, Evidence]:
    metadata, matched = facts.stated, facts.source
    pooling_key, pooling = metadata.pooling_key, metadata.pooling
    if not (pooling and facts.is_overridden(pooling_key)):
        if matched and matched.named and matched.source.declared and not source_lacks_the_head(facts):
            return matched.source.declared
        if facts.family and facts.family.kind:
            return facts.family.kind, facts.family_evidence("is recognised by its name")
    if pooling:
        return "reranker" if pooling == "rank" else "embedding", facts.key_evidence(pooling_key, f"is {pooling}")
    if "{query}" in metadata.text(keys.RERANK_PROMPT):
        return "reranker", facts.key_evidence(keys.RERANK_PROMPT, "is present")
    if metadata.architecture in ENCODER_ARCHITECTURES:
        head = has_classifier_head(metadata)
        said = f"is {excerpt(metadata.architecture)}, an encoder{' with a classifier head' if head else ''}"
        return "reranker" if head else "embedding", facts.key_evidence(keys.ARCHITECTURE, said)
    if not is_causal(metadata) and metadata.architecture not in DIFFUSION_ARCHITECTURES:
        evidence = facts.key_evidence(metadata.key("attention.causal"), "is false, so the model cannot generate")
        return "reranker" if has_classifier_head(metadata) else "embedding", evidence
    if metadata.chat_templates:
        return "chat", Evidence("source" if facts.is_hf_folder else "GGUF", keys.CHAT_TEMPLATE, "is present")
    if facts.packaging and facts.packaging.has_chat_format:
        return "chat", Evidence("Ollama manifest", "a template", "is present")
    if matched and matched.named and matched.source.templates:
        return "chat", Evidence("source", "chat_template", "is present")
    return "base", Evidence("GGUF", keys.CHAT_TEMPLATE, "is absent, and nothing marks an embedder")


def resolve_pooling(facts: IdentifiedModel, kind: Kind) -> tuple[str | None, list[Evidence]]:
    metadata = facts.stated
    if kind in GENERATORS:
        return None, []
    if not facts.is_overridden(metadata.pooling_key):
        if kind == "reranker":
            return "rank", [Evidence("engine default", "a reranker", "is scored by its head")]
        if facts.source and (stated := facts.source.source.pooling):
            return stated.name, [Evidence(stated.file, "pooling_mode", f"is {stated.name}")]
        if facts.family and facts.family.pooling:
            return facts.family.pooling, [facts.family_evidence(f"pools by {facts.family.pooling}")]
    pooling = metadata.pooling if facts.is_overridden(metadata.pooling_key) or metadata.pooling != "rank" else None
    return pooling, [facts.key_evidence(metadata.pooling_key, f"is {pooling or 'none'}")]


def resolve_dense_layers(facts: IdentifiedModel) -> tuple[int, list[Evidence]]:
    if facts.source and (modules := facts.source.source.modules):
        count = sum(module.dense is not None for module in modules)
        return count, [Evidence("modules.json", "type", f"lists {counted(count, 'Dense layer')} after pooling")]
    if facts.family and (count := facts.family.dense_layers):
        return count, [facts.family_evidence(f"has {counted(count, 'dense layer')} after pooling")]
    return 0, []
