"""How an embedder's token vectors become one vector: the attention, the pooling and the dense layers after it."""

from collections.abc import Iterator

from endmark.advice import Advice, Command
from endmark.checks.findings import EXPORT, NAME_THE_SOURCE, SERVE_WITH_SOURCE, Problem, Rule, note, set_key, warning
from endmark.checks.model import ResolvedModel
from endmark.contract.aspects import Difference
from endmark.contract.compare import Comparison
from endmark.contract.values import NOT_APPLICABLE, AspectValue, Edit, Evidence, Known, Origin
from endmark.engines.llama_cpp.vocab import LlamaVocab
from endmark.formats.gguf import keys
from endmark.text import counted, excerpt

POOLING_MISSING = Rule("""pooling-missing: An embedder or a reranker has no `pooling_type`.
    The repair writes the source's pooling or the known family's. Without either, it is only a warning. It is a warning
    for a BERT-style reranker too, because llama-server's `--reranking` takes the place of the key.""")
POOLING_WRONG = Rule("""pooling-wrong: The pooling is not the one that the model was trained with.
    The repair writes the source's pooling or the known family's.""")
POOLING_UNWANTED = Rule("""pooling-unwanted: A text generator has a `pooling_type` key.
    Ollama then refuses to chat with it, even if the value is 0. The repair removes the key.""")
POOLING_UNSUPPORTED = Rule("""pooling-unsupported: The source pools in a way that GGUF metadata cannot express.
    A GGUF can say mean, CLS or last, over every token. Max, weighted and concatenated modes are errors, and
    `include_prompt: false` is a warning.""")
DENSE_DROPPED = Rule("""dense-dropped: An embedder lost the dense layers that follow its pooling.
    Its vectors are then in another space. `fix --source` adds the layers to EmbeddingGemma. For other models,
    `serve --source` applies them.""")
TOKENIZER_ATTENTION = Rule("""tokenizer-attention: The file has lost `attention.causal = false`.
    The source says that its decoder uses bidirectional attention, but llama.cpp runs it with causal attention, so the
    vectors differ. The repair writes the key. llama.cpp runs a BERT bidirectionally in any case, but build b5649
    refuses one without the key.""")
_WRONG = "vectors will be wrong"
_ONLY_A_RELATIVE = "the source is only a relative of the model"


def needed(model: ResolvedModel) -> dict[str, object]:
    pooling, source = _needed_pooling(model), model.source
    is_last = isinstance(pooling, Known) and pooling.value == "last"
    stated = source.pooling if source and source.pooling and not (source.pooling.includes_prompt or is_last) else None
    bidirectional = source.is_bidirectional if source else None
    return {
        "pooling": pooling,
        "pooling.refuses_chat": False,
        "pooling.prompt": Known(False, (Evidence(stated.file, "include_prompt", "is false"),))
        if stated
        else NOT_APPLICABLE,
        "pooling.dense": _needed_dense_layers(model),
        "pooling.attention": Known(True, (bidirectional,)) if bidirectional else NOT_APPLICABLE,
    }


def _needed_pooling(model: ResolvedModel) -> AspectValue:
    metadata = model.stated
    if model.generates:
        return NOT_APPLICABLE
    if model.is_overridden(key := metadata.pooling_key):
        return Known(metadata.pooling, (model.key_evidence(key, f"is {metadata.pooling or 'none'}"),))
    if model.kind == "reranker":
        return Known("rank", (Evidence("engine default", "a reranker", "is scored by its head"),))
    if model.source and (stated := model.source.pooling):
        return Known(stated.name, (Evidence(stated.file, "pooling_mode", f"is {stated.name}"),))
    if model.family and model.family.pooling:
        return Known(model.family.pooling, (model.family_evidence(f"pools by {model.family.pooling}"),))
    pooling = None if metadata.pooling == "rank" else metadata.pooling
    assumed = Known(pooling, (model.key_evidence(key, f"is {pooling or 'none'}"),))
    why = _ONLY_A_RELATIVE if model.source_is_relative else "the source has no Pooling module in a modules.json"
    return model.unverified(assumed, why)


