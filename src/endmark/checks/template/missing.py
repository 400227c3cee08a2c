"""A chat model without a chat template that the engine can find."""

from collections.abc import Iterator

from endmark.advice import Advice
from endmark.checks.findings import NAME_THE_SOURCE, Problem, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import Comparison
from endmark.contract.values import Edit
from endmark.models.families import TURN_FORMATS

TEMPLATE_MISSING = Rule("""template-missing: A chat model has no chat template.
    llama-server then uses ChatML, whatever the vocabulary holds. If the source has a template, this is an error and the
    repair writes that template. If only the model's name says that it is for chat, it is a warning. An Ollama model has
    this error if its template is a bare `{{ .Prompt }}`, or in releases up to 0.24 if it has none; the repair writes a
    Go template that renders like the GGUF's. A folder has it if its only template is in `chat_template.json`, for the
    engines that load no processor; the repair copies that into `tokenizer_config.json`.""")
WRONG_FORMAT = "chats will have the wrong format"


def no_template(model: ResolvedModel, comparison: Comparison, advice: Advice) -> Iterator[Problem]:
    if comparison.of("template", "missing"):
        evidence = "the source has a chat template, and the GGUF has none"
        is_certain = model.has_named_source
        yield Problem(
            TEMPLATE_MISSING,
            WRONG_FORMAT,
            evidence,
            advice if is_certain else NAME_THE_SOURCE,
            severity="error" if is_certain else "warning",
        )
    elif sign := _sign_of_chat_model(model):
        evidence = f"{sign}, but it has no chat template"
        yield warning(TEMPLATE_MISSING, WRONG_FORMAT.replace("will", "may"), evidence, advice)


def _sign_of_chat_model(model: ResolvedModel) -> str | None:
    if model.metadata.names.suggest_chat_model:
        return "its name says that it is a chat model"
    # A folder's name is its owner's choice, and says little.
    ends = [token for token in model.needed.stop if model.vocabulary.text(token) in TURN_FORMATS]
    return (
        f"it stops on {model.vocabulary.describe(ends[0])}, an end-of-turn token"
        if model.is_hf_folder and ends
        else None
    )


def only_for_a_processor(model: ResolvedModel) -> Problem:
    assert model.source is not None
    templates = model.source.chat_templates
    return Problem(
        TEMPLATE_MISSING,
        WRONG_FORMAT,
        f"the only chat template is in {templates.processor_file}, which AutoTokenizer does not read",
        edit=Edit("template", templates.of_processor, "add"),
        # A model that has a processor is meant to be loaded with it.
        severity="warning" if templates.has_processor else "error",
    )
