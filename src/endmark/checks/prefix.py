"""The BOS token, or whatever else is added before an input."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.advice import Advice
from endmark.checks.added_tokens import conflicting_evidence, is_certainly_lost, what_engine_adds
from endmark.checks.findings import EXPORT, Problem, Rule, choose_token, set_key, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.token_keys import candidates
from endmark.contract.aspects import Difference
from endmark.contract.compare import Comparison
from endmark.contract.values import NOT_APPLICABLE, ChatOpening, Edit, Origin
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.profile import SERVE
from endmark.formats.gguf import keys

PREFIX_MISSING = Rule("""prefix-missing: BOS is not added to inputs.
    The source or a known family starts each input with a token that the engine does not add. The repair sets
    `add_bos_token`. GGUF metadata can add only one token before an input.""")
PREFIX_UNWANTED = Rule("""prefix-unwanted: BOS is added to inputs, though the source does not add it.
    The repair sets `add_bos_token` to false. It is only a warning where other evidence contradicts the source, as the
    tokenizer class does for DeepSeek's models and the vocabulary does for Llama 3.""")
PREFIX_WRONG = Rule("""prefix-wrong: Inputs start with another token than the model's BOS.
    This includes a BOS id that names ordinary text, if `add_bos_token` or the chat template uses it. The repair sets
    `bos_token_id`.""")
PREFIX_DOUBLED = Rule("""prefix-doubled: Chat prompts start with two BOS tokens.
    The chat template writes BOS, and the tokenizer adds it by default. Ollama drops one of them only if the key
    `add_bos_token` is present, so the repair writes it. A template that itself writes BOS twice is a warning.""")
_BY_HOW = {
    "missing": (PREFIX_MISSING, "BOS is not added to inputs"),
    "unwanted": (PREFIX_UNWANTED, "inputs get a BOS that the model was not trained with"),
    "wrong": (PREFIX_WRONG, "inputs start with another token than the model's BOS"),
}


def needed(model: ResolvedModel) -> dict[str, object]:
    renders = model.kind == "chat" and model.rendering and not model.rendering.failure
    forbids_prefix = model.source is not None and model.prefix.is_verified and not model.prefix.tokens
    return {
        "prefix": model.prefix.as_need(model),
        "prefix.chat": ChatOpening(model.turns.opening, forbids_prefix) if renders else NOT_APPLICABLE,
    }


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    bos, actual = vocab.ids.get(keys.BOS), comparison.applied.prefix
    if model.kind == "reranker" or (bos is None and keys.ADD_BOS in vocab.flags):
        return  # A reranker has its pair, and a flag without its id is a finding of its own.
    if bos is not None and _is_stray_text(model, bos, is_added=bos in actual):
        origin = keys.BOS if model.metadata.token(keys.BOS) == bos else f"the default for {keys.BOS}"
        has_no_bos = not model.turns.uses_bos and not candidates(model, keys.BOS)
        yield Problem(
            PREFIX_WRONG,
            "every input will start with stray text in place of BOS",
            f"{origin} is {model.vocabulary.describe(bos)}, which is not a special token",
            choose_token(keys.BOS),
            edit=Edit("prefix", ()) if has_no_bos else Edit("prefix.token"),
            explains=("prefix",),
        )
    # A conflict does not matter where the chat template decides how a prompt starts.
    elif model.prefix.conflict and (actual != model.turns.opening[:1] if actual else model.kind != "chat"):
        yield conflicting_evidence(model, comparison, "prefix", model.prefix.conflict, PREFIX_MISSING, PREFIX_UNWANTED)


def _is_stray_text(model: ResolvedModel, bos: int, is_added: bool) -> bool:
    if bos in model.needed.prefix or not model.vocabulary.is_plain_text(bos):
        return False
    return model.turns.uses_bos or (is_added and not model.prefix.is_verified)


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    has_evidence = not model.prefix.conflict and (model.prefix.is_verified or model.prefix.tokens)
    for difference in comparison.of("prefix"):
        if has_evidence or is_certainly_lost(model, comparison, difference):
            yield _in_plain_text(model, comparison, difference)
    for difference in comparison.of("prefix.chat") if comparison.applied.prefix else ():
        yield from _in_chat(model, comparison, difference)


def _in_plain_text(model: ResolvedModel, comparison: Comparison, difference: Difference) -> Problem:
    (rule, summary), wanted, applied = _BY_HOW[difference.how], difference.needed, comparison.applied
    if applied.origin is not Origin.HF_FILES:
        advice = SERVE
    else:
        advice = Advice(set_key("add_bos_token=true")) if model.is_hf_folder else EXPORT
    evidence = f"{difference.because}, but {what_engine_adds(model, comparison, 'prefix')}"
    fixable = unfixable = Problem(rule, summary, evidence, advice)
    if model.generates and applied.leaves_chats_to_template:
        unfixable = replace(fixable, severity="warning", only_if_chosen=True)
        fixable = unfixable if model.kind == "chat" else fixable
    if wanted and model.turns.opening[: len(wanted)] == wanted:
        unfixable = replace(unfixable, summary=f"without the chat template, {summary}", severity="warning")
    return replace(fixable, edit=Edit("prefix", wanted), if_unfixable=(unfixable,))


def _in_chat(model: ResolvedModel, comparison: Comparison, difference: Difference) -> Iterator[Problem]:
    prefix, doubled = comparison.applied.prefix, "chat prompts will start with two BOS tokens"
    bos = model.vocabulary.describe_all(prefix)
    if difference.how == "doubled" and model.turns.opening[:2] == prefix * 2:
        yield warning(
            PREFIX_DOUBLED, doubled, f"the chat template itself writes {bos} twice", "take one out of the template"
        )
    elif difference.how == "doubled":
        evidence = (
            f"the chat template writes {bos} and the tokenizer adds it by default, "
            f"but {comparison.engine} drops one only if {keys.ADD_BOS} is present"
        )
        yield Problem(PREFIX_DOUBLED, doubled, evidence, edit=Edit("prefix.chat"))
    elif difference.how == "missing":
        evidence = f"the chat template does not write {bos}, and {comparison.engine} adds nothing to a chat"
        problem = warning(
            PREFIX_MISSING,
            "BOS is not added to chat prompts",
            evidence,
            "render the prompt yourself, and send it as text",
            "chat",
        )
        yield replace(problem, only_if_chosen=True)