def _needed_dense_layers(model: ResolvedModel) -> AspectValue:
    if model.source and (modules := model.source.modules):
        count = sum(module.dense is not None for module in modules)
        evidence = Evidence("modules.json", "type", f"lists {counted(count, 'Dense layer')} after pooling")
        return Known(count, (evidence,)) if count else NOT_APPLICABLE
    if model.family and (count := model.family.dense_layers):
        return Known(count, (model.family_evidence(f"has {counted(count, 'dense layer')} after pooling"),))
    return NOT_APPLICABLE if model.source and not model.source_is_relative else model.unverified(why=_ONLY_A_RELATIVE)


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    key = excerpt(model.metadata.pooling_key)
    for difference in comparison.of("pooling") if model.kind == "embedding" and model.needed.pooling else ():
        yield _other_mode(comparison, difference, key)
    if comparison.of("pooling.refuses_chat"):
        evidence = f"{key} is present, so {comparison.engine} takes the model for an embedder, whatever the value"
        yield Problem(
            POOLING_UNWANTED, "chat requests will be refused", evidence, edit=Edit("pooling", action="remove")
        )
    for difference in comparison.of("pooling.prompt"):
        evidence = f"{difference.because}, but the engine pools every token"
        summary = "the vectors of inputs with a prompt will differ"
        yield warning(POOLING_UNSUPPORTED, summary, evidence, SERVE_WITH_SOURCE, "include_prompt")
    for difference in comparison.of("pooling.dense"):
        evidence = f"{difference.because}, but the GGUF has {difference.applied or 'none'}"
        advice = SERVE_WITH_SOURCE if model.source else Advice(Command("fix", "--source"), " adds them from the source")
        yield Problem(DENSE_DROPPED, _WRONG, evidence, advice, edit=Edit("pooling.dense", difference.needed))
    for difference in comparison.of("pooling.attention"):
        causal = model.metadata.key(keys.CAUSAL)
        evidence = (
            f"{difference.because}, but {excerpt(causal)} is {'true' if causal in model.metadata.values else 'absent'}"
        )
        summary = "attention will be causal and not bidirectional, so results will be wrong"
        yield Problem(TOKENIZER_ATTENTION, summary, evidence, edit=Edit("pooling.attention", True))


def _other_mode(comparison: Comparison, difference: Difference, key: str) -> Problem:
    because, wanted, actual = difference.because, difference.needed, difference.applied
    if comparison.applied.origin is Origin.HF_FILES:
        return Problem(POOLING_WRONG, _WRONG, f"{because}, but {comparison.engine} pools by {actual}", EXPORT)
    if wanted not in keys.POOLING_NAMES:
        evidence = f"{because}, but a GGUF can only say mean, cls or last"
        return Problem(POOLING_UNSUPPORTED, _WRONG, evidence, SERVE_WITH_SOURCE)
    edit = Edit("pooling", wanted)
    if actual:
        return Problem(POOLING_WRONG, _WRONG, f"{because}, but {key} is {actual}", edit=edit)
    evidence = f"{because}, but {key} names no pooling"
    return Problem(POOLING_MISSING, "the model will not work as an embedder", evidence, edit=edit)


def check_header(model: ResolvedModel, comparison: Comparison, vocab: LlamaVocab) -> Iterator[Problem]:
    key, choose = excerpt(model.metadata.pooling_key), Advice("choose mean, cls or last: ", set_key("pooling=MODE"))
    if model.generates and model.metadata.names.suggest_retriever:
        evidence = f"its name or tags suggest an embedder or a reranker, but {key} names no pooling"
        yield warning(POOLING_MISSING, "the model may be taken for a text generator", evidence, NAME_THE_SOURCE)
    elif model.kind != "embedding" or model.needed.pooling:
        return
    elif model.is_hf_folder:
        yield note(POOLING_MISSING, "the GGUF will name no pooling", "modules.json lists no Pooling module", choose)
    else:
        evidence = f"{key} names no pooling that gives vectors, and nothing says which the model was trained with"
        advice = choose if model.has_named_source else Advice(f"{NAME_THE_SOURCE}, or ", choose)
        yield warning(POOLING_MISSING, "requests for one vector per input will fail", evidence, advice)
