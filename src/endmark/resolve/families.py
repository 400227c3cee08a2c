"""Facts about known model families that a header may have lost. Each row cites its origin."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from endmark.contract.terms import Kind
from endmark.read.gguf import keys
from endmark.read.gguf.metadata import Metadata


class Family(NamedTuple):
    name: str
    citation: str
    architectures: tuple[str, ...] = ()
    """If given, one must be the model's."""
    name_parts: tuple[str, ...] = ()
    """If given, one must be in the model's name, once all but letters and digits are dropped."""
    control_tokens: tuple[str, ...] = ()
    """If given, all must be CONTROL tokens."""
    kind: Kind | None = None
    prefix: tuple[str, ...] | None = None
    suffix: tuple[str, ...] | None = None
    pair: tuple[str, ...] | None = None
    pooling: str | None = None
    prompt: str | None = None
    answers: tuple[str, str] | None = None
    dense_layers: int = 0
    leaves_prefix_to_template: bool = False
    """Its tokenizer adds no prefix, though the model needs one on every input."""
    separators: tuple[str, ...] = ()
    """What its template puts after an earlier answer, though the model ends on its EOS."""


class Head(NamedTuple):
    """The two linear layers of a sequence classifier, and the activation between them."""

    inner: str
    activation: str
    outer: str
    survives_conversion: bool = True
    norm: str | None = None
    """A layer norm before the outer layer. Such a head has its pooling and activation in config.json."""


class TaskPrompts(NamedTuple):
    """What an embedder's card says to put before a query and before a document."""

    name: str
    citation: str
    pattern: str
    """Found in the model's name, once that is in lower case with a space between its words."""
    query: str = ""
    document: str = ""
    variants: str | None = None
    """A pattern for the start of a text that has such a prompt already, with another instruction or title."""


_BERTS = ("bert", "nomic-bert", "nomic-bert-moe", "jina-bert-v2", "jina-bert-v3")
ENCODER_ARCHITECTURES = (
    *_BERTS,
    *("modern-bert", "neo-bert", "eurobert", "t5encoder", "llama-embed", "gemma-embedding", "gemma-embedding2"),
)
ENCODER_DECODER_ARCHITECTURES = (
    "t5",
    "mt5",
    "umt5",
    "longt5",
    "bart",
    "mbart",
    "marian",
    "pegasus",
    "m2m_100",
    "whisper",
)
# They look both ways, and still generate.
DIFFUSION_ARCHITECTURES = ("dream", "llada", "llada-moe", "rnd1")
# The closer of each well-known format of turns, with its opener.
TURN_FORMATS = {
    "<|im_end|>": "<|im_start|>",
    "<|eot_id|>": "<|start_header_id|>",
    "<end_of_turn>": "<start_of_turn>",
    "<turn|>": "<|turn>",
    "<|END_OF_TURN_TOKEN|>": "<|START_OF_TURN_TOKEN|>",
}
# By the `model_type` of a source.
HEADS = {
    "bert": Head("bert.pooler.dense", "Tanh", "classifier", survives_conversion=False),
    "distilbert": Head("pre_classifier", "ReLU", "classifier"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Head("classifier.dense", "Tanh", "classifier.out_proj")),
    "modernbert": Head("head.dense", "GELU", "classifier", norm="head.norm"),
}
# Keys of config.json that the converter drops, with the values that llama.cpp's computation fits. By `model_type`.
_GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python")
ASSUMED_SETTINGS: dict[str, dict[str, tuple[object, ...]]] = {
    **{
        kind: {"is_decoder": (False,), "hidden_act": _GELUS} for kind in ("bert", "roberta", "xlm-roberta", "camembert")
    },
    "distilbert": {"activation": _GELUS},
}
# Keys of config.json by which a language model's logits are multiplied (1) or divided (-1).
LOGIT_SCALES = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}

DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

