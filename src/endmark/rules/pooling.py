"""How an embedder's token vectors become one, and the layers after that."""

from collections.abc import Iterator

from endmark.engines.profiles import OLLAMA, View
from endmark.gguf import keys
from endmark.gguf.edits import remove, set_pooling
from endmark.resolve.families import is_named_like_a_retriever
from endmark.rules import cures
from endmark.rules.case import Case, Fault
from endmark.text import counted, excerpt


def check(case: Case, view: View) -> Iterator[Fault]:
    if not view.loaded:
        return
    if case.generates:
        yield from _on_a_generator(case, view)
    elif case.kind == "embedding":
        yield from _mode(case, view)
        yield from _dense_layers(case)


def _on_a_generator(case: Case, view: View) -> Iterator[Fault]:
    key = case.metadata.pooling_key
    if key in case.metadata.values and view.name == OLLAMA:
        yield Fault(
            rule="pooling-unwanted",
            summary="the model will be refused for chat",
            evidence=f"{excerpt(key)} is present, which to Ollama means an embedder, whatever its value",
            edits=(remove(key),),
        )
    if is_named_like_a_retriever(case.metadata):
        yield Fault(
            rule="pooling-missing",
            summary="the model may be taken for the wrong kind",
            evidence=f"its name or tags suggest an embedder or reranker, but {excerpt(key)} names no pooling",
            cure=cures.NAME_THE_SOURCE,
            severity="warning",
        )


def _mode(case: Case, view: View) -> Iterator[Fault]:
    wanted, actual, key = case.contract.pooling, view.contract.pooling, excerpt(case.metadata.pooling_key)
    stated = case.source.pooling if case.source else None
    if wanted is None:
        yield Fault(
            rule="pooling-missing",
            summary="requests for one vector per input will fail",
            evidence=f"{key} names no pooling for vectors, and nothing says which the model was trained with",
            cure=f"{cures.NAME_THE_SOURCE}, or endmark fix --set pooling=mean, cls or last",
            severity="warning",
        )
    elif wanted not in keys.POOLING_NAMES:
        yield Fault(
            rule="pooling-unsupported",
            summary="vectors will be wrong",
            evidence=f"{case.because('pooling')}, but a GGUF can only say mean, cls or last",
            cure=cures.USE_THE_SOURCE,
        )
    elif wanted != actual:
        yield Fault(
            rule="pooling-wrong" if actual else "pooling-missing",
            summary="vectors will be wrong" if actual else "the model will not work as an embedder",
            evidence=f"{case.because('pooling')}, but {key} {f'is {actual}' if actual else 'names no pooling'}",
            edits=(set_pooling(case.metadata, wanted),),
        )
    if stated and not stated.includes_prompt and wanted != "last":
        yield Fault(
            rule="pooling-unsupported",
            summary="vectors of inputs with a prompt will differ",
            evidence=f"{stated.file}: include_prompt is false, but the engine pools every token",
            cure=cures.USE_THE_SOURCE,
            severity="warning",
            topic="include_prompt",
        )


def _dense_layers(case: Case) -> Iterator[Fault]:
    tensors, family = case.metadata.tensors, case.facts.family
    if not tensors and not case.facts.predicted:
        return
    held = sum(name.startswith("dense_") and name.endswith(".weight") for name in tensors)
    needed = sum(module.type == "Dense" for module in case.source.modules) if case.source else 0
    if needed > held:
        evidence = f"modules.json lists {counted(needed, 'Dense layer')} after pooling"
    elif family and family.has_dense and not held and not (case.source and case.source.modules):
        evidence = str(case.facts.family_evidence("has dense layers after pooling"))
    else:
        return
    can_load = case.metadata.architecture.startswith(("gemma", "lfm2"))
    convert = f"{cures.CONVERT_AGAIN} and --sentence-transformers-dense-modules"
    yield Fault(
        rule="dense-dropped",
        summary="vectors will be wrong",
        evidence=f"{evidence}, but the GGUF has {held or 'none'}",
        cure=f"keys cannot restore tensors; {convert}" if can_load else cures.USE_THE_SOURCE,
    )
