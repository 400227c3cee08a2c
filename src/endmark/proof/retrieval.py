"""`verify`'s checks of an embedder or reranker: compares its results with those for the right token ids, and with the
source's.
"""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from endmark.advice import Advice, Command
from endmark.backends.engine import Engine
from endmark.backends.errors import EngineError
from endmark.backends.retrieval import Array
from endmark.backends.settings import EngineOptions
from endmark.checks.model import ResolvedModel
from endmark.errors import SourceError, UsageError, WrongResults
from endmark.formats.hf.files import Folder
from endmark.locate.loader import LocatedModel
from endmark.proof.outcome import Outcome, pass_or_fail
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.requests import Embedding, Rerank, TruncationOptions
from endmark.serve.retrieve.reranking import EngineRouteReranker, Reranker
from endmark.serve.retrieve.weights.layers import normalized, score_activation
from endmark.serve.served_model import Policy
from endmark.serve.session import Session, open_session
from endmark.text import excerpt

_Results = dict[str, Array]
_QUERY = "How do bees tell each other where food is?"
_START, _END = "The harvest was late, and the mill stood idle. ", "Rockets burn fuel to reach orbit. "
_USUAL_LENGTH = 256
_INPUTS = {
    "": (
        "Honey bees perform a waggle dance to show others the way to flowers.",
        "The committee postponed its decision until the spring.",
        "Hello",
    ),
    "-other-scripts": (
        "꿀벌은 춤을 추어 꽃이 있는 곳을 알립니다.",
        "मधुमक्खियाँ नाचकर फूलों का रास्ता बताती हैं।",
        "L'e\u0301te\u0301 dernier, le comite\u0301 a reporte\u0301 sa de\u0301cision.",
    ),
}
_LONG = "-long-input"
_SERVE_FIXES_IT = Advice("; these checks pass with ", Command("serve", "--source"))
# For embeddings this is 1 - cosine, and for rerankers the difference between two scores.
_TOLERANCES = {"embedding": 0.001, "reranker": 0.05}
# A larger difference is not attributed to quantization.
_WORST_QUANTIZATION = {"embedding": 0.1, "reranker": 1.0}