FAMILIES = (
    Family(
        name="Qwen3-Embedding",
        citation="tokenizer.json and 1_Pooling/config.json of Qwen/Qwen3-Embedding-0.6B",
        architectures=("qwen3",),
        name_parts=("qwen3embedding",),
        kind="embedding",
        suffix=("<|endoftext|>",),
        pooling="last",
    ),
    Family(
        name="Qwen3-Reranker",
        citation="llama.cpp, conversion/qwen.py",
        architectures=("qwen3", "qwen3vl"),
        name_parts=("qwen3reranker", "qwen3vlreranker"),
        kind="reranker",
        pooling="rank",
        prompt=(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
            'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
            f"<|im_start|>user\n<Instruct>: {DEFAULT_INSTRUCTION}\n"
            "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        ),
        answers=("yes", "no"),
    ),
    Family(
        name="EmbeddingGemma",
        citation="llama.cpp issue 18677",
        architectures=("gemma-embedding",),
        name_parts=("embeddinggemma",),
        pooling="mean",
        dense_layers=2,
    ),
    Family(
        name="Gemma 4",
        citation="llama.cpp pull request 21500",
        architectures=("gemma4",),
        prefix=("<bos>",),
        leaves_prefix_to_template=True,
    ),
    Family(
        name="ERNIE 4.5",
        citation="convert_ernie4_5_tokenizer.py in transformers",
        control_tokens=("<|begin_of_sentence|>", "<|end_of_sentence|>", "</s>"),
        separators=("<|end_of_sentence|>",),
    ),
    Family(
        name="BERT",
        citation="BertProcessing in tokenizers",
        architectures=(*_BERTS, "modern-bert"),
        control_tokens=("[CLS]", "[SEP]"),
        prefix=("[CLS]",),
        suffix=("[SEP]",),
        pair=("[CLS]", "A", "[SEP]", "B", "[SEP]"),
    ),
    Family(
        name="RoBERTa and XLM-R",
        citation="RobertaProcessing in tokenizers; llama.cpp issue 14280 and pull request 9510",
        architectures=_BERTS,
        control_tokens=("<s>", "</s>"),
        prefix=("<s>",),
        suffix=("</s>",),
        pair=("<s>", "A", "</s>", "</s>", "B", "</s>"),
    ),
)

_INSTRUCTED = r"Instruct: .{0,2000}\nQuery:"
# Apart from FAMILIES, as a name says what a model was trained with, and nothing of its tokens. The first fit counts.
TASK_PROMPTS = (
    TaskPrompts(
        name="E5 instruct",
        citation="the cards of intfloat/multilingual-e5-large-instruct and intfloat/e5-mistral-7b-instruct",
        pattern=r"\bm?e5 (large instruct|mistral)\b",
        query=f"Instruct: {DEFAULT_INSTRUCTION}\nQuery: ",
        variants=_INSTRUCTED,
    ),
    TaskPrompts(
        name="E5",
        citation="the card of intfloat/e5-small-v2",
        pattern=r"\bm?e5 (small|base|large)\b|\bmultilingual e5\b",
        query="query: ",
        document="passage: ",
    ),
    TaskPrompts(
        name="BGE without an instruction",
        citation="the list of models on BGE's cards",
        pattern=r"\bbge\b.*\b(m3|noinstruct)\b",
    ),
    TaskPrompts(
        name="BGE for English",
        citation="the list of models on BGE's cards",
        pattern=r"\bbge (small|base|large) en\b",
        query="Represent this sentence for searching relevant passages: ",
    ),
    TaskPrompts(
        name="BGE for Chinese",
        citation="the list of models on BGE's cards",
        pattern=r"\bbge (small|base|large) zh\b",
        query="为这个句子生成表示以用于检索相关文章：",
    ),
    TaskPrompts(
        name="BGE on Gemma 2",
        citation="the card of BAAI/bge-multilingual-gemma2",
        pattern=r"\bbge multilingual gemma ?2\b",
        query=f"<instruct>{DEFAULT_INSTRUCTION}.\n<query>",
        variants=r"<instruct>.{0,2000}\n<query>",
    ),
    TaskPrompts(
        name="Nomic Embed Text",
        citation="the cards of nomic-ai/nomic-embed-text-v1.5 and v2-moe",
        pattern=r"\bnomic embed text\b",
        query="search_query: ",
        document="search_document: ",
    ),
    TaskPrompts(
        name="Nomic Embed Code",
        citation="the cards of nomic-ai/nomic-embed-code and nomic-ai/CodeRankEmbed",
        pattern=r"\b(nomic embed code|coderankembed)\b",
        query="Represent this query for searching relevant code: ",
    ),
    TaskPrompts(
        name="EmbeddingGemma",
        citation="the card of google/embeddinggemma-300m",
        pattern=r"\bembedding ?gemma",
        query="task: search result | query: ",
        document="title: none | text: ",
        variants=r"task: .{0,100} \| query: |title: .{0,2000} \| text: ",
    ),
    TaskPrompts(
        name="Qwen3-Embedding",
        citation="the card of Qwen/Qwen3-Embedding-0.6B",
        pattern=r"\bqwen3 embedding\b",
        query=f"Instruct: {DEFAULT_INSTRUCTION}\nQuery:",
        variants=_INSTRUCTED,
    ),
)

_LONGEST_NAME = 256
# As tiktoken lists them, with or without a gateway's prefix.
_OPENAI_NAMES = re.compile(
    r"(?:^|[/:])(?:text-embedding-(?:ada-|3-)|(?:text|code)-(?:search|similarity)-|gpt-[345])", re.IGNORECASE
)
_RETRIEVER_WORDS = re.compile(r"embed(?!ded)|rerank|\b(?:gte|e5|bge)\b|sentence.(?:transformers|similarity)")
_RERANKER_WORDS = re.compile(r"rank|marco|mono.?bert")
# A model that answers from retrieved text speaks of retrieval too.
_GENERATOR_WORDS = re.compile(r"augment|generat|conversational|chat|\brag\b|question.answering")
_CHAT_WORDS = re.compile(r"instruct|chat|assistant|\b(?:it|sft|dpo|rlhf|thinking)\b")


def find_family(metadata: Metadata) -> Family | None:
    """The one row that fits. A vocabulary that fits two, with both styles of markers, gets neither."""
    names = [re.sub(r"[^a-z0-9]", "", metadata.text(key).lower()) for key in (keys.NAME, keys.BASENAME)]
    vocabulary = metadata.vocabulary
    fitting = [
        family
        for family in FAMILIES
        if (not family.architectures or metadata.architecture in family.architectures)
        and (not family.name_parts or any(part in name for part in family.name_parts for name in names))
        and sum(map(vocabulary.is_control, vocabulary.find_all(family.control_tokens))) == len(family.control_tokens)
    ]
    family = fitting[0] if len(fitting) == 1 else None
    # A reranker that was trained from an embedder keeps its name.
    return None if family and family.kind == "embedding" and "cls.output.weight" in metadata.tensors else family


def find_task_prompts(metadata: Metadata, other_names: Iterable[str]) -> TaskPrompts | None:
    """By the first name that fits a row. Many a header has only a hash, so `other_names` follow its own."""
    in_parts = " ".join(map(metadata.text, (keys.BASENAME, "general.size_label", "general.finetune")))
    for name in (metadata.text(keys.NAME), in_parts, *other_names):
        words = re.sub(r"[^a-z0-9]+", " ", name[:_LONGEST_NAME].lower())
        if row := next((row for row in TASK_PROMPTS if re.search(row.pattern, words)), None):
            return row
    return None


def is_named_like_openai(name: str) -> bool:
    """Whether a client that asks for this model takes the vocabulary for tiktoken's."""
    return _OPENAI_NAMES.search(name[:_LONGEST_NAME]) is not None


def is_named_like_a_retriever(metadata: Metadata) -> bool:
    """A hint that an apparent generator is an embedder or reranker. It can only hold a repair back."""
    names = [metadata.text(keys.NAME), metadata.text(keys.BASENAME), *metadata.texts(keys.TAGS)]
    words = " ".join(names).lower().replace("_", " ")
    return bool(_RETRIEVER_WORDS.search(words) or ("retriev" in words and not _GENERATOR_WORDS.search(words)))


def is_named_like_a_reranker(metadata: Metadata) -> bool:
    return bool(_RERANKER_WORDS.search(" ".join(map(metadata.text, (keys.NAME, keys.BASENAME))).lower()))


def names_a_chat_model(name: str) -> bool:
    return bool(_CHAT_WORDS.search(name.lower().replace("_", " ")))


def is_named_like_a_chat_model(metadata: Metadata) -> bool:
    names = " ".join(map(metadata.text, (keys.NAME, keys.BASENAME, keys.FINETUNE)))
    return names_a_chat_model(names) and not is_named_like_a_retriever(metadata)
