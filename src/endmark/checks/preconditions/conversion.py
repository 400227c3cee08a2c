"""A Hugging Face folder that llama.cpp's converter will refuse."""

from endmark.checks.findings import Problem, Rule
from endmark.checks.model import ResolvedModel
from endmark.formats.hf.converter import converted_architecture
from endmark.models import converter
from endmark.text import excerpt

CONVERSION_REFUSED = Rule("""conversion-refused: llama.cpp's converter will refuse the folder.
    It does not know the architecture, or stops with "BPE pre-tokenizer was not recognized". It knows a tokenizer by a
    hash of its ids for a test text, which changes with the pre-tokenizer, with an added BOS, and with an added token
    that the text holds. This is an error if you choose an engine that needs a GGUF, and otherwise a warning.""")
_SUMMARY = "convert_hf_to_gguf.py will refuse the model, so it cannot run"


def refusal(model: ResolvedModel) -> Problem | None:
    if not model.is_hf_folder or model.source is None or (name := converted_architecture(model.source)) is None:
        return None
    which = f"the converter of llama.cpp {converter.CONVERTER_COMMIT}"
    if name not in converter.ARCHITECTURES_WITH_HASH and name not in converter.ARCHITECTURES_WITHOUT_HASH:
        evidence = f"config.json: architectures names {excerpt(name)}, which {which} does not know"
        advice = "look for it in `convert_hf_to_gguf.py --print-supported-models` of a newer llama.cpp"
        return Problem(CONVERSION_REFUSED, _SUMMARY, evidence, advice)
    hashes = [each[: converter.HASH_LENGTH] for each in model.pre_tokenizer_hashes]
    if hashes and converter.KNOWN_HASHES.isdisjoint(hashes):
        evidence = f'{which} stops with "BPE pre-tokenizer was not recognized", as it lacks the hash {hashes[0]}...'
        advice = (
            "if the base model converts, undo your change to the pre-tokenizer, the added BOS or the added tokens; "
            "otherwise try a newer llama.cpp, or add the hash to its get_vocab_base_pre"
        )
        return Problem(CONVERSION_REFUSED, _SUMMARY, evidence, advice)
    return None
