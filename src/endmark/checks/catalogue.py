"""Every rule by its id. docs/rules.md is written from this."""

from importlib import import_module
from pkgutil import walk_packages

from endmark import checks
from endmark.checks.findings import Rule


def _all_rules() -> dict[str, Rule]:
    names = (found.name for found in walk_packages(checks.__path__, f"{checks.__name__}.") if found.name != __name__)
    rules = {each.id: each for name in names for each in vars(import_module(name)).values() if isinstance(each, Rule)}
    return dict(sorted(rules.items()))


RULES = _all_rules()
# The rules whose findings mean that the engine gives other ids, another prompt or other scores than the source.
ABOUT_IDS = {
    *(f"tokenizer-{word}" for word in ("kind", "split", "tokens", "types", "merges", "spaces", "normalizer")),
    *("tokenizer-markers", "tokenizer-differs"),
}
ABOUT_TEMPLATES = {
    "marker-absent",
    *(f"template-{word}" for word in ("missing", "broken", "no-prompt", "refuses", "drops")),
}
ABOUT_SCORES = {
    "pair-layout",
    "pooler-dropped",
    "segments-needed",
    *(name for name in RULES if name.startswith("rerank-")),
}
ABOUT_HYPERPARAMETERS = {name for name in RULES if name.startswith("hyperparameter-")}
