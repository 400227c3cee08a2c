"""Chooses how an embedder or reranker is served, before the engine starts, or says why it cannot be."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath

from endmark.advice import Advice, Command
from endmark.backends.engine import Engine, RerankRoute
from endmark.backends.retrieval import AnswerTokens, Layer, RerankHead
from endmark.checks.model import ResolvedModel
from endmark.checks.rerank import has_working_pooler_head, needs_segment_ids
from endmark.contract.compare import Comparison
from endmark.contract.values import Known
from endmark.engines.registry import DEFAULT
from endmark.errors import SourceError, UsageError, WrongResults
from endmark.formats.gguf import keys
from endmark.formats.gguf.key_patches import set_pooling
from endmark.formats.hf.input_template import MessageTemplate
from endmark.formats.hf.serving_settings import Settings, read_settings
from endmark.locate.loader import LocatedModel
from endmark.models.retrievers import ASSUMED_SETTINGS, find_task_prompts
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.inputs import InputEncoder
from endmark.serve.retrieve.layouts import ROLES, ChatTemplateLayout, Layout, PairLayout, PromptLayout
from endmark.serve.retrieve.reranking import EngineRouteReranker, Reranker, TokenIdReranker
from endmark.serve.retrieve.weights import heads, layers
from endmark.text import excerpt

_log = logging.getLogger("endmark")


@dataclass(frozen=True)
class RetrieverSetup:
    pooling: str | None
    """The pooling to start the engine with, or None to start it for generation."""
    build: Callable[[InputEncoder], Embedder | Reranker]
    has_segment_ids: bool = False

    @property
    def needs_only_vectors(self) -> bool:
        """False where the engine must generate, or rerank by its own route."""
        return self.pooling not in (None, "rank")


def retriever_setup(model: LocatedModel, resolved: ResolvedModel, is_upstream: bool) -> RetrieverSetup:
    settings = _honoured_settings(resolved)
    if resolved.kind == "embedding":
        setup = _embedder_setup(model, resolved, settings)
    else:
        setup = _RerankerChoice(model, resolved, settings, is_upstream).setup()

    def build(inputs: InputEncoder) -> Embedder | Reranker:
        for found in inputs.served.differences.of("pooling.attention"):
            cause = Advice(
                f"{found.because}, but the engine uses causal instead of bidirectional attention; ",
                Command("fix", "--source"),
                " repairs that",
            )
            raise WrongResults("vectors" if resolved.kind == "embedding" else "scores", cause)
        return setup.build(inputs)

    return replace(setup, build=build)


def _honoured_settings(resolved: ResolvedModel) -> Settings | None:
    if resolved.source is None or resolved.source_is_base_model:
        return None
    settings = read_settings(resolved.source)
    if setting := next(settings.unsupported(ASSUMED_SETTINGS.get(resolved.source.model_type, {})), None):
        raise SourceError(f"{resolved.source.name}: {setting} changes the result, and is not supported")
    return settings


def _template(settings: Settings | None) -> MessageTemplate | None:
    return MessageTemplate(settings) if settings and settings.applies_chat_template else None


def _pools_wrongly(differences: Comparison) -> bool:
    return bool(differences.of("pooling") or differences.of("pooling.prompt"))


def _embedder_setup(model: LocatedModel, resolved: ResolvedModel, settings: Settings | None) -> RetrieverSetup:
    wanted = resolved.needed.pooling
    if wanted is None:
        advice = "its source names none either; pass" if resolved.source else "pass --source, or"
        raise UsageError(f"this embedder's pooling is unknown; {advice} --set pooling=mean, cls or last")
    # Whatever still differs once the engine is given the right pooling must be done by the server.
    told = [set_pooling(resolved.metadata, wanted)] if wanted in keys.POOLING_NAMES else []
    left = resolved.compared_with(DEFAULT, told)
    lacking = next(iter(left.of("pooling.dense")), None)
    if lacking and lacking.applied:
        cause = Advice("this file has only some of the dense layers; ", Command("fix", "--source"), " adds the rest")
        raise WrongResults("vectors", cause)
    relative = resolved.relative
    if relative and sum(module.dense is not None for module in relative.modules) > left.applied.dense_layers:
        why = "the source has dense layers that this file lacks, and is only a relative of it; name its own source"
        raise WrongResults("vectors", f"{why}, or pass --force to use this one's layers")
    if resolved.source and resolved.source.modules:
        after, normalizes = layers.after_pooling(resolved.source, skip_dense=not lacking)
    elif lacking:
        raise WrongResults("vectors", "this file lacks the model's dense layers, which --source supplies")
    else:
        after, normalizes = [], True
    template, names = _template(settings), [*(resolved.source.model_names[:1] if resolved.source else ()), model.name]
    # A chat template has its own way of marking queries and documents, so no task prompt is added.
    family = None if template else find_task_prompts(resolved.metadata.names, (PurePath(name).name for name in names))

    def build(inputs: InputEncoder) -> Embedder:
        backend = inputs.served.backend
        if backend.info.pools and backend.is_upstream:
            # An upstream does not report its pooling. If the GGUF should give it and has no key for it, then the
            # operator has chosen it with --pooling, and we assume that the choice is right.
            applied = backend.info.applied
            chosen_by_operator = applied["pooling"] == Known(None)
            if _pools_wrongly(left if chosen_by_operator else inputs.served.differences):
                raise UsageError(f"--upstream may not be using {wanted} pooling; start it with --pooling none")
            _log.warning("--upstream does not report its pooling; it must use %s pooling, or --pooling none", wanted)
        if not backend.info.can_skip_normalization and (after or not normalizes):
            raise WrongResults(
                "vectors", "--upstream normalizes them, but the source does not; start it with --pooling none"
            )
        own = backend.layers_left_to_apply(after)
        embedder = Embedder(inputs=inputs, layers=own, normalizes=normalizes, family=family, template=template)
        _ = embedder.frames  # Reject an unsupported chat template now, at startup.
        return embedder

    return RetrieverSetup("none" if _pools_wrongly(left) else wanted, build)


class _RerankerChoice:
    """Prefers token ids with the head applied by the server, and falls back on the engine's own rerank route."""

    def __init__(
        self, model: LocatedModel, resolved: ResolvedModel, settings: Settings | None, is_upstream: bool
    ) -> None:
        self._model, self._resolved, self._settings, self._is_upstream = model, resolved, settings, is_upstream
        self._scored = settings.scored_tokens if settings else ()
        self._head_settings = heads.normed_head_settings(resolved, settings)
        if outside := [token for token in self._scored if token not in resolved.vocabulary]:
            raise SourceError(f"the source's LogitScore module names the id {outside[0]}, which the model lacks")

    def setup(self) -> RetrieverSetup:
        resolved, tensors = self._resolved, self._resolved.metadata.tensors
        if not (resolved.needed.prompt or self._scored) and (labels := _label_count(resolved)) > 1:
            raise UsageError(f"this model's head has {labels} labels, and it is unknown which one means relevant")
        layout, answers, activation = self._layout(), self._scored or resolved.needed.answers or (), self._activation()

        def by_answers(inputs: InputEncoder) -> Reranker:
            if not inputs.served.backend.scores_answer_tokens:
                return self._by_engine(layout, inputs)
            return TokenIdReranker(inputs=inputs, activation=activation, layout=layout, head=AnswerTokens(*answers))

        can_generate = keys.CLASSIFIER not in tensors or keys.OUTPUT in tensors
        if len(answers) == 2 and can_generate and (self._is_upstream or not self._scored):
            return RetrieverSetup(None, by_answers)
        head = None if self._is_upstream else self._head()
        if head is None:
            return RetrieverSetup("rank", partial(self._by_engine, layout))
        has_segment_ids = bool(
            isinstance(layout, PairLayout)
            and self._settings
            and self._settings.sends_token_type_ids
            and needs_segment_ids(resolved)
        )
        layout = PairLayout(has_segment_ids=True) if has_segment_ids else layout
        reranker = partial(TokenIdReranker, activation=activation, layout=layout, head=head)
        pooling = head.pooling if head.pooling in keys.POOLING_NAMES else "none"
        return RetrieverSetup(pooling, lambda inputs: reranker(inputs=inputs), has_segment_ids)

    def _layout(self) -> Layout:
        if self._settings and (template := _template(self._settings)):
            return ChatTemplateLayout.of(template, self._settings.source.prompts.default_text)
        return PromptLayout(prompt) if (prompt := self._resolved.needed.prompt) else PairLayout()

    def _activation(self) -> Layer:
        source, needed = self._resolved.source, self._resolved.needed
        if source and (self._scored or not needed.prompt):
            return layers.score_activation(source)
        return layers.sigmoid if needed.answers else layers.identity

    def _head(self) -> RerankHead | None:
        model, resolved, settings = self._model, self._resolved, self._settings
        if settings and self._scored:
            return heads.logit_head(model, resolved, settings, self._scored)
        if resolved.needed.prompt:
            return heads.yes_no_head(model) if resolved.needed.answers else None
        if not resolved.needed.pair:
            return None
        if settings and (head := heads.source_head(settings)):
            return head
        return (
            heads.file_head(model, resolved, self._head_settings)
            if self._head_settings or has_working_pooler_head(resolved)
            else None
        )

    def _by_engine(self, layout: Layout, inputs: InputEncoder) -> Reranker:
        resolved, engine = self._resolved, inputs.served.engine
        route = engine.rerank_route(resolved)
        if unmet := self._unmet_requirement(layout, route):
            advice = "leave out --upstream" if engine.is_upstream else "--source needs the model's safetensors"
            raise WrongResults("scores", f"the engine's own rerank route may not {unmet}; {advice}")
        if route.errors and resolved.source_is_relative:
            cause = "this file needs its own source's head, and the source is only a relative of it; name that source"
            raise WrongResults("scores", f"{cause}, or pass --force to use this one's head")
        _refuse_wrong_scores(route, engine)
        activation = layers.identity if route.output == "final score" else self._activation()
        return EngineRouteReranker(inputs=inputs, activation=activation, route=route)

    def _unmet_requirement(self, layout: Layout, route: RerankRoute) -> str | None:
        """Names a requirement of the source that the engine's route may not meet, and that no rule checks."""
        needed = self._resolved.needed
        if self._scored and self._scored != needed.answers:
            return f"score by the logit of {self._resolved.vocabulary.describe_all(self._scored)}"
        if (
            isinstance(layout, ChatTemplateLayout)
            and layout.usual.filled({r: f"{{{r}}}" for r in ROLES}) != needed.prompt
        ):
            return "wrap a pair in the source's chat template"
        if (head := self._head_settings) and route.fixed_head and head != route.fixed_head:
            return f"use {head.pooling} pooling and apply {excerpt(head.activation)} in the head"
        return None


def _label_count(resolved: ResolvedModel) -> int:
    if head := resolved.metadata.tensors.get(keys.CLASSIFIER):
        return math.prod(head.shape[1:])
    dense = [module.dense for module in (resolved.source.modules if resolved.source else ()) if module.dense]
    return dense[-1].outputs if dense else 1


def _refuse_wrong_scores(route: RerankRoute, engine: Engine) -> None:
    if not route.errors:
        return
    if all(error.fixable for error in route.errors):
        advice = Advice(Command("fix"), " repairs the file")
    elif engine.is_upstream:
        advice = Advice(
            "the fix needs --source and a copy of the model, which an upstream cannot load, so leave out --upstream"
        )
    else:
        advice = Advice("--source with the original model, safetensors included, supplies what is missing")
    cause = Advice(*(f"{error.evidence}; " for error in route.errors), advice)
    raise WrongResults("scores", cause)
