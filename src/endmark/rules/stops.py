"""Generation that does not end where it must."""

from collections.abc import Iterator
from dataclasses import replace

from endmark.contract.compare import Differences
from endmark.profiles.profile import View
from endmark.profiles.registry import PROFILES
from endmark.read.gguf import keys
from endmark.read.gguf.edits import set_integers, set_token
from endmark.read.gguf.metadata import Edit
from endmark.read.source.ends import EndsEdit
from endmark.resolve.case import Case
from endmark.resolve.families import TURN_FORMATS, names_a_chat_model
from endmark.resolve.stops import source_eos
from endmark.resolve.turns import Closer
from endmark.rules.rule import FIX_THE_GGUF, Fault, Rule, choose_token, note, warning
from endmark.rules.slots import BOS_NAMES, add_stops, end_tokens, refill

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


def check(case: Case, view: View, differences: Differences) -> Iterator[Fault]:
    if not case.generates:
        return
    missing = sorted(differences.tokens("stop", "missing"), key=lambda token: token != _answer_end(case))
    eos = _gguf_eos(case)
    if differences.of("eos") and eos is not None and not view.id_keys and not case.facts.predicted:
        yield _eos_mismatch(case, view, eos, runs_past=eos in missing)
        missing = [token for token in missing if token != eos]
    if view.loaded:
        yield from _eos_absent(case, view)
        yield from _eos_suspect(case, eos)
    if _may_end_on_its_eos(case, missing):
        evidence = (
            f"the chat template closes no answer, and {view.name} runs past the next turn's opener, "
            f"{case.vocabulary.describe(missing[0])}, which the source's eos_token_id leaves out too"
        )
        cure = f"if they run on: `endmark fix --set eot={missing[0]}`"
        yield warning(STOP_MISSING, "answers may not stop", evidence, cure)
    elif missing and _may_stop_by_its_base(case, missing):
        evidence = f"the adapter's own files do not end on {case.vocabulary.describe_all(missing)}, but its base's may"
        cure = f"check the base or the merged model; or to be sure: `endmark fix --set eos={missing[0]}`"
        yield warning(STOP_MISSING, "answers may not stop", evidence, cure)
    elif missing:
        yield _stop_missing(case, view, missing)


def _may_end_on_its_eos(case: Case, missing: list[int]) -> bool:
    """Whether all that is missing is an opener which every role shares, and which the authors do not stop on."""
    closer, source = case.turns.answer, case.source
    if not (closer and closer.opens_next and missing == [closer.token] and closer.token in case.turns.answer_opening):
        return False
    return bool(source and source.ends.usual) and closer.token not in case.stops.declared


def _answer_end(case: Case) -> int | None:
    return case.turns.answer.token if case.turns.answer else case.needed.eos


def _gguf_eos(case: Case) -> int | None:
    token = case.metadata.token(keys.EOS)
    return token if token in case.needed.stop else None


def _stop_missing(case: Case, view: View, missing: list[int]) -> Fault:
    def runs_past(closer: Closer | None) -> bool:
        return closer is not None and not closer.enough & view.applied.sure_stops

    describe, stop = case.vocabulary.describe_all, view.applied.stop
    every_answer = runs_past(case.turns.answer) if case.turns.answer else case.needed.eos in missing
    tool_calls = runs_past(case.turns.call)
    actual = f"stops only on {describe(stop)}" if stop else "never stops"
    if banned := sorted(view.loaded.suppressed.intersection(missing)) if view.loaded else []:
        actual += f", as {keys.SUPPRESS} bans {describe(banned)}"
    reads_one_eos = view.stop_keys == [keys.EOS] or view.stop_list_key is not None
    if view.loaded:
        minor = (case.facts.predicted or reads_one_eos) and not every_answer
        edits = _make_them_stop(case, view, missing, banned)
    else:
        minor = not every_answer and (reads_one_eos or not tool_calls)
        edits = _swap_eos(case, view) if every_answer and view.id_keys else ()
    if case.facts.predicted:
        edits = _in_a_folder(case, view, every_answer)
    return Fault(
        STOP_MISSING,
        f"{'answers' if every_answer else 'tool calls' if tool_calls else 'some answers'} will not stop",
        f"{'; '.join(_reason(case, token) for token in missing[:4])}, but {view.name} {actual}",
        edits,
        _cure(case, view),
        severity="warning" if minor else "error",
        only_if_chosen=minor and (reads_one_eos or not view.loaded),
        goes_first=any(edit.key == keys.EOS for edit in edits),  # Every engine stops on the EOS.
    )


