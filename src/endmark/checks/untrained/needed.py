"""Whether a folder's end-of-turn token is untrained, and whether that makes it a base model or a broken fine-tune."""

from endmark.checks.identified import IdentifiedModel
from endmark.checks.stop.needed import StopTokens
from endmark.checks.untrained.rows import UntrainedToken, find_untrained


def untrained_end(model: IdentifiedModel, stops: StopTokens) -> UntrainedToken | None:
    table, token = model.output_table, stops.end_of_answer
    if table is None or table.rows is None or token is None or token in table.trained_tokens:
        return None
    # A whole model that lacks the row does not run at all, which is another finding.
    if token >= table.rows.size and not (model.source and model.source.adapter):
        return None
    return find_untrained(table.rows, token, stops.declared)


def is_meant_for_chat(model: IdentifiedModel, stops: StopTokens, token: int) -> bool:
    """Whether someone made the token a stop token, or gave the model a chat template that its base lacks."""
    has_new_template = model.base is not None and model.base.templates != model.metadata.chat_templates
    return token in stops.declared or has_new_template


def may_be_a_fine_tune(model: IdentifiedModel) -> bool:
    source = model.source
    was_trained = source is not None and (source.adapter is not None or source.was_saved_by_trainer)
    return was_trained or model.base is not None or model.metadata.names.suggest_chat_model
