"""Fill-in-the-middle (FIM) tokens that the engine does not find by their names."""

import re
from collections.abc import Iterator

from endmark.checks.findings import Problem, Rule
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import Comparison
from endmark.contract.values import NOT_APPLICABLE, Edit
from endmark.formats.gguf import keys
from endmark.text import listed

TOKENIZER_INFILL = Rule("""tokenizer-infill: The vocabulary has fill-in-the-middle tokens that llama.cpp does not find.
    llama-server's `/infill` then answers 501. This is a warning, and the repair writes the three keys.""")

_ROLES = {keys.FIM_PRE: "prefix|pre|begin", keys.FIM_SUF: "suffix|suf|hole", keys.FIM_MID: "middle|mid|end"}
_NAMES = {key: re.compile(rf"[\W_]+fim[\W_]*(?:{words})[\W_]+", re.IGNORECASE) for key, words in _ROLES.items()}


def needed(model: ResolvedModel) -> dict[str, object]:
    """Each key for which exactly one special token has a fitting name."""
    named = {text: token for text, token in model.vocabulary.matched_whole.items() if "fim" in text.lower()}
    found = {key: [token for text, token in named.items() if name.fullmatch(text)] for key, name in _NAMES.items()}
    return {"infill": {key: tokens[0] for key, tokens in found.items() if len(tokens) == 1} or NOT_APPLICABLE}


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    for difference in comparison.of("infill"):
        lacking = {key: token for key, token in difference.needed.items() if key not in difference.applied}
        if {*lacking, *difference.applied} == _NAMES.keys():  # With only some of the three, infill still cannot work.
            tokens = model.vocabulary.describe_all(difference.tokens)
            evidence = f"the vocabulary has {tokens}, but the file lacks {listed(lacking)}"
            edit = Edit("infill", lacking, "add")
            yield Problem(TOKENIZER_INFILL, "infill requests will be refused", evidence, edit=edit, severity="warning")
