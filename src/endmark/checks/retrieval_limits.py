"""Where llama.cpp's vectors or scores differ from the source's for some inputs, in ways that no GGUF key covers."""

from collections.abc import Iterator

from endmark.advice import Advice, Command
from endmark.checks.findings import Problem, Rule, note, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import Comparison
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.profile import SERVE
from endmark.formats.gguf import keys
from endmark.text import excerpt, listed

TOKENIZER_DIFFERS = Rule("""tokenizer-differs: llama.cpp tokenizes some scripts differently from the source.
    Its WordPiece normalizer is not BERT's for Korean, Hindi and decomposed accents. With a source this is a note, or a
    warning where an older build lowercases the text of a cased model. `verify` measures the effect, and `serve`
    removes it.""")
TRUNCATION_DIFFERS = Rule("""truncation-differs: The source truncates inputs or vectors, and the engine does not.
    The model was evaluated at its `max_seq_length` and `truncate_dim`. This is a note. `serve --source` truncates as
    the source does.""")
PROMPTS_DROPPED = Rule("""prompts-dropped: The source has named prompts, which a GGUF cannot hold.
    This is a note, or a warning where one of them is the default. `serve --source` applies them.""")
_SERVE_WITH_SOURCE = Command("serve", "--source")


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    source, metadata = model.source, model.metadata
    if model.generates or source is None:
        return
    has_berts_normalizer, max_length = source.encoding.normalizer is not None, source.encoding.max_length
    if has_berts_normalizer and source.tokenizer.lowercases is False and keys.LOWERCASE not in vocab.build.settings:
        summary = "results for text with capitals or accents will differ from the source's"
        evidence = "the source's tokenizer keeps them, but the engine's WordPiece drops them"
        yield warning(
            TOKENIZER_DIFFERS, summary, evidence, Advice("use ", Command("serve"), ", or a current llama.cpp")
        )
    elif has_berts_normalizer:
        summary = "results for Korean, Hindi and decomposed accents may differ from the source's"
        evidence = "the source has BERT's normalizer, which the engine follows only in part"
        yield note(TOKENIZER_DIFFERS, summary, evidence, SERVE)
    context = metadata.integer(metadata.key("context_length"))
    if max_length and context and max_length < context:
        evidence = f"the source truncates inputs at {max_length} tokens, but the engine takes {context}"
        advice = Advice("truncate inputs yourself, or use ", _SERVE_WITH_SOURCE)
        yield note(TRUNCATION_DIFFERS, "results for long inputs will differ from the source's", evidence, advice)
    if source.dimensions and model.kind == "embedding":
        evidence = f"config_sentence_transformers.json: truncate_dim is {source.dimensions}"
        advice = Advice("truncate the vectors yourself, or use ", _SERVE_WITH_SOURCE)
        yield note(TRUNCATION_DIFFERS, "vectors will be longer than the source's", evidence, advice, "dimensions")
    if names := [name for name, text in source.prompts.named.items() if text]:
        evidence = f"config_sentence_transformers.json has prompts for {listed(map(excerpt, names))}"
        advice = Advice("put them before the text yourself, or send prompt_name to ", _SERVE_WITH_SOURCE)
        report = warning if source.prompts.default in names else note
        yield report(PROMPTS_DROPPED, "inputs will not get the source's prompts", evidence, advice)