def _in_a_folder(case: Case, view: View, every_answer: bool) -> tuple[Edit, ...]:
    """The generation config lists every end. The converter and a bare adapter have only the tokenizer's EOS."""
    assert case.source is not None
    ends, describe = case.source.ends, case.vocabulary.describe_all
    if view.id_keys or (ends.adapts is not None and ends.generation is None):
        end = _answer_end(case)
        if end is None or not every_answer or end in case.needed.suffix:
            return ()
        return (
            replace(set_token(case.metadata, keys.EOS, end), shown=f"the tokenizer's eos_token = {describe([end])}"),
        )
    listed = ends.config if ends.generation is None else ends.generation
    added = tuple(token for token in case.needed.stop if token not in listed)
    shown = f"generation_config.json: eos_token_id also lists {describe(added)}"
    return (EndsEdit("eos_token_id", None, shown, added=added),)


def _may_stop_by_its_base(case: Case, missing: list[int]) -> bool:
    """Whether this is an adapter of a chat model, whose own generation config will list its usual end."""
    base = case.source.ends.adapts if case.source and case.facts.predicted else None
    return bool(base and names_a_chat_model(base)) and all(case.vocabulary.text(t) in TURN_FORMATS for t in missing)


def _cure(case: Case, view: View) -> str:
    if case.facts.predicted:
        return FIX_THE_GGUF if view.id_keys else ""
    return PROFILES[view.name].stop_cure.format(ids=list(case.needed.stop))


def _reason(case: Case, token: int) -> str:
    evidence = case.stops.reasons[token][-1]
    return f"the {evidence.file} {evidence.said}" if token in case.stops.alternatives else str(evidence)


def _make_them_stop(case: Case, view: View, missing: list[int], banned: list[int]) -> tuple[Edit, ...]:
    def still_missing(edits: tuple[Edit, ...]) -> set[int]:
        return set(case.differences(view.name, edits).tokens("stop", "missing"))

    edits: tuple[Edit, ...] = ()
    if banned:
        kept = [token for token in case.metadata.integers(keys.SUPPRESS) if token not in banned]
        edits = (set_integers(keys.SUPPRESS, kept, f"without {case.vocabulary.describe_all(banned)}"),)
    if view.stop_list_key:
        edits += (set_integers(view.stop_list_key, case.needed.stop, f"= {list(case.needed.stop[:16])}"),)
    in_need = still_missing(edits)
    # Where the slots do not suffice for all, the most important still get one.
    for count in range(len(missing), 0, -1):
        added = add_stops(case, [token for token in missing[:count] if token in in_need])
        if added is not None and still_missing(edits + added).isdisjoint(missing[:count]):
            return edits + added
    return ()


def _swap_eos(case: Case, view: View) -> tuple[Edit, ...]:
    """Make the answer's end the EOS, unless the old one is also written into prompts."""
    end, old = _answer_end(case), _gguf_eos(case)
    if end is None or (old is not None and (case.turns.uses_eos or old in case.needed.suffix)):
        return ()
    swap = (set_token(case.metadata, keys.EOS, end),)
    kept = add_stops(case, [] if old is None else [old], swap)
    return swap + kept if kept is not None and end in case.view(view.name, swap).applied.sure_stops else ()


def _eos_mismatch(case: Case, view: View, eos: int, runs_past: bool) -> Fault:
    describe = case.vocabulary.describe
    theirs = "none" if view.applied.eos is None else describe(view.applied.eos)
    evidence = f"the GGUF's EOS is {describe(eos)}, but the Hugging Face tokenizer's is {theirs}"
    if runs_past:
        evidence += f", and {view.name} stops only on {case.vocabulary.describe_all(view.applied.stop)}"
        return Fault(EOS_MISMATCH, "answers will run past the GGUF's EOS", evidence, cure=_cure(case, view))
    evidence += f"; the source's eos_token_id adds {eos}, so keep that file with the tokenizer"
    return note(EOS_MISMATCH, "the two EOS ids differ, harmlessly for now", evidence)


def _eos_absent(case: Case, view: View) -> Iterator[Fault]:
    default = view.applied.eos
    if keys.EOS in case.metadata.values or (default is not None and default in case.needed.stop):
        return
    on_text = default is not None and case.vocabulary.is_plain_text(default)
    harmful = on_text or case.turns.uses_eos or not view.applied.sure_stops - {default}
    fallback = "nothing takes its place" if default is None else f"{case.vocabulary.describe(default)} stands in"
    summary = "answers will end on ordinary text" if on_text else "the model has no EOS"
    evidence, edits = f"{keys.EOS} is absent, and {fallback}", refill(case, keys.EOS)
    yield Fault(ID_ABSENT, summary, evidence, edits, choose_token(keys.EOS), severity="error" if harmful else "warning")


def _eos_suspect(case: Case, eos: int | None) -> Iterator[Fault]:
    vocabulary = case.vocabulary
    if eos is None or vocabulary.text(eos) not in (*BOS_NAMES, "<unk>") or case.facts.is_overridden(keys.EOS):
        return
    if (ends := end_tokens(case)) and eos != source_eos(case.facts):
        evidence = f"{keys.EOS} is {vocabulary.describe(eos)}, though there is {vocabulary.describe_all(ends)}"
        yield warning(EOS_SUSPECT, "answers may not stop", evidence, choose_token(keys.EOS))