class RetrievalComparison:
    def __init__(self, model: LocatedModel, resolved: ResolvedModel, options: EngineOptions) -> None:
        self._model = model
        self._resolved = resolved
        self._options = replace(options, needs_llama_cpp=True)
        self._name = "vectors" if resolved.kind == "embedding" else "scores"
        self._inputs: dict[str, tuple[str, ...]] = dict(_INPUTS)
        self._plain: dict[str, Array | str] = {}
        """The unmodified engine's result for each text, or its error message."""

    @property
    def _texts(self) -> list[str]:
        return [text for texts in self._inputs.values() for text in texts]

    async def _long_text(self, engine: Engine) -> str:
        """Returns a text that fills the source's maximum length, and continues on another topic as far as the context
        allows.
        """
        context = min(engine.info.context, self._options.context or engine.info.context)
        source, budget = self._resolved.source, max(context // 2, context - len(_QUERY))
        length = (source and source.encoding.max_length) or _USUAL_LENGTH
        length = length if length < budget else min(_USUAL_LENGTH, budget // 2)
        start, end = (len(ids) // 8 for ids in await engine.tokenize([_START * 8, _END * 8], False))
        return _START * (length // (start + 1)) + _END * ((min(budget, length + length // 2) - length) // (end + 1) + 2)

    async def run_unmodified(self, engine: Engine) -> None:
        source, prompt = self._resolved.source, self._resolved.needed.prompt
        self._inputs[_LONG] = (await self._long_text(engine),)
        for text in self._texts:
            try:
                if self._resolved.kind == "embedding":
                    self._plain[text] = (await engine.own_vectors([text]))[0]
                    continue
                (score,), _ = await engine.own_scores(_QUERY, [text])
                self._plain[text] = score_activation(source)(score) if source and not prompt else score
            except EngineError as error:
                self._plain[text] = str(error)

    async def compare(self) -> list[Outcome]:
        try:
            async with open_session(self._model, self._options, Policy(truncate=True)) as session:
                by_ids = await self._results(session, as_source=False)
                served = await self._results(session, as_source=True)
                takes_ids = not isinstance(session.service, EngineRouteReranker)
        except (UsageError, SourceError) as error:
            return [Outcome(self._name, "fail" if isinstance(error, WrongResults) else "skip", error.message)]
        outcomes = [
            self._judge(self._name, _INPUTS[""], by_ids, "the same weights given the right token ids")
            if takes_ids
            else Outcome(
                self._name, "skip", "only the engine's own rerank route can run this head, and it accepts no token ids"
            )
        ]
        if self._resolved.source is None:
            return [*outcomes, Outcome("reference", "skip", "pass --source to compare with the original model")]
        if self._resolved.source_is_relative:
            return [*outcomes, Outcome("reference", "skip", "the source is only a relative, so its results differ")]
        reference = self._from_sentence_transformers()
        peer, best = "sentence-transformers", served
        if isinstance(reference, str):
            outcomes.append(Outcome(peer, "skip", reference))
            peer, reference, best = "the same weights with the source's tokenizer and layers", served, {}
        for part, texts in self._inputs.items():
            outcome = self._judge(f"reference{part}", texts, reference, peer, best)
            is_fixed = outcome.status == "fail" and all(self._is_close(served[text], reference[text]) for text in texts)
            outcomes.append(outcome._replace(detail=Advice(outcome.detail, _SERVE_FIXES_IT)) if is_fixed else outcome)
        return outcomes

    async def _results(self, session: Session, as_source: bool) -> _Results:
        bare = replace(session.inputs, tokenizer=None, source=None)
        if isinstance(reranker := session.service, Reranker):
            reranker = reranker if as_source else replace(reranker, inputs=bare)
            scores, _ = await reranker.score(
                Rerank(query=_QUERY), self._texts, reranker.inputs.budget(TruncationOptions())
            )
            return dict(zip(self._texts, np.array(scores, dtype=np.float32)[:, None], strict=True))
        embedder = session.service
        assert isinstance(embedder, Embedder)
        if not as_source:
            embedder = replace(embedder, inputs=bare, layers=[])
        request = Embedding.model_validate({"input": self._texts})
        vectors, _ = await embedder.embed(request, embedder.inputs.budget(request))
        return dict(zip(self._texts, vectors, strict=True))

    def _from_sentence_transformers(self) -> _Results | str:
        """Returns the results of sentence-transformers, or the reason why there are none."""
        source = self._resolved.source
        assert source is not None
        if find_spec("sentence_transformers") is None:
            return "it is not installed; endmark's [reference] extra provides it"
        if self._resolved.needed.prompt or not (source.modules or self._resolved.kind == "reranker"):
            return "the source is not a sentence-transformers model"
        import sentence_transformers as library

        revision = None if isinstance(source.files, Folder) else getattr(source.files, "revision", None)
        options: dict[str, Any] = {"device": "cpu", "revision": revision}
        try:
            if self._resolved.kind == "embedding":
                results = library.SentenceTransformer(source.name, **options).encode(self._texts)
            else:
                results = library.CrossEncoder(source.name, **options).predict([(_QUERY, text) for text in self._texts])
        except Exception as error:  # It raises whatever transformers and torch do.
            return f"it cannot load the source: {excerpt(str(error), 200)}"
        return dict(zip(self._texts, np.asarray(results, dtype=np.float32).reshape(len(self._texts), -1), strict=True))

    def _error(self, result: Array, right: Array) -> float:
        if self._resolved.kind == "reranker":
            return abs(float(result[0] - right[0]))
        return 1 - float(np.prod(normalized(np.stack([result, right])), axis=0).sum())

    def _is_close(self, result: Array, right: Array) -> bool:
        return result.shape == right.shape and self._error(result, right) <= _TOLERANCES[self._resolved.kind]

    def _judge(
        self, name: str, texts: tuple[str, ...], right: _Results, peer: str, best: _Results | None = None
    ) -> Outcome:
        """`best` has the closest results that these weights can give, which distinguishes quantization error from a
        fault.
        """
        kind, errors = self._resolved.kind, {}
        for text in texts:
            if isinstance(result := self._plain[text], str):
                return Outcome(name, "skip" if _LONG in name else "fail", f"the engine refuses the input: {result}")
            if result.shape != right[text].shape:
                return Outcome(name, "fail", f"the engine gives {result.size} numbers, and {peer} {right[text].size}")
            errors[text] = self._error(result, right[text])
        is_quantized = self._resolved.metadata.is_quantized
        worst = max(errors, key=errors.__getitem__)
        unavoidable = max(self._error(best[text], right[text]) for text in texts) if best and is_quantized else 0
        holds = errors[worst] <= _TOLERANCES[kind] + min(unavoidable, _WORST_QUANTIZATION[kind])
        measure = f"cosine {1 - errors[worst]:.4f} to" if kind == "embedding" else f"error {errors[worst]:.4f} from"
        return pass_or_fail(name, holds, f'worst {measure} {peer}, for "{excerpt(worst, 50)}"')
