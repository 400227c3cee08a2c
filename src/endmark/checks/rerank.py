"""What a reranker needs besides the layout of its pair: its head, its prompt, segment ids and rank pooling."""

from collections.abc import Iterator

from endmark.advice import Advice, Command
from endmark.checks.findings import CONVERT_AGAIN, SERVE_WITH_SOURCE, UPGRADE, Problem, Rule, warning
from endmark.checks.model import ResolvedModel
from endmark.checks.pooling import POOLING_MISSING, POOLING_WRONG
from endmark.contract.aspects import Difference
from endmark.contract.compare import Comparison
from endmark.contract.values import NOT_APPLICABLE, AspectValue, Edit, HeadLayers, Known, Origin
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.profile import SERVE
from endmark.engines.registry import DEFAULT, PROFILES
from endmark.formats.gguf import keys
from endmark.models.retrievers import HEADS
from endmark.text import excerpt

RERANK_PROMPT_MISSING = Rule("""rerank-prompt-missing: A yes/no reranker lacks its prompt.
    `tokenizer.chat_template.rerank` is absent, or has no place for the query or the document. The repair writes the
    known family's prompt. vLLM reads no prompt from any file, so there it is a warning, and `fix` prints the score
    template and the flags that load it.""")
RERANK_HEAD_MISSING = Rule("""rerank-head-missing: A reranker lacks the tensor that gives its score.
    For a Qwen3 yes/no reranker, `fix -o` adds `cls.output.weight`, made of the output rows of "yes" and "no". Where it
    cannot, the pooling is not repaired either, because that would give meaningless numbers that look like scores.""")
RERANK_HEAD_DIFFERS = Rule("""rerank-head-differs: llama.cpp computes a reranker's head differently from the source.
    It applies tanh where DistilBERT has ReLU. Only the source shows this, and `serve --source` corrects it. The rule
    also finds a yes/no head whose labels say that the first output, which llama.cpp returns, is that of "no".""")
POOLER_DROPPED = Rule("""pooler-dropped: A BERT reranker lost its pooler.
    The converter drops `pooler.dense`, so scores are on another scale. Restoring only that layer gives plausible scores
    in the wrong order, because segment ids are missing too. `serve --source` corrects both.""")
SEGMENTS_NEEDED = Rule("""segments-needed: A reranker needs segment ids (`token_type_ids`), which llama.cpp never sends.
    BERT marks the document with segment 1. Without that, documents are ranked in the wrong order. `serve --source`
    corrects it.""")
_MEANINGLESS = "scores will be meaningless"


def needed(model: ResolvedModel) -> dict[str, object]:
    prompt, is_bert = needed_prompt(model), model.metadata.architecture in NEWEST.pooler_heads
    return {
        "rerank.prompt": prompt if prompt.value or model.metadata.text(keys.RERANK_PROMPT) else NOT_APPLICABLE,
        "rerank.answers": _needed_answers(model) if prompt.value else NOT_APPLICABLE,
        "rerank.head": _needed_bert_head(model) if is_bert else HeadLayers(layers=1),
        "rerank.segment_ids": True if is_bert and needs_segment_ids(model) else NOT_APPLICABLE,
    }


def needed_prompt(model: ResolvedModel) -> Known:
    """A yes/no reranker's prompt, or None. The file's own comes first, as it may carry its own instruction."""
    prompt, family = model.stated.text(keys.RERANK_PROMPT), model.family
    if model.kind == "reranker" and "{query}" in prompt and "{document}" in prompt:
        return Known(prompt, (model.key_evidence(keys.RERANK_PROMPT, "holds the prompt"),))
    if model.kind == "reranker" and family and family.prompt:
        return Known(family.prompt, (model.family_evidence("is asked with a fixed prompt"),))
    return Known(None)


def _needed_answers(model: ResolvedModel) -> AspectValue:
    labels, family = model.stated.texts(model.stated.key(keys.CLASSIFIER_LABELS)), model.family
    words = family.answers if family and family.answers else labels if len(labels) == 2 else ("yes", "no")
    if len(found := tuple(model.vocabulary.find_all(words))) != 2:
        return model.unverified()
    if family and family.answers:
        return Known(found, (model.family_evidence(f"is scored by {model.vocabulary.describe(found[0])}"),))
    return model.unverified(Known(found))


def _needed_bert_head(model: ResolvedModel) -> AspectValue:
    head = HEADS.get(model.source.model_type) if model.source else None
    return Known(HeadLayers(2, head.activation)) if head else model.unverified(Known(HeadLayers(2)))


def needs_segment_ids(model: ResolvedModel) -> bool:
    metadata, source = model.metadata, model.source
    if table := metadata.tensors.get(keys.SEGMENT_EMBEDDINGS):
        rows = table.shape[-1] if len(table.shape) > 1 else 1
    elif model.is_hf_folder and source:
        rows = source.sizes.get("type_vocab_size", 1)
    else:
        rows = (metadata.integer(keys.SEGMENT_COUNT) or 1) if metadata.tensors else 1
    return rows > 1 and (source.added_tokens.uses_segment_ids if source else model.always_adds_tokens)


