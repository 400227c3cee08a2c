"""Facts about known model families that a header may have lost. Each row cites its origin."""

import re
from typing import NamedTuple

from endmark.contract.values import Kind
from endmark.contract.vocabulary import Vocabulary
from endmark.models.architectures import BERT_ARCHITECTURES
from endmark.models.names import ModelNames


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
    """Its tokenizer adds no BOS, though the model needs one on every input."""
    separators: tuple[str, ...] = ()
    """What its template puts after an earlier answer, though the model ends on its EOS."""


# The end-of-turn token of each well-known chat format, with the token that starts its role headers.
TURN_FORMATS = {
    "<|im_end|>": "<|im_start|>",
    "<|eot_id|>": "<|start_header_id|>",
    "<end_of_turn>": "<start_of_turn>",
    "<turn|>": "<|turn>",
    "<|END_OF_TURN_TOKEN|>": "<|START_OF_TURN_TOKEN|>",
}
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
        architectures=(*BERT_ARCHITECTURES, "modern-bert"),
        control_tokens=("[CLS]", "[SEP]"),
        prefix=("[CLS]",),
        suffix=("[SEP]",),
        pair=("[CLS]", "A", "[SEP]", "B", "[SEP]"),
    ),
    Family(
        name="RoBERTa and XLM-R",
        citation="RobertaProcessing in tokenizers; llama.cpp issue 14280 and pull request 9510",
        architectures=BERT_ARCHITECTURES,
        control_tokens=("<s>", "</s>"),
        prefix=("<s>",),
        suffix=("</s>",),
        pair=("<s>", "A", "</s>", "</s>", "B", "</s>"),
    ),
)


def find_family(architecture: str, stated: ModelNames, vocabulary: Vocabulary, has_score_head: bool) -> Family | None:
    """The one row that fits. A vocabulary that fits two, with both styles of special tokens, gets neither."""
    names = [re.sub(r"[^a-z0-9]", "", name.lower()) for name in (stated.name, stated.basename)]
    fitting = [
        family
        for family in FAMILIES
        if (not family.architectures or architecture in family.architectures)
        and (not family.name_parts or any(part in name for part in family.name_parts for name in names))
        and sum(map(vocabulary.is_control, vocabulary.find_all(family.control_tokens))) == len(family.control_tokens)
    ]
    family = fitting[0] if len(fitting) == 1 else None
    # A reranker that was trained from an embedder keeps its name.
    return None if family and family.kind == "embedding" and has_score_head else family
