"""The tokens before an input."""

from collections.abc import Iterator

from endmark.checks.bos_eos.shared import doubted_end, engine_adds, if_they_give, is_lost_for_sure
from endmark.checks.model import ResolvedModel
from endmark.checks.rule import EXPORT, SERVE, Fault, Rule, choose_token, warning
from endmark.checks.token_keys import candidates, refill
from endmark.contract.compare import Difference, Differences
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_flag, set_token
from endmark.formats.gguf.metadata import Edit

PREFIX_MISSING = Rule("""prefix-missing: Inputs lack their first token.
    The source or a known family starts each input with a token that the engine does not add. The repair sets
    `add_bos_token`. Keys can hold only one token at each end.""")
PREFIX_UNWANTED = Rule("""prefix-unwanted: Inputs get a first token that the source does not add.
    The repair clears `add_bos_token`. It is a doubt where other evidence contradicts the source, as the tokenizer class
    does for DeepSeek's models and the vocabulary for Llama 3.""")
PREFIX_WRONG = Rule("""prefix-wrong: Inputs start with another token than the model's.
    This includes a BOS that is ordinary text, if a flag or the template uses it. The repair sets `bos_token_id`.""")
PREFIX_DOUBLED = Rule("""prefix-doubled: Chat prompts start with two BOS tokens.
    The template writes BOS and the tokenizer adds it by default. Ollama drops one only if `add_bos_token` is present,
    so the repair writes it. A template that writes BOS twice is a warning.""")
_BY_HOW = {
    "missing": (PREFIX_MISSING, "inputs will lack their first token"),
    "unwanted": (PREFIX_UNWANTED, "inputs will start with a token that the model never saw"),
    "wrong": (PREFIX_WRONG, "inputs will not start as the model expects"),
}


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    llama_vocab, actual, doubt = view.llama_vocab, view.applied.prefix, model.prefix.doubt
    if model.kind == "reranker" or (
        llama_vocab and keys.BOS not in llama_vocab.ids and keys.ADD_BOS in llama_vocab.flags
    ):
        return  # A reranker has its pair, and a flag without its id is a finding of its own.
    if llama_vocab and (fault := _text_as_bos(model, view, llama_vocab.ids.get(keys.BOS))):
        yield fault
        return
    # A doubt does not matter where the chat template decides how a prompt starts.
    if doubt and llama_vocab and (actual != model.turns.opening[:1] if actual else model.kind != "chat"):
        yield doubted_end(model, view, "prefix", doubt, PREFIX_MISSING, PREFIX_UNWANTED)
    for difference in differences.of("prefix"):
        if is_lost_for_sure(model, view, difference) or (
            not doubt and (llama_vocab or model.prefix.known or model.prefix.tokens)
        ):
            yield _explained(model, view, difference)
    for difference in differences.of("prefix.chat") if llama_vocab and actual else ():
        yield from _in_chat(model, view, difference)


def _edits_for(model: ResolvedModel, view: View, wanted: tuple[int, ...]) -> tuple[Edit, ...]:
    edits = [set_token(model.metadata, keys.BOS, token) for token in wanted[:1]]
    edits += [] if view.llama_vocab and view.llama_vocab.always_wraps else [set_flag(keys.ADD_BOS, bool(wanted))]
    return if_they_give(model, view, "prefix", wanted, edits)


def _text_as_bos(model: ResolvedModel, view: View, bos: int | None) -> Fault | None:
    if bos is None or bos in model.needed.prefix or not model.vocabulary.is_plain_text(bos):
        return None
    if not model.turns.uses_bos and (bos not in view.applied.prefix or model.prefix.known):
        return None
    has_no_bos = not model.turns.uses_bos and not candidates(model, keys.BOS)
    origin = keys.BOS if model.metadata.token(keys.BOS) == bos else f"the default for {keys.BOS}"
    evidence = f"{origin} is {model.vocabulary.describe(bos)}, which is no special token"
    edits = _edits_for(model, view, ()) if has_no_bos else refill(model, keys.BOS)
    return Fault(PREFIX_WRONG, "every input will start with stray text", evidence, edits, choose_token(keys.BOS))


def _explained(model: ResolvedModel, view: View, difference: Difference) -> Fault:
    (rule, summary), wanted = _BY_HOW[difference.how], difference.needed
    edits = _edits_for(model, view, wanted)
    # Hugging Face's tokenizers add nothing to a templated chat.
    minor = not view.llama_vocab and model.generates and (model.kind == "chat" or not edits)
    only_raw = not edits and bool(wanted) and model.turns.opening[: len(wanted)] == wanted
    return Fault(
        rule,
        f"without the chat template, {summary}" if only_raw else summary,
        f"{difference.because}, but {engine_adds(model, view, 'prefix')}",
        edits,
        SERVE if view.id_keys else "`endmark fix --set add_bos_token=true`" if model.facts.is_hf_folder else EXPORT,
        severity="warning" if minor or only_raw else "error",
        only_if_chosen=minor,
    )


def _in_chat(model: ResolvedModel, view: View, difference: Difference) -> Iterator[Fault]:
    prefix, doubled = view.applied.prefix, "chat prompts will start with two BOS tokens"
    named = model.vocabulary.describe_all(prefix)
    if difference.how == "doubled" and model.turns.opening[:2] == prefix * 2:
        evidence = f"the chat template itself writes {named} twice"
        yield warning(PREFIX_DOUBLED, doubled, evidence, "take one out of the template")
    elif difference.how == "doubled":
        evidence = (
            f"the chat template writes {named} and the tokenizer adds it by default, "
            f"but {view.name} drops one only if {keys.ADD_BOS} is present"
        )
        yield Fault(PREFIX_DOUBLED, doubled, evidence, (set_flag(keys.ADD_BOS, True),))
    elif difference.how == "missing":
        evidence = f"the chat template does not write {named}, and {view.name} adds nothing to a chat"
        summary, cure = "chat prompts will lack their first token", "render the prompt yourself, and send it as text"
        yield Fault(PREFIX_MISSING, summary, evidence, (), cure, severity="warning", only_if_chosen=True, topic="chat")
