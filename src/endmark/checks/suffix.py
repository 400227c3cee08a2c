"""The EOS or SEP token that is appended to an input."""

from collections.abc import Iterator

from endmark.advice import Advice
from endmark.checks.added_tokens import conflicting_evidence, is_certainly_lost, what_engine_adds
from endmark.checks.findings import CONVERT_AGAIN, EXPORT, NAME_THE_SOURCE, Problem, Rule, set_key, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.aspects import Difference
from endmark.contract.compare import Comparison
from endmark.contract.values import Edit, Origin
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.profile import SERVE
from endmark.formats.gguf import keys
from endmark.models.architectures import ENCODER_DECODER_ARCHITECTURES

SUFFIX_MISSING = Rule("""suffix-missing: EOS is not appended to an embedder's inputs.
    With last-token pooling, the vector is then read at the wrong position. The repair sets `add_eos_token`. For a
    last-token embedder of an unknown family and without a source, it is only a warning.""")
SUFFIX_WRONG = Rule("""suffix-wrong: An embedder's inputs end with another token than the model's EOS or SEP.
    The repair makes the right token the EOS, and keeps the old one as EOT. For WordPiece it sets the SEP token.""")
SUFFIX_UNWANTED = Rule("""suffix-unwanted: EOS or SEP is appended to inputs that need none.
    A chat prompt that ends with EOS looks finished to the model. The repair sets `add_eos_token` to false, unless the
    model may be an embedder or other evidence contradicts the source. llama-cpp-python appends SEP to completion
    prompts whenever the file names one, so for that engine the repair removes the SEP key.""")
_BY_HOW = {"missing": SUFFIX_MISSING, "unwanted": SUFFIX_UNWANTED, "wrong": SUFFIX_WRONG}


def needed(model: ResolvedModel) -> dict[str, object]:
    return {"suffix": model.suffix.as_need(model)}


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    if model.kind == "reranker" or _is_beyond_keys(model, comparison):
        return
    suffix, difference = model.suffix, next(iter(comparison.of("suffix")), None)
    if _continues_prompts(model):
        yield from _appended_to_prompts(model, comparison)
    elif difference and (suffix.is_verified or is_certainly_lost(model, comparison, difference)):
        advice = EXPORT if comparison.applied.origin is Origin.HF_FILES else SERVE
        evidence = f"{difference.because}, but {what_engine_adds(model, comparison, 'suffix')}"
        edit = Edit("suffix", difference.needed)
        yield Problem(_BY_HOW[difference.how], _summary(model, difference), evidence, advice, edit=edit)
    elif suffix.conflict:
        yield conflicting_evidence(model, comparison, "suffix", suffix.conflict, SUFFIX_MISSING, SUFFIX_UNWANTED)
    elif not (suffix.tokens or suffix.is_verified or comparison.applied.suffix) and model.needed.pooling == "last":
        evidence = "the model pools the last token, which for most such models is an appended EOS, but none is appended"
        yield warning(SUFFIX_MISSING, "vectors may be read at the wrong position", evidence, NAME_THE_SOURCE)


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    """What the keys suggest where the need is not certain."""
    if model.kind == "reranker" or _is_beyond_keys(model, comparison):
        return
    difference, appended = next(iter(comparison.of("suffix")), None), what_engine_adds(model, comparison, "suffix")
    if not _continues_prompts(model):
        if difference and not (model.suffix.is_verified or model.suffix.conflict):
            evidence = f"{appended}, which is ordinary text"
            yield Problem(_BY_HOW[difference.how], _summary(model, difference), evidence, NAME_THE_SOURCE)
    elif any(_appended_to_prompts(model, comparison)):
        return
    elif comparison.applied.suffix:
        evidence = f"{appended} to each prompt, which suits an embedder, but the file names no pooling"
        advice = Advice("for a generator: ", set_key("add_eos_token=false"), "; for an embedder: --set pooling=MODE")
        yield warning(SUFFIX_UNWANTED, "the model may see every prompt as already ended", evidence, advice)
    elif difference:
        evidence = f"{difference.because}, but {appended}, and nothing says what the model is for"
        advice_to_repeat = "for an embedder, repeat the command with --set pooling=MODE"
        yield warning(SUFFIX_MISSING, "if this is an embedder, its vectors will be wrong", evidence, advice_to_repeat)


def _is_decoder(model: ResolvedModel) -> bool:
    return model.generates and model.metadata.architecture not in ENCODER_DECODER_ARCHITECTURES


def _continues_prompts(model: ResolvedModel) -> bool:
    """Whether the answer follows the prompt's last token, and the user has not said what to append."""
    return _is_decoder(model) and not model.is_overridden(keys.ADD_EOS)


def _is_beyond_keys(model: ResolvedModel, comparison: Comparison) -> bool:
    """A generator's own Hugging Face tokenizer is the reference, and no key stops WordPiece from appending SEP."""
    is_reference = model.generates and comparison.applied.origin is Origin.HF_FILES
    return is_reference or (_is_decoder(model) and model.always_adds_tokens)


def _summary(model: ResolvedModel, difference: Difference) -> str:
    cause = {
        "missing": "EOS is not appended to inputs",
        "unwanted": "a token that the model was not trained with is appended to inputs",
        "wrong": "the wrong token is appended to inputs",
    }[difference.how]
    return cause if model.generates else f"{cause}, so vectors will be wrong"


def _appended_to_prompts(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    applied, appended = comparison.applied, what_engine_adds(model, comparison, "suffix")
    if any(evidence.key == keys.SEP for evidence in applied.evidence("suffix")):
        summary, evidence = "SEP is appended to completion prompts", f"{keys.SEP} is set, so {appended}"
        yield Problem(SUFFIX_UNWANTED, summary, evidence, edit=Edit("suffix", action="remove"), topic=keys.SEP)
    elif comparison.of("suffix", "unwanted") and model.suffix.is_verified and not model.may_be_a_retriever:
        yield Problem(
            SUFFIX_UNWANTED,
            "the model will see every prompt as already ended",
            f"{keys.ADD_EOS} is true, so {appended} to each prompt",
            CONVERT_AGAIN,
            edit=Edit("suffix", ()),
            only_if_chosen=applied.leaves_chats_to_template,
        )
