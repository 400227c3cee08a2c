"""The special tokens that join a reranker's query and document."""

from collections.abc import Iterator

from endmark.checks.findings import EXPORT, SERVE_WITH_SOURCE, Problem, Rule
from endmark.checks.model import ResolvedModel
from endmark.checks.rerank import needed_prompt
from endmark.contract.compare import Comparison
from endmark.contract.values import NOT_APPLICABLE, AspectValue, Edit, Evidence, Known, Origin
from endmark.formats.gguf import keys

PAIR_LAYOUT = Rule("""pair-layout: A reranker's query and document are joined with the wrong special tokens.
    BERT needs `CLS A SEP B SEP`, and RoBERTa `BOS A EOS EOS B EOS`. The repair changes the fewest flags and ids that
    give the layout. Build b5649 of llama.cpp has one fixed layout, which no key changes.""")


def needed(model: ResolvedModel) -> dict[str, object]:
    return {"pair": NOT_APPLICABLE if needed_prompt(model).value else _needed_pair(model)}


def _needed_pair(model: ResolvedModel) -> AspectValue:
    vocabulary, matched, is_overridden = model.vocabulary, model.matched_source, model.is_overridden(keys.ADD_SEP)
    if not is_overridden and matched and (stated := (added := matched.source.added_tokens).pair):
        items = [item if isinstance(item, str) else matched.token(item) for item in stated]
        if len(pair := tuple(item for item in items if item is not None)) == len(items):
            return Known(pair, (Evidence(added.file, added.key, f"pairs as {vocabulary.describe_pair(pair)}"),))
    if not is_overridden and model.family and model.family.pair:
        items = ["A" if t == "A" else "B" if t == "B" else vocabulary.find(t) for t in model.family.pair]
        pair = tuple(item for item in items if item is not None)
        return Known(pair, (model.family_evidence(f"pairs as {vocabulary.describe_pair(pair)}"),))
    if model.kind != "reranker":
        return NOT_APPLICABLE
    if model.llama_vocab is None or model.stated.text(keys.RERANK_PROMPT):
        return model.unverified()
    by_keys = model.llama_vocab.pair
    known = Known(by_keys, (model.key_evidence(keys.ADD_SEP, f"gives {vocabulary.describe_pair(by_keys)}"),))
    return known if is_overridden else model.unverified(known)


def explain(model: ResolvedModel, comparison: Comparison) -> Iterator[Problem]:
    for difference in comparison.of("pair"):
        built = model.vocabulary.describe_pair(difference.applied)
        evidence = f"{difference.because}, but {comparison.engine} builds {built}"
        advice = EXPORT if comparison.applied.origin is Origin.HF_FILES else SERVE_WITH_SOURCE
        yield Problem(PAIR_LAYOUT, "scores will be wrong", evidence, advice, edit=Edit("pair", difference.needed))
