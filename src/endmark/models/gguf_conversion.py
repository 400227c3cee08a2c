"""The names that llama.cpp's converter, convert_hf_to_gguf.py, gives to what it writes."""

# `tokenizer.ggml.model`, by the type of the model in tokenizer.json.
GGUF_TOKENIZER_MODELS = {"WordPiece": "bert", "Unigram": "t5", "BPE": "gpt2"}
DEFAULT_GGUF_TOKENIZER_MODEL = "llama"

# `general.architecture`, where it differs from the `model_type` in config.json.
GGUF_ARCHITECTURES = {
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "distilbert"), "bert"),
    "modernbert": "modern-bert",
    "nomic_bert": "nomic-bert",
    "qwen3_vl": "qwen3vl",
    "gemma4_text": "gemma4",
}

# GGUFs that accompany a model and have no vocabulary, by their `general.type` or `general.architecture`.
COMPANION_TYPES = {"mmproj": "a projector", "projector": "a projector", "clip": "a projector", "adapter": "an adapter"}
# Words in the file name of an importance matrix or a draft head. Letter case matters: Model-MTP-Q4_K_M.gguf is a
# whole model that includes such a head.
COMPANION_FILE_WORDS = ("imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")

_CONTROL_TEXTS = ("<pad>", "<mask>", "<2mass>", "[@BOS@]")
_CONTROL_BRACKETS = (("<|", "|>"), ("<｜", "｜>"), ("<unused", ">"))


def looks_special(text: str) -> bool:
    """Whether the converter types an added token as CONTROL by its text alone (`does_token_look_special`)."""
    return text in _CONTROL_TEXTS or any(text.startswith(a) and text.endswith(b) for a, b in _CONTROL_BRACKETS)
