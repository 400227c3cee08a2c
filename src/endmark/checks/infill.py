"""Fill-in-the-middle tokens that llama.cpp does not find by their names."""

import re
from collections.abc import Iterator

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import Fault, Rule
from endmark.contract.compare import Differences
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_token
from endmark.text import listed

TOKENIZER_INFILL = Rule("""tokenizer-infill: The vocabulary has fill-in-the-middle tokens that llama.cpp does not find.
    llama-server's `/infill` then answers 501. This is a warning, and the repair writes the three keys.""")

_ROLES = {keys.FIM_PRE: "prefix|pre|begin", keys.FIM_SUF: "suffix|suf|hole", keys.FIM_MID: "middle|mid|end"}
_NAMES = {key: re.compile(rf"[\W_]+fim[\W_]*(?:{words})[\W_]+", re.IGNORECASE) for key, words in _ROLES.items()}


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    metadata, vocabulary, llama_vocab = model.metadata, model.vocabulary, view.llama_vocab
    if not (model.generates and llama_vocab):
        return
    lacking = [key for key in _NAMES if key not in llama_vocab.ids and metadata.token(keys.OLD_FIM_SLOTS[key]) is None]
    named = (
        {text: token for text, token in vocabulary.matched_whole.items() if "fim" in text.lower()} if lacking else {}
    )
    found = {key: [token for text, token in named.items() if _NAMES[key].fullmatch(text)] for key in lacking}
    if lacking and all(len(tokens) == 1 for tokens in found.values()):
        tokens = [tokens[0] for tokens in found.values()]
        evidence = f"it has {vocabulary.describe_all(tokens)}, but not {listed(lacking)}"
        edits = tuple(set_token(metadata, key, token) for key, token in zip(lacking, tokens, strict=True))
        yield Fault(TOKENIZER_INFILL, "infill requests will be refused", evidence, edits, severity="warning")
