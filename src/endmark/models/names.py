"""What a model's name and tags suggest about its kind. A name is only a hint, so it never causes a repair."""

import re
from typing import NamedTuple

_RETRIEVER_WORDS = re.compile(r"embed(?!ded)|rerank|\b(?:gte|e5|bge)\b|sentence.(?:transformers|similarity)")
_RERANKER_WORDS = re.compile(r"rank|marco|mono.?bert")
# A model that answers from retrieved text speaks of retrieval too.
_GENERATOR_WORDS = re.compile(r"augment|generat|conversational|chat|\brag\b|question.answering")
_CHAT_WORDS = re.compile(r"instruct|chat|assistant|\b(?:it|sft|dpo|rlhf|thinking)\b")


class ModelNames(NamedTuple):
    """The `general.*` keys of a GGUF."""

    name: str = ""
    basename: str = ""
    size_label: str = ""
    finetune: str = ""
    tags: tuple[str, ...] = ()

    @property
    def suggest_retriever(self) -> bool:
        """Whether they suggest an embedder or a reranker."""
        words = " ".join((self.name, self.basename, *self.tags)).lower().replace("_", " ")
        return bool(_RETRIEVER_WORDS.search(words) or ("retriev" in words and not _GENERATOR_WORDS.search(words)))

    @property
    def suggest_reranker(self) -> bool:
        return bool(_RERANKER_WORDS.search(f"{self.name} {self.basename}".lower()))

    @property
    def suggest_chat_model(self) -> bool:
        words = f"{self.name} {self.basename} {self.finetune}".lower().replace("_", " ")
        return bool(_CHAT_WORDS.search(words)) and not self.suggest_retriever
