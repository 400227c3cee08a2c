"""Recognises from config.json the kinds of model that endmark does not handle, such as speech models."""

from fnmatch import fnmatchcase

from endmark.formats.hf.files import TOKENIZER_FILES, Files, Node
from endmark.models.hf_classes import UNSUPPORTED_CLASSES, UNSUPPORTED_MODEL_TYPES, has_sequence_classifier

CLASSIFIER = "a text classifier"


def not_handled(task: str) -> str:
    return f"it is {task}, and endmark handles only text generators, embedders and rerankers"


def other_task(files: Files, config: Node, architectures: tuple[str, ...]) -> str | None:
    """A description of the model, if it is not a text generator, an embedder or a reranker."""
    for task, endings in UNSUPPORTED_CLASSES.items():
        if architectures and all(name.endswith(endings) for name in architectures):
            return task
    if has_sequence_classifier(architectures) and _label_count(config) > 1:
        return CLASSIFIER
    for task, patterns in UNSUPPORTED_MODEL_TYPES.items():
        if any(fnmatchcase(config["model_type"].get(str, ""), pattern) for pattern in patterns):
            return task
    takes_media = files.has("preprocessor_config.json") or config["pretrained_cfg"]
    return "an image or audio model" if takes_media and not any(map(files.has, TOKENIZER_FILES)) else None


def _label_count(config: Node) -> int:
    # transformers leaves the labels out of the file when there are two, which is its default.
    was_saved_by_transformers = config["transformers_version"] or config["finetuning_task"]
    stated = len(config["id2label"].get(dict, {})) or config["num_labels"].get(int, 0)
    return stated or (2 if was_saved_by_transformers else 1)
