"""Two chat templates that render a probe chat differently."""

from endmark.checks.findings import Problem, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.template import RenderingDifference, Template, rendering_differences
from endmark.contract.values import Unknown
from endmark.engines.chat_templates import gguf_template
from endmark.text import counted

TEMPLATE_DIFFERS = Rule("""template-differs: The chat template renders a probe chat differently from the source's.
    Publishers patch templates on purpose, so this is a warning, and only `fix --template source` replaces the template.
    An Ollama model's Go template and system prompt are compared with the GGUF's template in the same way.""")


def own_template(model: ResolvedModel) -> Template | None:
    value = gguf_template(model, model.own_rendering, model.prefix.tokens)
    known = value.assumed if isinstance(value, Unknown) else value
    return known.value if known else None


def differences_between(needed: Template | None, applied: Template | None) -> list[RenderingDifference]:
    return list(rendering_differences(needed, applied)) if needed and applied else []


def renders_differently(differences: list[RenderingDifference], whose: str, reference: str, advice: str) -> Problem:
    (chat, needed, applied), others = differences[0], len(differences) - 1
    evidence = f"for the chat {chat}, {whose} gives {applied}, and {reference} {needed}"
    evidence += f"; they differ on {counted(others, 'more probe chat')} too" if others else ""
    return warning(TEMPLATE_DIFFERS, "prompts may have the wrong format", evidence, advice)
