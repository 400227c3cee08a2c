"""How an embedder's token vectors become one, and the layers after that."""

from collections.abc import Iterator
from itertools import takewhile

from endmark.checks.model import ResolvedModel
from endmark.checks.rule import EXPORT, NAME_THE_SOURCE, SERVE_WITH_SOURCE, Fault, Rule, note, warning
from endmark.contract.compare import Difference, Differences
from endmark.engines.llama_cpp.builds import Build
from endmark.engines.profile import View
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import changes, remove, set_pooling
from endmark.formats.gguf.metadata import Edit, NewTensor
from endmark.formats.gguf.values import uint32
from endmark.text import excerpt

POOLING_MISSING = Rule("""pooling-missing: An embedder or reranker names no pooling.
    The repair writes the source's or the family's; without either it is a doubt. For a pair reranker it is a warning,
    as llama-server's `--reranking` stands in for the key.""")
POOLING_WRONG = Rule("""pooling-wrong: The pooling is not the model's.
    The repair writes the source's or the family's.""")
POOLING_UNWANTED = Rule("""pooling-unwanted: A generator has a pooling key.
    Ollama then refuses to chat with it, even if the value is 0. The repair removes the key.""")
POOLING_UNSUPPORTED = Rule("""pooling-unsupported: The source pools in a way that no key can express.
    A GGUF holds one of mean, CLS and last, over every token. Max, weighted and joined modes are errors, and
    `include_prompt: false` is a warning.""")
DENSE_DROPPED = Rule("""dense-dropped: An embedder lost the dense layers that follow its pooling.
    Its vectors are then in another space. `fix --source` adds them to EmbeddingGemma. For other models `serve
    --source` applies them.""")
_WRONG = "vectors will be wrong"


def check(model: ResolvedModel, view: View, differences: Differences) -> Iterator[Fault]:
    key = excerpt(model.metadata.pooling_key)
    if model.kind == "reranker":
        return
    for difference in differences.of("pooling"):
        yield _mode(model, view, difference, key)
    if differences.of("pooling.prompt") and model.source and model.source.pooling and view.llama_vocab:
        summary = "vectors of inputs with a prompt will differ"
        evidence = f"{model.source.pooling.file}: include_prompt is false, but the engine pools every token"
        yield warning(POOLING_UNSUPPORTED, summary, evidence, SERVE_WITH_SOURCE, "include_prompt")
    for difference in differences.of("pooling.dense"):
        evidence = f"{difference.because}, but the GGUF has {difference.applied or 'none'}"
        cure = SERVE_WITH_SOURCE if model.source else "`endmark fix --source` adds them from the source"
        yield Fault(
            DENSE_DROPPED,
            _WRONG,
            evidence,
            _dense_edits(model, view.llama_vocab.build) if view.llama_vocab else (),
            cure,
        )
    if view.llama_vocab and model.generates and model.metadata.names.suggest_retriever:
        evidence = f"its name or tags suggest an embedder or reranker, but {key} names no pooling"
        yield warning(POOLING_MISSING, "the model may be taken for the wrong kind", evidence, NAME_THE_SOURCE)
    if view.llama_vocab and not model.generates and model.needed.pooling is None and model.facts.is_hf_folder:
        summary, evidence = "the GGUF will name no pooling", "the source has no Pooling module in modules.json"
        yield note(
            POOLING_MISSING, summary, evidence, "choose mean, cls or last for the GGUF: `fix --set pooling=MODE`"
        )
    elif view.llama_vocab and not model.generates and model.needed.pooling is None:
        evidence = f"{key} names no pooling for vectors, and nothing says which the model was trained with"
        cure = f"{NAME_THE_SOURCE}, or choose mean, cls or last: `endmark fix --set pooling=MODE`"
        yield warning(POOLING_MISSING, "requests for one vector per input will fail", evidence, cure)


def _mode(model: ResolvedModel, view: View, difference: Difference, key: str) -> Fault:
    because, wanted, actual = difference.because, difference.needed, difference.applied
    if difference.how == "unwanted":
        evidence = f"{key} is present, which to {view.name} means an embedder, whatever its value"
        edits = (remove(model.metadata.pooling_key),)
        return Fault(POOLING_UNWANTED, "the model will be refused for chat", evidence, edits)
    if not view.llama_vocab:
        return Fault(POOLING_WRONG, _WRONG, f"{because}, but {view.name} pools by {actual}", cure=EXPORT)
    if wanted not in keys.POOLING_NAMES:
        evidence = f"{because}, but a GGUF can only say mean, cls or last"
        return Fault(POOLING_UNSUPPORTED, _WRONG, evidence, cure=SERVE_WITH_SOURCE)
    edits = (set_pooling(model.metadata, wanted),)
    if actual:
        return Fault(POOLING_WRONG, _WRONG, f"{because}, but {key} is {actual}", edits)
    evidence = f"{because}, but {key} names no pooling"
    return Fault(POOLING_MISSING, "the model will not work as an embedder", evidence, edits)


def _dense_edits(model: ResolvedModel, build: Build) -> tuple[Edit, ...]:
    """The source's layers as tensors, where the engine loads just such layers: linear, with nothing between."""
    metadata, matched = model.metadata, model.facts.source
    modules = [module for module in matched.source.modules if module.type != "Transformer"] if matched else []
    layers = [(module.folder, module.dense) for module in takewhile(lambda m: m.dense, modules[1:]) if module.dense]
    widths = [metadata.integer(metadata.key("embedding_length")), *(dense.outputs for _, dense in layers)]
    fits = (
        len(layers) == build.dense_layers.get(metadata.architecture) == model.needed.dense_layers
        and all(dense.activation == "Identity" and not dense.has_bias for _, dense in layers)
        and not any(dense.adds_input or dense.is_per_token for _, dense in layers)
        and [dense.inputs for _, dense in layers] == widths[:-1]
        and all(0 < dense.outputs < 1 << 31 for _, dense in layers)
        and widths[0] == widths[-1]
    )
    if not (fits and model.facts.can_add_tensors and matched and matched.named):
        return ()
    edits: list[Edit] = []
    for number, (folder, dense) in enumerate(layers, start=2):
        if (name := f"dense_{number}.weight") not in metadata.tensors:
            shape = (dense.inputs, dense.outputs)
            edits.append(NewTensor(name, None, f"add {name} from {excerpt(folder)}", shape, folder))
        for side, size in ("in", dense.inputs), ("out", dense.outputs):
            key = metadata.key(f"dense_{number}_feat_{side}")
            edits.append(Edit(key, uint32(size), f"{key} = {size}"))
    return changes(metadata, edits)
