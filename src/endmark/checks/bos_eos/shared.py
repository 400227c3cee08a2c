"""What the rules for the two ends of an input share."""

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import Fault, Rule, warning
from endmark.contract.compare import Difference
from endmark.contract.values import End
from endmark.engines.profile import View
from endmark.formats.gguf.edits import changes
from endmark.formats.gguf.metadata import Edit

_WORDS = {"prefix": ("start", "first", "prepends", "bos"), "suffix": ("end", "last", "appends", "eos")}


def engine_adds(model: ResolvedModel, view: View, end: End) -> str:
    return f"{view.name} {_WORDS[end][2]} {model.vocabulary.describe_all(getattr(view.applied, end))}"


def if_they_give(
    model: ResolvedModel, view: View, end: End, wanted: tuple[int, ...], edits: list[Edit]
) -> tuple[Edit, ...]:
    return changes(model.metadata, edits) if getattr(model.view(view.name, edits).applied, end) == wanted else ()


def is_lost_for_sure(model: ResolvedModel, view: View, difference: Difference) -> bool:
    """Whether an engine that goes by the source's files drops a token that the GGUF adds, whatever the doubt."""
    has_own_code = model.source is not None and model.source.has_own_tokenizer_code
    return difference.how == "missing" and not (view.id_keys or model.generates or has_own_code)


def doubted_end(model: ResolvedModel, view: View, end: End, doubt: str, missing: Rule, unwanted: Rule) -> Fault:
    """The source adds nothing at this end, and was not believed."""
    verb, place, _, role = _WORDS[end]
    if getattr(view.applied, end):
        rule, risk, trained, flag = unwanted, f"{verb} with a token that the model never saw", "without", "false"
    else:
        rule, risk, trained, flag = missing, f"lack their {place} token", "with", "true"
    cure = f"if the model was trained {trained} it: `endmark fix --set add_{role}_token={flag}`"
    return warning(rule, f"inputs may {risk}", f"{engine_adds(model, view, end)}; {doubt}", cure)
