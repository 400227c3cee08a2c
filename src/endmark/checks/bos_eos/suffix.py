"""The tokens after an input."""

from collections.abc import Iterator

from endmark.checks.bos_eos.shared import doubted_end, engine_adds, if_they_give, is_lost_for_sure
from endmark.checks.model import ResolvedModel
from endmark.checks.rule import CONVERT_AGAIN, EXPORT, NAME_THE_SOURCE, SERVE, Fault, Rule, warning
from endmark.contract.compare import Difference, Differences
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import remove, set_flag, set_token
from endmark.formats.gguf.metadata import Edit
from endmark.models.architectures import ENCODER_DECODER_ARCHITECTURES

SUFFIX_MISSING = Rule("""suffix-missing: An embedder's inputs lack their last token.
    With last-token pooling the vector is then read at the wrong position. The repair sets `add_eos_token`. A last-token
    embedder of an unknown family, without a source, is a doubt.""")
SUFFIX_WRONG = Rule("""suffix-wrong: An embedder's inputs end with another token than the model's.
    The repair makes that token the EOS and keeps the old one as EOT. For WordPiece it sets the separator.""")
SUFFIX_UNWANTED = Rule("""suffix-unwanted: A token is appended to inputs that need none.
    A chat prompt that ends with EOS looks finished. The repair clears `add_eos_token`, except where the model may be an
    embedder, or other evidence contradicts the source. llama-cpp-python appends any separator to completions, so for it
    that key goes.""")
_BY_HOW = {"missing": SUFFIX_MISSING, "unwanted": SUFFIX_UNWANTED, "wrong": SUFFIX_WRONG}


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    if model.kind == "reranker" or (model.generates and not view.id_keys):
        return
    suffix, difference = model.suffix, next(iter(differences.of("suffix")), None)
    continues_text = model.generates and model.metadata.architecture not in ENCODER_DECODER_ARCHITECTURES
    if continues_text and view.llama_vocab and view.llama_vocab.always_wraps:
        return  # No key stops WordPiece from appending its separator.
    if continues_text and not model.facts.is_overridden(keys.ADD_EOS):
        yield from _on_a_prompt(model, view, difference)
    elif difference and is_lost_for_sure(model, view, difference):
        yield _explained(model, view, difference)
    elif suffix.doubt:
        yield doubted_end(model, view, "suffix", suffix.doubt, SUFFIX_MISSING, SUFFIX_UNWANTED)
    elif difference and (view.llama_vocab or suffix.known):
        yield _explained(model, view, difference)
    elif not suffix.tokens and model.needed.pooling == "last" and not suffix.known:
        evidence = (
            "the model pools the last token, which for most such models is an appended EOS, but nothing is appended"
        )
        yield warning(SUFFIX_MISSING, "vectors may be read at the wrong position", evidence, NAME_THE_SOURCE)


def _edits_for(model: ResolvedModel, view: View, wanted: tuple[int, ...]) -> tuple[Edit, ...]:
    metadata, old = model.metadata, model.metadata.token(keys.EOS)
    edits = [set_token(metadata, view.suffix_key, token) for token in wanted[:1]]
    if view.suffix_key == keys.EOS:
        edits.append(set_flag(keys.ADD_EOS, bool(wanted)))
        if wanted and old is not None and old not in wanted and not model.vocabulary.is_plain_text(old):
            # The old EOS goes on stopping, as it does when the converter makes this change.
            free = [key for key in (keys.EOT, keys.EOM) if metadata.token(key) in (None, old, *wanted)]
            edits += [set_token(metadata, key, old) for key in free[:1]]
    return if_they_give(model, view, "suffix", wanted, edits)


def _explained(model: ResolvedModel, view: View, difference: Difference) -> Fault:
    rule, appended = _BY_HOW[difference.how], engine_adds(model, view, "suffix")
    summary = "inputs will not end as the model expects" if model.generates else "vectors will be wrong"
    if view.llama_vocab and not model.suffix.known:
        return Fault(rule, summary, f"{appended}, which is ordinary text", cure=NAME_THE_SOURCE)
    edits = _edits_for(model, view, difference.needed)
    return Fault(rule, summary, f"{difference.because}, but {appended}", edits, SERVE if view.id_keys else EXPORT)


def _on_a_prompt(model: ResolvedModel, view: View, difference: Difference | None) -> Iterator[Fault]:
    actual, appended = view.applied.suffix, engine_adds(model, view, "suffix")
    if actual and view.suffix_key == keys.SEP:
        summary, evidence = "completion prompts will end with a separator", f"{keys.SEP} is set, so {appended}"
        yield Fault(SUFFIX_UNWANTED, summary, evidence, (remove(keys.SEP),), topic=keys.SEP)
    elif difference and difference.how == "unwanted" and model.suffix.known and not model.facts.may_be_a_retriever:
        summary, edits = "the model will see every prompt as already ended", _edits_for(model, view, ())
        evidence = f"{keys.ADD_EOS} is in force, so {appended} to each prompt"
        yield Fault(SUFFIX_UNWANTED, summary, evidence, edits, CONVERT_AGAIN, only_if_chosen=not view.llama_vocab)
    elif actual and view.llama_vocab:
        evidence = f"{appended} to each prompt, which suits an embedder, but the file names no pooling"
        cure = "for a generator: `endmark fix --set add_eos_token=false`; for an embedder: --set pooling=MODE"
        yield warning(SUFFIX_UNWANTED, "the model may see every prompt as already ended", evidence, cure)
    elif difference and view.llama_vocab:
        evidence = f"{difference.because}, but {appended}, and nothing says what the model is for"
        cure = "for an embedder, repeat the command with --set pooling=MODE"
        yield warning(SUFFIX_MISSING, "if this is an embedder, its vectors will be wrong", evidence, cure)
