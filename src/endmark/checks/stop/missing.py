"""Generation that does not end where it must."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import FIX_THE_GGUF, Fault, Rule, choose_token, note, warning
from endmark.checks.stop.needed import source_eos
from endmark.checks.stop.turns import Closer
from endmark.checks.token_keys import BOS_NAMES, add_stops, end_tokens, refill
from endmark.contract.compare import Differences
from endmark.engines.profile import View
from endmark.engines.registry import PROFILES
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_integers, set_token
from endmark.formats.gguf.metadata import Edit
from endmark.formats.hf.eos_ids import EosIdsEdit
from endmark.models.families import TURN_FORMATS
from endmark.models.names import ModelNames

STOP_MISSING = Rule("""stop-missing: A token that must end generation does not.
    The chat template, a source file or a list key such as `eos_token_ids` names an end that the engine does not stop
    on, or `suppress_tokens` bans it. The repair uses a free EOT or EOM key, then a FIM key that the model has no use
    for. transformers reads only the EOS, so for it the answer's end becomes the EOS, unless the template writes the old
    one. No edit to a GGUF reaches vLLM.
    In a source folder, the repair lists the end in the generation config.""")
EOS_MISMATCH = Rule("""eos-mismatch: The GGUF and its Hugging Face tokenizer name different EOS tokens.
    vLLM takes the tokenizer's, which may be null, and runs past the GGUF's. It is a note where `generation_config.json`
    lists the GGUF's EOS too. No edit to the GGUF helps.""")
EOS_SUSPECT = Rule("""eos-suspect: The EOS key names a token that starts a text, or the unknown token.
    The vocabulary has an end token as well, so the key is probably off by one. This is a doubt.""")
ID_ABSENT = Rule("""id-absent: A generator has no EOS key, and no default fits.
    A BPE vocabulary then stops on id 11, usually a comma. The repair takes the EOS from the source or the template, or
    else the vocabulary's only end token.""")


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    if not model.generates:
        return
    missing = sorted(differences.tokens("stop", "missing"), key=lambda token: token != _answer_end(model))
    eos = _gguf_eos(model)
    if differences.of("eos") and eos is not None and not view.id_keys and not model.facts.is_hf_folder:
        yield _eos_mismatch(model, view, eos, runs_past=eos in missing)
        missing = [token for token in missing if token != eos]
    if view.llama_vocab:
        yield from _eos_absent(model, view)
        yield from _eos_suspect(model, eos)
    if _may_end_on_its_eos(model, missing):
        evidence = (
            f"the chat template closes no answer, and {view.name} runs past the next turn's opener, "
            f"{model.vocabulary.describe(missing[0])}, which the source's eos_token_id leaves out too"
        )
        cure = f"if they run on: `endmark fix --set eot={missing[0]}`"
        yield warning(STOP_MISSING, "answers may not stop", evidence, cure)
    elif missing and _may_stop_by_its_base(model, missing):
        evidence = f"the adapter's own files do not end on {model.vocabulary.describe_all(missing)}, but its base's may"
        cure = f"check the base or the merged model; or to be sure: `endmark fix --set eos={missing[0]}`"
        yield warning(STOP_MISSING, "answers may not stop", evidence, cure)
    elif missing:
        yield _stop_missing(model, view, missing)


def _may_end_on_its_eos(model: ResolvedModel, missing: list[int]) -> bool:
    """Whether all that is missing is an opener which every role shares, and which the authors do not stop on."""
    closer, source = model.turns.answer, model.source
    if not (closer and closer.opens_next and missing == [closer.token] and closer.token in model.turns.answer_opening):
        return False
    return bool(source and source.ends.usual) and closer.token not in model.stops.declared


def _answer_end(model: ResolvedModel) -> int | None:
    return model.turns.answer.token if model.turns.answer else model.needed.eos


def _gguf_eos(model: ResolvedModel) -> int | None:
    token = model.metadata.token(keys.EOS)
    return token if token in model.needed.stop else None


def _stop_missing(model: ResolvedModel, view: View, missing: list[int]) -> Fault:
    def runs_past(closer: Closer | None) -> bool:
        return closer is not None and not closer.enough & view.applied.sure_stops

    describe, stop = model.vocabulary.describe_all, view.applied.stop
    every_answer = runs_past(model.turns.answer) if model.turns.answer else model.needed.eos in missing
    tool_calls = runs_past(model.turns.call)
    actual = f"stops only on {describe(stop)}" if stop else "never stops"
    if banned := sorted(view.llama_vocab.suppressed.intersection(missing)) if view.llama_vocab else []:
        actual += f", as {keys.SUPPRESS} bans {describe(banned)}"
    reads_one_eos = view.stop_keys == [keys.EOS] or view.stop_list_key is not None
    if view.llama_vocab:
        minor = (model.facts.is_hf_folder or reads_one_eos) and not every_answer
        edits = _make_them_stop(model, view, missing, banned)
    else:
        minor = not every_answer and (reads_one_eos or not tool_calls)
        edits = _swap_eos(model, view) if every_answer and view.id_keys else ()
    if model.facts.is_hf_folder:
        edits = _in_a_folder(model, view, every_answer)
    return Fault(
        STOP_MISSING,
        f"{'answers' if every_answer else 'tool calls' if tool_calls else 'some answers'} will not stop",
        f"{'; '.join(_reason(model, token) for token in missing[:4])}, but {view.name} {actual}",
        edits,
        _cure(model, view),
        severity="warning" if minor else "error",
        only_if_chosen=minor and (reads_one_eos or not view.llama_vocab),
        goes_first=any(edit.key == keys.EOS for edit in edits),  # Every engine stops on the EOS.
    )


