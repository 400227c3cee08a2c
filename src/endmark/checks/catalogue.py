"""Every rule by its id. docs/rules.md is written from this."""

from types import ModuleType

from endmark.checks import fidelity, files, quantizations
from endmark.checks.diagnose import MODULES
from endmark.checks.preconditions import tokenizer_model
from endmark.checks.rule import Rule
from endmark.checks.template import rules as templates
from endmark.checks.tokenizer import pre_tokenizer
from endmark.checks.tokenizer import rules as tokenizer


def _rules_of(*modules: ModuleType) -> dict[str, Rule]:
    return {value.id: value for module in modules for value in vars(module).values() if isinstance(value, Rule)}


RULES = _rules_of(*MODULES, quantizations, files)
ON_IDS = {*_rules_of(tokenizer, tokenizer_model, pre_tokenizer), fidelity.TOKENIZER_DIFFERS.id}
ON_TEMPLATES = {rule.id for rule in templates.RULES}
