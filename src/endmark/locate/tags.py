"""Which of a repository's GGUFs a quantization's tag means (`find_best_model` in llama.cpp's common/download.cpp)."""

import re

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# In this letter case only: Model-MTP-Q4_K_M.gguf is a whole model that has such a head.
_NO_MODELS = ("imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")


def pick(files: list[str], tag: str | None) -> str | None:
    """`files` are sorted, and of a split model only the first part is among them."""
    models = [file for file in files if not _is_companion(file)]
    # `latest` is how Ollama lists a model that was pulled without a tag.
    if tag is None or tag.lower() == "latest":
        picked = (_first_with(models, default) for default in _DEFAULT_TAGS)
        return next(filter(None, [*picked, *models]), None)
    return _first_with(models, tag)


def is_projector(file: str) -> bool:
    return "mmproj" in file.rpartition("/")[2].lower()


def _with_tag(files: list[str], tag: str) -> list[str]:
    """All that have the tag between any separators. Q4_K fits neither IQ4_K nor Q4_K_M."""
    fits = re.compile(rf"(?:^|[-._/]){re.escape(tag)}(?:[-./]|$)", re.IGNORECASE).search
    return [file for file in files if fits(file) and not is_projector(file)]


def _is_companion(file: str) -> bool:
    return is_projector(file) or any(word in file.rpartition("/")[2] for word in _NO_MODELS)


def _first_with(models: list[str], tag: str) -> str | None:
    fits = re.compile(rf"(?:^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE).search
    if found := next(filter(fits, models), None):
        return found
    # llama.cpp would give up here, on model_Q4_0.gguf or Q4_0/model.gguf. A lone such file leaves no doubt.
    loose = _with_tag(models, tag)
    return loose[0] if len(loose) == 1 else None