def has_working_pooler_head(model: ResolvedModel) -> bool:
    """Whether the file's own two layers, with tanh between them, give the model's scores."""
    metadata, comparison = model.metadata, model.compared_with(DEFAULT)
    has_both = {
        keys.POOLER,
        keys.CLASSIFIER,
    } <= metadata.tensors.keys() and metadata.architecture in NEWEST.pooler_heads
    return has_both and not (comparison.of("rerank.head") or comparison.of("rerank.segment_ids"))


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    is_converted = comparison.applied.origin is Origin.CONVERTED_GGUF
    if model.kind != "reranker" or (is_converted and model.needed.prompt):
        return  # For a yes/no reranker, the converter itself adds the prompt, the pooling and the head.
    yield from (_head(model, difference) for difference in comparison.of("rerank.head"))
    if not PROFILES[comparison.engine].score_flags:
        yield from (_prompt(model, comparison, difference) for difference in comparison.of("rerank.prompt"))
    elif comparison.of("rerank.prompt", "missing"):
        evidence = "the model says yes or no to a fixed prompt, which the engine gives it only with --chat-template"
        # With -o, `fix` would write a model instead of printing flags.
        advice = Advice(
            Command("fix", "MODEL", "--engine", comparison.engine), " prints the score template and the flags"
        )
        yield warning(RERANK_PROMPT_MISSING, "without launch flags, scores will be wrong", evidence, advice)
    if model.needed.pair == ("A", "B") and comparison.applied.pair and comparison.applied.origin is not Origin.HF_FILES:
        evidence = f"{keys.RERANK_PROMPT} is absent, and no token separates the query from the document"
        yield warning(RERANK_PROMPT_MISSING, "scores may be meaningless", evidence, "see the model card for its prompt")
    for difference in comparison.of("rerank.answers") if model.needed.evidence("rerank.answers") else ():
        first = model.vocabulary.describe(difference.applied[0])
        evidence = f"{difference.because}, but the head's first output, which the engine returns, is labelled {first}"
        if difference.applied == difference.needed[::-1]:
            yield Problem(RERANK_HEAD_DIFFERS, "scores will be reversed", evidence, CONVERT_AGAIN, topic="answers")
        else:
            yield warning(RERANK_HEAD_DIFFERS, "scores may be wrong", evidence, CONVERT_AGAIN, "answers")
    if comparison.of("pooling") and isinstance(comparison.applied["pooling"], Known) and not is_converted:
        yield _pooling(model, comparison.applied.pooling)
    if comparison.of("rerank.segment_ids"):
        evidence = "the model tells the document from the query by segment id 1, but the engine always sends 0"
        yield Problem(SEGMENTS_NEEDED, "documents will be ranked in the wrong order", evidence, SERVE_WITH_SOURCE)


def _head(model: ResolvedModel, difference: Difference) -> Problem:
    if difference.how == "wrong":
        evidence = (
            f"the source's classifier has {difference.needed} between its two layers, but the engine applies tanh"
        )
        return Problem(RERANK_HEAD_DIFFERS, "scores will be wrong", evidence, SERVE_WITH_SOURCE)
    if difference.applied:
        evidence = "BERT's classifier reads the output of pooler.dense, which the converter drops"
        return Problem(POOLER_DROPPED, "scores will be on the wrong scale", evidence, SERVE_WITH_SOURCE)
    evidence = f"the file has no {keys.CLASSIFIER}, the tensor that turns a query and a document into a score"
    return Problem(RERANK_HEAD_MISSING, _MEANINGLESS, evidence, _head_advice(model), edit=Edit("rerank.head"))


def _head_advice(model: ResolvedModel) -> str:
    if model.needed.prompt:
        return SERVE
    return SERVE_WITH_SOURCE if model.needed.dense_layers else f"metadata cannot restore a tensor; {CONVERT_AGAIN}"


def _prompt(model: ResolvedModel, comparison: Comparison, difference: Difference) -> Problem:
    key, held = keys.RERANK_PROMPT, model.metadata.text(keys.RERANK_PROMPT)
    lacks, edit = (
        f"{key} {'lacks {query} or {document}' if held else 'is absent'}",
        Edit("rerank.prompt", difference.needed),
    )
    if difference.how == "unwanted":
        evidence = f"{lacks}, so the model never sees that input"
        return Problem(
            RERANK_PROMPT_MISSING, _MEANINGLESS, evidence, CONVERT_AGAIN, edit=edit if model.needed.pair else None
        )
    unread = Problem(
        RERANK_PROMPT_MISSING, _MEANINGLESS, f"{difference.because}, but {comparison.engine} reads no prompt", UPGRADE
    )
    evidence = f"{difference.because}, but {lacks}"
    return Problem(RERANK_PROMPT_MISSING, _MEANINGLESS, evidence, edit=edit, if_unfixable=(unread,))


def _pooling(model: ResolvedModel, actual: str | None) -> Problem:
    key = excerpt(model.metadata.pooling_key)
    return Problem(
        POOLING_WRONG if actual else POOLING_MISSING,
        "without --reranking or --pooling rank, the model will give vectors and not scores",
        f"a reranker needs rank pooling, but {key} {f'is {actual}' if actual else 'names no pooling'}",
        Advice("the head must be restored first; ", _head_advice(model)),
        edit=Edit("pooling", "rank"),
        # The converter never writes the key for a BERT-style reranker, and llama-server's --reranking replaces it.
        severity="error" if actual or model.needed.prompt else "warning",
    )
