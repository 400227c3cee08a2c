"""A reranker's input layout, pooling and head."""

from collections.abc import Iterator
from itertools import combinations

from endmark.checks.findings import Skipped
from endmark.checks.kind import has_classifier_head
from endmark.checks.model import ResolvedModel
from endmark.checks.pooling import POOLING_MISSING, POOLING_WRONG
from endmark.checks.rule import CONVERT_AGAIN, EXPORT, SERVE, SERVE_WITH_SOURCE, Fault, Rule, warning
from endmark.contract.compare import Difference, Differences
from endmark.contract.values import Pair
from endmark.engines.llama_cpp.builds import NEWEST, Build
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import changes, remove, set_flag, set_pooling, set_text, set_token
from endmark.formats.gguf.metadata import Edit, NewTensor
from endmark.formats.gguf.values import Value, ValueType
from endmark.models.retrievers import HEADS
from endmark.text import excerpt

PAIR_LAYOUT = Rule("""pair-layout: A reranker's query and document are joined wrongly.
    BERT needs `CLS A SEP B SEP` and RoBERTa `BOS A EOS EOS B EOS`. The repair changes the fewest flags and ids that
    give the layout.""")
RERANK_PROMPT_MISSING = Rule("""rerank-prompt-missing: A yes/no reranker lacks its prompt.
    `tokenizer.chat_template.rerank` is absent, or has no place for the query or the document. The repair writes the
    family's prompt.""")
RERANK_HEAD_MISSING = Rule("""rerank-head-missing: A reranker lacks the tensor that gives its score.
    For a Qwen3 yes/no reranker, `fix -o` adds `cls.output.weight` from the source's output rows or the GGUF's own.
    Where it cannot, the pooling is not repaired either, as it would give junk that looks like scores.""")
RERANK_HEAD_DIFFERS = Rule("""rerank-head-differs: llama.cpp computes a reranker's head in another way than the source.
    It applies tanh where DistilBERT has ReLU. Only the source shows this, and `serve --source` cures it.""")
POOLER_DROPPED = Rule("""pooler-dropped: A BERT reranker lost its pooler.
    The converter drops `pooler.dense`, so scores are on another scale. Restoring it alone gives plausible scores in the
    wrong order, so the only cure is `serve --source`.""")
SEGMENTS_NEEDED = Rule("""segments-needed: A reranker needs segment ids, which llama.cpp never sends.
    BERT marks the document with segment 1. Without that the order of results is wrong. `serve --source` cures it.""")
# After any of these, the engine's own route gives wrong scores.
SPOILING = (
    PAIR_LAYOUT,
    RERANK_PROMPT_MISSING,
    RERANK_HEAD_MISSING,
    RERANK_HEAD_DIFFERS,
    POOLER_DROPPED,
    SEGMENTS_NEEDED,
)
_JUNK = "scores will be meaningless"


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault | Skipped]:
    if model.kind != "reranker" or "pair" in view.applied.unknown or (model.facts.is_hf_folder and model.needed.prompt):
        return  # For a source with a prompt, the converter adds that, the pooling and the head itself.
    for difference in differences.of("pair"):
        yield _pair(model, view, difference)
    if not view.llama_vocab:
        return
    build, tensors = view.llama_vocab.build, model.metadata.tensors
    headless = bool(tensors) and not has_classifier_head(model.metadata)
    if headless:
        evidence = "the file has no cls.output.weight, the tensor that turns a pair into a score"
        yield Fault(RERANK_HEAD_MISSING, _JUNK, evidence, _head_edits(model), _head_cure(model))
    elif not tensors and not model.facts.is_hf_folder:
        yield Skipped(RERANK_HEAD_MISSING.id, "the file has no tensors")
    if prompts := differences.of("prompt"):
        yield _prompt(model, view, prompts[0], build)
    elif not model.needed.prompt and model.needed.pair == ("A", "B"):
        evidence = f"{keys.RERANK_PROMPT} is absent, and no token parts the query from the document"
        yield warning(
            RERANK_PROMPT_MISSING, "scores may be meaningless", evidence, "see the model's card for its prompt"
        )
    if differences.of("pooling") and not model.facts.is_hf_folder:
        yield _pooling(model, view.applied.pooling, headless)
    if model.metadata.architecture in build.pooler_heads:
        yield from _losses(model)


def _head_cure(model: ResolvedModel) -> str:
    if model.needed.prompt:
        return SERVE
    return SERVE_WITH_SOURCE if model.needed.dense_layers else f"keys cannot restore tensors; {CONVERT_AGAIN}"


def _head_edits(model: ResolvedModel) -> tuple[Edit, ...]:
    """A yes/no reranker's head is two rows of its output table, which is the input table where they are tied."""
    metadata, answers = model.metadata, model.needed.answers
    table = metadata.tensors.get("output.weight") or metadata.tensors.get("token_embd.weight")
    loads_a_head = metadata.architecture in NEWEST.yes_no_heads and model.facts.can_add_tensors
    if not (loads_a_head and answers and table and table.size and table.shape[1:] == (len(model.vocabulary),)):
        return ()
    labels = Value(ValueType.ARRAY, [model.vocabulary.tokens[token] for token in answers], ValueType.STRING)
    key, rows = metadata.key("classifier.output_labels"), model.vocabulary.describe_all(answers)
    shown = f"add cls.output.weight, the rows of {rows}"
    head = NewTensor("cls.output.weight", None, shown, (table.shape[0], 2), table.name, answers)
    return head, Edit(key, labels, f"{key} = {rows}")


