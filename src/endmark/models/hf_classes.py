"""Names from transformers and sentence-transformers: model classes, model types and tokenizer classes."""

EXAMPLE_HUB_NAME = "google-bert/bert-base-cased"

# Tokenizer classes of transformers 4, by the start of their names.
TOKENIZERS_THAT_ADD_BOS_BY_DEFAULT = ("Llama", "CodeLlama", "Gemma", "Cohere")
TOKENIZERS_THAT_IGNORE_ADD_BOS_AND_EOS = ("PreTrained", "TokenizersBackend", "GPT2", "Qwen2")

# The class that runs tokenizer.json as it is. transformers 4 knows only this name for it.
GENERIC_TOKENIZER = "PreTrainedTokenizerFast"
GENERIC_TOKENIZERS = ("PreTrained", "TokenizersBackend")
# transformers 5 gives this class a SentencePiece pre-tokenizer, whatever tokenizer.json has.
SENTENCEPIECE_TOKENIZER = "LlamaTokenizer"
# It also gives these a pre-tokenizer of their own, which splits text by this pattern.
PATTERN_OF_TOKENIZER_CLASS = {
    "GPT2Tokenizer": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "Qwen2Tokenizer": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}

# Tokenizer classes that build their own post-processor. Each name is in lower case, without "Tokenizer" and "Fast".
BERT_TOKENIZERS = ("bert", "distilbert", "electra")
ROBERTA_TOKENIZERS = ("roberta", "xlmroberta", "camembert")

# A WordPiece tokenizer with this word in its class name does not use BERT's normalizer.
WORDPIECE_WITH_OWN_NORMALIZER = "Japanese"

# Early releases of sentence-transformers wrote `sentence_NAME_config.json`. The first that exists is used.
SENTENCE_CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")

# The name of the input embedding tensor, as a regular expression.
EMBEDDING_TENSOR = r"(^|\.)(embed_tokens|word_embeddings|tok_embeddings|embed_in|wte|shared)\.weight$"
# The output matrix, and the input embeddings that take its place in a model with tied weights.
LM_HEAD_TENSOR = "lm_head.weight"
LM_HEAD_MODULES = ("lm_head", "embed_out")
# The same as a regular expression. PEFT puts `base_layer` into the name of a table that it adapts.
OUTPUT_TENSOR = r"(^|\.)(lm_head|embed_out)(\.base_layer)?\.weight$|^output\.weight$"
TIED_EMBEDDING_TENSORS = ("model.embed_tokens.weight", "embed_tokens.weight")

# transformers loads the GGUF of such a model type only as another, which differs in nothing but a sliding window.
MODEL_TYPE_FOR_GGUF = {"mistral": "llama"}

# Models that endmark does not handle, by the end of the class name in `architectures`.
UNSUPPORTED_CLASSES = {
    "a masked language model": ("ForMaskedLM", "ForPreTraining"),
    "a token classifier": ("ForTokenClassification",),
    "a question-answering or multiple-choice model": ("ForQuestionAnswering", "ForMultipleChoice"),
    "a speech model": ("ForCTC", "ForSpeechSeq2Seq", "ForAudioClassification", "ForTextToSpeech", "ForSpeechToText"),
    "an image model": ("ForImageClassification", "ForObjectDetection", "Segmentation", "ForDepthEstimation"),
}
# The same by `model_type`, for those whose class is named like that of a text generator or an embedder.
UNSUPPORTED_MODEL_TYPES = {
    "a speech model": ("whisper", "*speech*", "moonshine", "bark", "vits", "musicgen"),
    "a model that translates or summarizes": ("bart", "mbart", "marian", "pegasus*", "m2m_100"),
    "an image model": ("vision-encoder-decoder", "clip", "siglip", "siglip2", "timm_wrapper"),
}


def has_sequence_classifier(architectures: tuple[str, ...]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in architectures)


def has_bidirectional_class(architectures: tuple[str, ...]) -> bool:
    return any("Bidirectional" in name for name in architectures)
