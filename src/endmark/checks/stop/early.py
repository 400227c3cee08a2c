"""Generation that ends where it must not."""

from collections.abc import Iterator

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import Fault, Rule, choose_token, warning
from endmark.checks.token_keys import refill
from endmark.contract.compare import Differences
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import remove
from endmark.formats.gguf.metadata import Edit
from endmark.formats.hf.eos_ids import EosIdsEdit

STOP_ON_TEXT = Rule("""stop-on-text: Ordinary text ends generation.
    A stop key, or a stale id in the source, names a token such as a comma; the repair corrects or removes the key.
    llama.cpp also stops on some tokens by name, such as `</s>`, which is an HTML tag in Gemma 3 and Qwen. No key
    changes that, so it is a warning.""")
STOP_MID_TURN = Rule("""stop-mid-turn: Generation ends between the reasoning and the answer.
    The engine stops on a token that the template writes in the middle of a turn, such as gpt-oss's `<|end|>`. If a key
    causes it, the repair corrects or removes the key. For an Ollama `stop` parameter, a Modelfile leaves that out.""")


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    for difference in differences.of("stop", "mid-turn", "text", "tag"):
        (token,) = difference.tokens
        if view.llama_vocab and token not in view.llama_vocab.stop:
            continue  # A stop string, which the user chose.
        slots = [key for key in view.stop_keys if model.metadata.token(key) == token]
        named, cure = model.vocabulary.describe(token), _cure(view, token, slots)
        edits = _emptied(model, view, token, slots)
        if difference.how == "mid-turn":
            summary = "replies will end after the reasoning, before the answer"
            evidence = f"the chat template writes {named} between reasoning and answer, but {view.name} stops on it"
            yield Fault(STOP_MID_TURN, summary, evidence, edits, cure, topic=token)
        elif difference.how == "text" and (slots or not view.id_keys):
            origin = slots[0] if slots else "the source's eos_token_id"
            evidence = f"{origin} is {named}, which is no special token"
            yield Fault(STOP_ON_TEXT, "answers will end on ordinary text", evidence, edits, cure, topic=token)
        elif difference.how == "tag" and view.llama_vocab and not slots:
            summary = "an answer that holds a certain piece of text will end there"
            evidence = f"{named} is ordinary text in this model, but {view.name} stops on it by name"
            yield warning(STOP_ON_TEXT, summary, evidence, cure, token)


def _emptied(model: ResolvedModel, view: View, token: int, slots: list[str]) -> tuple[Edit, ...]:
    if model.facts.is_hf_folder:
        shown = f"eos_token_id no longer lists {model.vocabulary.describe(token)}"
        return (
            ()
            if view.id_keys or token == view.applied.eos
            else (EosIdsEdit(str(token), None, shown, dropped=(token,)),)
        )
    edits = tuple(edit for key in slots for edit in (refill(model, key) if key == keys.EOS else (remove(key),)))
    return () if token in model.view(view.name, edits).applied.stop else edits


def _cure(view: View, token: int, slots: list[str]) -> str:
    if not view.id_keys:
        return f"take {token} out of the source's eos_token and eos_token_id"
    if slots == [keys.EOS]:
        return choose_token(keys.EOS)
    return "no key takes a token out of the engine's list of names; `endmark serve` can go on through it"