def _in_a_folder(model: ResolvedModel, view: View, every_answer: bool) -> tuple[Edit, ...]:
    """The generation config lists every end. The converter and a bare adapter have only the tokenizer's EOS."""
    assert model.source is not None
    ends, describe = model.source.ends, model.vocabulary.describe_all
    if view.id_keys or (ends.adapts is not None and ends.generation is None):
        end = _answer_end(model)
        if end is None or not every_answer or end in model.needed.suffix:
            return ()
        return (
            replace(set_token(model.metadata, keys.EOS, end), shown=f"the tokenizer's eos_token = {describe([end])}"),
        )
    listed = ends.config if ends.generation is None else ends.generation
    added = tuple(token for token in model.needed.stop if token not in listed)
    shown = f"generation_config.json: eos_token_id also lists {describe(added)}"
    return (EosIdsEdit("eos_token_id", None, shown, added=added),)


def _may_stop_by_its_base(model: ResolvedModel, missing: list[int]) -> bool:
    """Whether this is an adapter of a chat model, whose own generation config will list its usual end."""
    base = model.source.ends.adapts if model.source and model.facts.is_hf_folder else None
    return bool(base and ModelNames(base).suggest_chat_model) and all(
        model.vocabulary.text(t) in TURN_FORMATS for t in missing
    )


def _cure(model: ResolvedModel, view: View) -> str:
    if model.facts.is_hf_folder:
        return FIX_THE_GGUF if view.id_keys else ""
    return PROFILES[view.name].stop_cure.format(ids=list(model.needed.stop))


def _reason(model: ResolvedModel, token: int) -> str:
    evidence = model.stops.reasons[token][-1]
    return f"the {evidence.file} {evidence.said}" if token in model.stops.alternatives else str(evidence)


def _make_them_stop(model: ResolvedModel, view: View, missing: list[int], banned: list[int]) -> tuple[Edit, ...]:
    def still_missing(edits: tuple[Edit, ...]) -> set[int]:
        return set(model.differences(view.name, edits).tokens("stop", "missing"))

    edits: tuple[Edit, ...] = ()
    if banned:
        kept = [token for token in model.metadata.integers(keys.SUPPRESS) if token not in banned]
        edits = (set_integers(keys.SUPPRESS, kept, f"without {model.vocabulary.describe_all(banned)}"),)
    if view.stop_list_key:
        edits += (set_integers(view.stop_list_key, model.needed.stop, f"= {list(model.needed.stop[:16])}"),)
    in_need = still_missing(edits)
    # Where the slots do not suffice for all, the most important still get one.
    for count in range(len(missing), 0, -1):
        added = add_stops(model, [token for token in missing[:count] if token in in_need])
        if added is not None and still_missing(edits + added).isdisjoint(missing[:count]):
            return edits + added
    return ()


def _swap_eos(model: ResolvedModel, view: View) -> tuple[Edit, ...]:
    """Make the answer's end the EOS, unless the old one is also written into prompts."""
    end, old = _answer_end(model), _gguf_eos(model)
    if end is None or (old is not None and (model.turns.uses_eos or old in model.needed.suffix)):
        return ()
    swap = (set_token(model.metadata, keys.EOS, end),)
    kept = add_stops(model, [] if old is None else [old], swap)
    return swap + kept if kept is not None and end in model.view(view.name, swap).applied.sure_stops else ()


def _eos_mismatch(model: ResolvedModel, view: View, eos: int, runs_past: bool) -> Fault:
    describe = model.vocabulary.describe
    theirs = "none" if view.applied.eos is None else describe(view.applied.eos)
    evidence = f"the GGUF's EOS is {describe(eos)}, but the Hugging Face tokenizer's is {theirs}"
    if runs_past:
        evidence += f", and {view.name} stops only on {model.vocabulary.describe_all(view.applied.stop)}"
        return Fault(EOS_MISMATCH, "answers will run past the GGUF's EOS", evidence, cure=_cure(model, view))
    evidence += f"; the source's eos_token_id adds {eos}, so keep that file with the tokenizer"
    return note(EOS_MISMATCH, "the two EOS ids differ, harmlessly for now", evidence)


def _eos_absent(model: ResolvedModel, view: View) -> Iterator[Fault]:
    default = view.applied.eos
    if keys.EOS in model.metadata.values or (default is not None and default in model.needed.stop):
        return
    on_text = default is not None and model.vocabulary.is_plain_text(default)
    harmful = on_text or model.turns.uses_eos or not view.applied.sure_stops - {default}
    fallback = "nothing takes its place" if default is None else f"{model.vocabulary.describe(default)} stands in"
    summary = "answers will end on ordinary text" if on_text else "the model has no EOS"
    evidence, edits = f"{keys.EOS} is absent, and {fallback}", refill(model, keys.EOS)
    yield Fault(ID_ABSENT, summary, evidence, edits, choose_token(keys.EOS), severity="error" if harmful else "warning")


def _eos_suspect(model: ResolvedModel, eos: int | None) -> Iterator[Fault]:
    vocabulary = model.vocabulary
    if eos is None or vocabulary.text(eos) not in (*BOS_NAMES, "<unk>") or model.facts.is_overridden(keys.EOS):
        return
    if (ends := end_tokens(model)) and eos != source_eos(model.facts):
        evidence = f"{keys.EOS} is {vocabulary.describe(eos)}, though there is {vocabulary.describe_all(ends)}"
        yield warning(EOS_SUSPECT, "answers may not stop", evidence, choose_token(keys.EOS))
