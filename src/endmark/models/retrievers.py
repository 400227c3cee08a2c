"""What serving needs to know about embedders and rerankers: their heads, settings and task prompts."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from endmark.models.families import DEFAULT_INSTRUCTION
from endmark.models.names import ModelNames


class ClassifierHead(NamedTuple):
    """The two linear layers of a sequence classifier, and the activation between them."""

    inner: str
    activation: str
    outer: str
    survives_conversion: bool = True
    norm: str | None = None
    """A layer norm before the outer layer. Such a head has its pooling and activation in config.json."""


class HeadSettings(NamedTuple):
    """The settings of a head with a layer norm, such as ModernBERT's.

    The defaults apply to a GGUF without keys for them.
    """

    pooling: str = "mean"
    activation: str = "gelu"


class TaskPrompts(NamedTuple):
    """What an embedder's model card says to put before a query and before a document."""

    name: str
    citation: str
    pattern: str
    """A regex for the model's name, after that is lowercased and its words are separated by spaces."""
    query: str = ""
    document: str = ""
    variants: str | None = None
    """A regex for the start of a text that already has such a prompt, with another instruction or title."""


# By the `model_type` of a source.
HEADS = {
    "bert": ClassifierHead("bert.pooler.dense", "Tanh", "classifier", survives_conversion=False),
    "distilbert": ClassifierHead("pre_classifier", "ReLU", "classifier"),
    **dict.fromkeys(
        ("roberta", "xlm-roberta", "camembert"), ClassifierHead("classifier.dense", "Tanh", "classifier.out_proj")
    ),
    "modernbert": ClassifierHead("head.dense", "GELU", "classifier", norm="head.norm"),
}
# Keys of config.json that the converter drops, with the values that a GGUF engine assumes. By `model_type`.
_GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python")
ASSUMED_SETTINGS: dict[str, dict[str, tuple[object, ...]]] = {
    **{
        kind: {"is_decoder": (False,), "hidden_act": _GELUS} for kind in ("bert", "roberta", "xlm-roberta", "camembert")
    },
    "distilbert": {"activation": _GELUS},
}
# Keys of config.json by which a language model's logits are multiplied (1) or divided (-1).
LOGIT_SCALES = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}

# The instruction in a yes/no reranker's prompt: a placeholder, or the text after Qwen3-Reranker's `<Instruct>: `. That
# text runs to the end of its line, to a special token, or to the label of the next field.
RERANK_INSTRUCTION = re.compile(
    r"\{instruction\}|(?<=<Instruct>: )(?:(?!\s*(?:<?\w+>?:\s*)?\{(?:query|document)\}|<\|).)+"
)

_INSTRUCTED = r"Instruct: .{0,2000}\nQuery:"
# Separate from FAMILIES, because a name shows which prompts a model was trained with, but nothing about its special
# tokens. The first match wins.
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


def find_task_prompts(stated: ModelNames, other_names: Iterable[str]) -> TaskPrompts | None:
    """Uses the first name that matches a row.

    Many GGUFs have only a hash as their name, so `other_names` are tried next.
    """
    in_parts = " ".join((stated.basename, stated.size_label, stated.finetune))
    for name in (stated.name, in_parts, *other_names):
        words = re.sub(r"[^a-z0-9]+", " ", name[:_LONGEST_NAME].lower())
        if row := next((row for row in TASK_PROMPTS if re.search(row.pattern, words)), None):
            return row
    return None


def is_named_like_openai(name: str) -> bool:
    """Whether a client that requests this model name would tokenize with tiktoken."""
    return _OPENAI_NAMES.search(name[:_LONGEST_NAME]) is not None
