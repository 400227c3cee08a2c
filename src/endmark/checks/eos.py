"""The EOS token, which is the primary stop token."""

from collections.abc import Iterator

from endmark.checks.findings import Problem, Rule, choose_token, note, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.stop.needed import source_eos
from endmark.checks.token_keys import end_of_text_tokens
from endmark.contract.compare import Comparison
from endmark.contract.values import Edit, Known, Origin
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.registry import PROFILES
from endmark.formats.gguf import keys
from endmark.models.special_tokens import BOS_NAMES

EOS_MISMATCH = Rule("""eos-mismatch: The GGUF and its Hugging Face tokenizer name different EOS tokens.
    vLLM takes the tokenizer's, which may be null, and generates past the GGUF's. It is a note where
    `generation_config.json` lists the GGUF's EOS too. No edit to the GGUF helps.""")
EOS_SUSPECT = Rule("""eos-suspect: `eos_token_id` names a BOS token, or the unknown token.
    The vocabulary has an end-of-text token as well, so the id is probably off by one. This is a warning.""")
ID_ABSENT = Rule("""id-absent: A text generator has no `eos_token_id`, and llama.cpp's default does not fit.
    With a BPE vocabulary, generation then stops on id 11, which is usually a comma. The repair takes the EOS from the
    source or the chat template, or else the vocabulary's only end-of-text token.""")


def needed(model: ResolvedModel) -> dict[str, object]:
    eos = model.stops.eos
    return {"eos": Known(eos, () if eos is None else tuple(model.stops.reasons[eos][:1]))}


def gguf_eos(model: ResolvedModel) -> int | None:
    """The id under the EOS key, if generation really must stop on it."""
    token = model.metadata.token(keys.EOS)
    return token if token in model.needed.stop else None


def overlooked_eos(model: ResolvedModel, comparison: Comparison) -> int | None:
    """The GGUF's EOS, if the engine takes another from the Hugging Face tokenizer."""
    reads_other_files = comparison.applied.origin is Origin.HF_FILES and not model.is_hf_folder
    return gguf_eos(model) if reads_other_files and comparison.of("eos") else None


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    if (eos := overlooked_eos(model, comparison)) is None:
        return
    vocabulary, applied = model.vocabulary, comparison.applied
    theirs = "none" if applied.eos is None else vocabulary.describe(applied.eos)
    evidence = f"the GGUF's EOS is {vocabulary.describe(eos)}, but the Hugging Face tokenizer's is {theirs}"
    if eos in comparison.tokens("stop", "missing"):
        stops = f"stops only on {vocabulary.describe_all(applied.stop)}" if applied.stop else "has no stop token"
        evidence += f", and {comparison.engine} {stops}"
        advice = PROFILES[comparison.engine].stop_advice(list(model.needed.stop))
        yield Problem(EOS_MISMATCH, "answers will run past the GGUF's EOS", evidence, advice)
    else:
        evidence += f"; the source's eos_token_id adds {eos}, so keep that file with the tokenizer"
        yield note(EOS_MISMATCH, "the two EOS ids differ, harmlessly for now", evidence)


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    if not model.generates:
        return
    vocabulary, default, eos = model.vocabulary, comparison.applied.eos, gguf_eos(model)
    if keys.EOS not in model.metadata.values and default not in model.needed.stop:
        is_text = default is not None and vocabulary.is_plain_text(default)
        is_harmful = is_text or model.turns.uses_eos or not comparison.applied.stops.certain - {default}
        fallback = "there is no default" if default is None else f"the default is {vocabulary.describe(default)}"
        yield Problem(
            ID_ABSENT,
            "answers will end on ordinary text" if is_text else "the model has no EOS token",
            f"{keys.EOS} is absent, and {fallback}",
            choose_token(keys.EOS),
            edit=Edit("eos"),
            severity="error" if is_harmful else "warning",
        )
    if eos is None or vocabulary.text(eos) not in (*BOS_NAMES, "<unk>") or model.is_overridden(keys.EOS):
        return
    if (likelier := end_of_text_tokens(model)) and eos != source_eos(model):
        evidence = f"{keys.EOS} is {vocabulary.describe(eos)}, though there is {vocabulary.describe_all(likelier)}"
        yield warning(EOS_SUSPECT, "answers may not stop", evidence, choose_token(keys.EOS))
