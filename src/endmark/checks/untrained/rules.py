"""An end-of-turn token that the model cannot choose."""

import json
from collections.abc import Iterator

from endmark.advice import Advice, Command
from endmark.checks.findings import Problem, Rule, Skipped, note, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.untrained.needed import is_meant_for_chat
from endmark.checks.untrained.rows import UntrainedToken, can_judge
from endmark.contract.vocabulary import Vocabulary
from endmark.formats.gguf import keys
from endmark.formats.loaded_model import OutputTable
from endmark.text import listed

TOKEN_UNTRAINED = Rule("""token-untrained: The end-of-turn token was never trained, so the model cannot choose it.
    Its row in the output table is zero, the mean of the others, or a near copy of other rows. Answers then end in junk
    and go on. The usual cause is a LoRA on a base model, which leaves the embeddings frozen. Only training repairs it.
    It is a note for a base model that merely ships a chat template. It is a warning for a fine-tune that may not be
    meant for chat, and for a row that has moved a little.""")
JUNK_FOR_AN_END = "answers will end in junk and not stop"


def check_model(model: ResolvedModel) -> Iterator[Problem]:
    if (untrained := model.untrained) is None:
        return
    assert model.output_table and model.output_table.rows and model.source
    evidence = untrained_evidence(untrained, model.output_table.rows.table, model.vocabulary)
    evidence += ", and the adapter does not train it" if model.source.adapter else ""
    advice = f"no metadata repairs this; train again {how_to_train(model, untrained.token)}"
    advice += "" if model.source.adapter else ". If all weights were trained, train for longer"
    if model.kind == "base":
        summary = "this is a base model that ships a chat template, and will not end a chat's answers"
        yield note(
            TOKEN_UNTRAINED, summary, evidence, f"to teach it that, train {how_to_train(model, untrained.token)}"
        )
    elif not untrained.is_certain:
        advice = Advice("to see whether they do, run ", Command("verify"))
        yield warning(TOKEN_UNTRAINED, "answers may end in junk and not stop", evidence, advice)
    elif is_meant_for_chat(model, model.stops, untrained.token):
        yield Problem(TOKEN_UNTRAINED, JUNK_FOR_AN_END, evidence, advice)
    else:
        yield warning(TOKEN_UNTRAINED, f"if it is meant for chat, {JUNK_FOR_AN_END}", evidence, advice)


def left_unchecked(model: ResolvedModel) -> Iterator[Skipped]:
    table, token = model.output_table, model.stops.end_of_answer
    if table is None or token is None or token in table.trained_tokens or model.untrained:
        return
    if table.rows is None or token not in table.rows.special or not can_judge(table.rows):
        yield weights_not_verified(table, model.vocabulary.describe(token))


def weights_not_verified(table: OutputTable, token_name: str) -> Skipped:
    why = table.why_unread or "its row could not be compared with enough others"
    return Skipped("weights", f"could not verify that {token_name} was trained, because {why}")


def untrained_evidence(untrained: UntrainedToken, table: str, vocabulary: Vocabulary) -> str:
    twins = listed(map(vocabulary.describe, untrained.twins), most=2)
    sign = untrained.sign or f"is a near copy of that of {twins}"
    verdict = "was never trained" if untrained.is_certain else "was hardly trained, if at all"
    return f"{vocabulary.describe(untrained.token)} {verdict}: its row in {table} {sign}"


def how_to_train(model: ResolvedModel, token: int, is_tied: bool | None = None) -> str:
    """The other special tokens of the template are as new to the model, so they are trained too."""
    tokens = sorted({token, *(model.stops.shipped_turns or model.turns).delimiters})
    if is_tied is None and model.is_hf_folder:
        is_tied = any(each and each.ties_embeddings for each in (model.source, model.base))
    elif is_tied is None:
        is_tied = keys.OUTPUT not in model.metadata.tensors
    indices = json.dumps(tokens if is_tied else {"embed_tokens": tokens, "lm_head": tokens})
    return (
        'with LoraConfig(modules_to_save=["embed_tokens", "lm_head"]); '
        f"trainable_token_indices={indices} needs less memory, but TRL 1.20's SFTTrainer fails on it"
    )