def _prompt(model: ResolvedModel, view: View, difference: Difference, build: Build) -> Fault:
    key = keys.RERANK_PROMPT
    lacks = f"{key} {'lacks {query} or {document}' if model.metadata.text(key) else 'is absent'}"
    if difference.how == "unwanted":
        edits = (remove(key),) if model.needed.pair else ()
        return Fault(RERANK_PROMPT_MISSING, _JUNK, f"{lacks}, so the model never sees that input", edits, CONVERT_AGAIN)
    if not build.reads_pair_keys:
        evidence = f"{difference.because}, but {view.name} reads no prompt"
        return Fault(RERANK_PROMPT_MISSING, _JUNK, evidence, cure="use a newer llama.cpp")
    return Fault(
        RERANK_PROMPT_MISSING, _JUNK, f"{difference.because}, but {lacks}", (set_text(key, difference.needed),)
    )


def _pair(model: ResolvedModel, view: View, difference: Difference) -> Fault:
    evidence = f"{difference.because}, but {view.name} builds {model.vocabulary.describe_pair(difference.applied)}"
    if not view.llama_vocab:
        return Fault(PAIR_LAYOUT, "scores will be wrong", evidence, cure=EXPORT)
    cure = SERVE_WITH_SOURCE if view.llama_vocab.build.reads_pair_keys else "use a newer llama.cpp"
    edits = _pair_edits(model, view, view.llama_vocab, difference.needed)
    return Fault(PAIR_LAYOUT, "scores will be wrong", evidence, edits, cure)


def _pair_edits(model: ResolvedModel, view: View, llama_vocab: LlamaVocab, wanted: Pair) -> tuple[Edit, ...]:
    """The fewest keys that give the layout. There are only six, so every choice is tried."""
    ids = {keys.BOS: wanted[0], keys.EOS: wanted[-1], keys.SEP: wanted[wanted.index("B") - 1]}
    flags = [set_flag(flag, flag not in llama_vocab.flags) for flag in keys.FLAGS]
    tokens = [set_token(model.metadata, key, token) for key, token in ids.items() if isinstance(token, int)]
    options = changes(model.metadata, flags + tokens)
    choices = (edits for count in range(len(options)) for edits in combinations(options, count + 1))
    return next((edits for edits in choices if not model.differences(view.name, edits).of("pair")), ())


def _pooling(model: ResolvedModel, actual: str | None, headless: bool) -> Fault:
    key = excerpt(model.metadata.pooling_key)
    return Fault(
        POOLING_WRONG if actual else POOLING_MISSING,
        "without --reranking or --pooling rank, the model will give vectors and not scores",
        f"a reranker needs rank pooling, but {key} {f'is {actual}' if actual else 'names no pooling'}",
        # Rank pooling without a head gives junk that looks like scores.
        () if headless and not _head_edits(model) else (set_pooling(model.metadata, "rank"),),
        f"the head must come first; {_head_cure(model)}",
        # The converter never writes the key for a pair reranker, and llama-server's --reranking stands in for it.
        severity="error" if actual or model.needed.prompt else "warning",
    )


def _losses(model: ResolvedModel) -> Iterator[Fault]:
    tensors, is_hf_folder = model.metadata.tensors, model.facts.is_hf_folder
    head = HEADS.get(model.source.model_type) if model.source else None
    has_only_the_classifier = "cls.output.weight" in tensors and "cls.weight" not in tensors
    if has_only_the_classifier or (is_hf_folder and head and not head.survives_conversion):
        evidence = "BERT's classifier reads the output of pooler.dense, which the converter drops"
        yield Fault(POOLER_DROPPED, "scores will be on the wrong scale", evidence, cure=SERVE_WITH_SOURCE)
    if head and head.activation != "Tanh" and (is_hf_folder or "cls.weight" in tensors):
        evidence = f"the source's classifier has {head.activation} between its two layers, but the engine applies tanh"
        yield Fault(RERANK_HEAD_DIFFERS, "scores will be wrong", evidence, cure=SERVE_WITH_SOURCE)
    if needs_segments(model):
        evidence = "the model tells the document from the query by segment id 1, but the engine always sends 0"
        yield Fault(SEGMENTS_NEEDED, "documents will be ranked in the wrong order", evidence, cure=SERVE_WITH_SOURCE)


def has_sound_pooler_head(model: ResolvedModel) -> bool:
    """Whether the file's own two layers, with tanh between them, give the model's scores."""
    has_both = {"cls.weight", "cls.output.weight"} <= model.metadata.tensors.keys()
    return has_both and model.metadata.architecture in NEWEST.pooler_heads and not any(_losses(model))


def needs_segments(model: ResolvedModel) -> bool:
    metadata, source, llama_vocab = model.metadata, model.source, model.facts.llama_vocab
    if table := metadata.tensors.get("token_types.weight"):
        rows = table.shape[-1] if len(table.shape) > 1 else 1
    elif model.facts.is_hf_folder and source:
        rows = source.sizes.get("type_vocab_size", 1)
    else:
        rows = (metadata.integer(keys.SEGMENT_COUNT) or 1) if metadata.tensors else 1
    return rows > 1 and (source.wrapping.uses_segments if source else bool(llama_vocab and llama_vocab.always_wraps))
