"""Where llama.cpp's results differ from the source's for some inputs, though the contract is kept."""

from collections.abc import Iterator

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import SERVE, Fault, Rule, note, warning
from endmark.contract.compare import Differences
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.text import excerpt, listed

TOKENIZER_DIFFERS = Rule("""tokenizer-differs: llama.cpp tokenizes some scripts differently from the source.
    Its WordPiece normalizer is not BERT's for Korean, Hindi and decomposed accents. This is a note, given with a
    source, or a warning where an older build lowercases the text of a cased model. `verify` measures the effect, and
    `serve` removes it.""")
TRUNCATION_DIFFERS = Rule("""truncation-differs: The source cuts long inputs, or its vectors, where the engine does not.
    The model was measured at `max_seq_length` and `truncate_dim`. This is a note; `serve --source` truncates there.""")
PROMPTS_DROPPED = Rule("""prompts-dropped: The source has named prompts, which a GGUF cannot hold.
    This is a note, or a warning where one of them is the default. `serve --source` applies them.""")


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    source, metadata = model.source, model.metadata
    if model.generates or not view.llama_vocab or source is None:
        return
    normalizer, max_length = source.encoding.normalizer, source.encoding.max_length
    keeps_case = keys.LOWERCASE in view.llama_vocab.build.settings
    if normalizer and not (normalizer.lowercase or source.encoding.lowercases or keeps_case):
        summary = "results for text with capitals or accents will differ from the source's"
        evidence = "the source's tokenizer keeps them, but the engine's WordPiece drops them"
        cure = "use `endmark serve`, or a current llama.cpp"
        yield warning(TOKENIZER_DIFFERS, summary, evidence, cure)
    elif normalizer:
        summary = "results for Korean, Hindi and decomposed accents may differ from the source's"
        evidence = "the source has BERT's normalizer, which the engine follows only in part"
        yield note(TOKENIZER_DIFFERS, summary, evidence, SERVE)
    context = metadata.integer(metadata.key("context_length"))
    if max_length and context and max_length < context:
        evidence = f"the source cuts inputs at {max_length} tokens, but the engine takes {context}"
        cure = "truncate inputs yourself, or use `endmark serve --source`"
        yield note(TRUNCATION_DIFFERS, "results for long inputs will differ from the source's", evidence, cure)
    if source.dimensions and model.kind == "embedding":
        evidence = f"config_sentence_transformers.json: truncate_dim is {source.dimensions}"
        cure = "cut them yourself, or use `endmark serve --source`"
        yield note(TRUNCATION_DIFFERS, "vectors will be longer than the source's", evidence, cure, "dimensions")
    if names := [name for name, text in source.prompts.named.items() if text]:
        evidence = f"config_sentence_transformers.json has prompts for {listed(map(excerpt, names))}"
        cure = "put them before the text yourself, or use `endmark serve --source` with prompt_name"
        fault = warning if source.prompts.default in names else note
        yield fault(PROMPTS_DROPPED, "inputs will not get the source's prompts", evidence, cure)
