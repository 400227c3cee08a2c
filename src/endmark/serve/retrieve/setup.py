"""Chooses how an embedder or reranker is served, before the engine starts, or says why it cannot be."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath

from endmark.backends.engine import Engine
from endmark.checks.diagnose import diagnose
from endmark.checks.model import ResolvedModel
from endmark.checks.rerank import SPOILING, has_sound_pooler_head, needs_segments
from endmark.contract.compare import Differences
from endmark.engines.llama_cpp.builds import NEWEST
from endmark.engines.registry import DEFAULT
from endmark.errors import SourceError, UsageError, WrongResults
from endmark.formats.gguf import keys
from endmark.formats.gguf.edits import set_pooling
from endmark.formats.hf.messages import MessageTemplate
from endmark.formats.hf.settings import Settings, read_settings
from endmark.locate.loader import LocatedModel
from endmark.models.retrievers import ASSUMED_SETTINGS, find_task_prompts
from endmark.serve.retrieve.embedding import Embedder
from endmark.serve.retrieve.inputs import Inputs
from endmark.serve.retrieve.layouts import ROLES, AsPair, InPrompt, InTemplate, Layout
from endmark.serve.retrieve.reranking import ByEngine, Reranker, WithOwnHead, YesNo
from endmark.serve.retrieve.weights import heads, layers
from endmark.serve.retrieve.weights.layers import Layer
from endmark.serve.retrieve.weights.segments import segmented_copy
from endmark.text import excerpt

_log = logging.getLogger("endmark")


@dataclass(frozen=True)
class Setup:
    pooling: str | None
    """What the engine must be started with; None to generate."""
    build: Callable[[Inputs], Embedder | Reranker]
    copy: Path | None = None
    """A file to run in place of the model's."""


def retriever_setup(model: LocatedModel, resolved: ResolvedModel, is_upstream: bool) -> Setup:
    settings = _honoured_settings(resolved)
    if resolved.kind == "embedding":
        setup = _embedder_setup(model, resolved, settings)
    else:
        setup = _RerankerChoice(model, resolved, settings, is_upstream).setup()

    def build(inputs: Inputs) -> Embedder | Reranker:
        for found in inputs.served.differences.of("pooling.attention"):
            cause = f"{found.because}, but the engine lets a token look back only; `endmark fix --source` repairs that"
            raise WrongResults("vectors" if resolved.kind == "embedding" else "scores", cause)
        return setup.build(inputs)

    return replace(setup, build=build)


def _honoured_settings(resolved: ResolvedModel) -> Settings | None:
    if resolved.source is None or resolved.source_is_a_parent:
        return None
    settings = read_settings(resolved.source)
    if setting := next(settings.unhonoured(ASSUMED_SETTINGS.get(resolved.source.model_type, {})), None):
        raise SourceError(f"{resolved.source.name}: {setting} changes the result, and is not supported")
    return settings


def _template(settings: Settings | None) -> MessageTemplate | None:
    return MessageTemplate(settings) if settings and settings.wraps_in_template else None


def _pools_wrongly(differences: Differences) -> bool:
    return bool(differences.of("pooling") or differences.of("pooling.prompt"))


def _embedder_setup(model: LocatedModel, resolved: ResolvedModel, settings: Settings | None) -> Setup:
    wanted = resolved.needed.pooling
    if wanted is None:
        raise UsageError("nothing says how this embedder pools; pass --source, or --set pooling=mean, cls or last")
    # What is left once the engine has been told the pooling is ours to do.
    told = [set_pooling(resolved.metadata, wanted)] if wanted in keys.POOLING_NAMES else []
    left = resolved.differences(DEFAULT, told)
    lacking = next(iter(left.of("pooling.dense")), None)
    if lacking and lacking.applied:
        raise WrongResults(
            "vectors", "this file has only some of the dense layers; `endmark fix --source` adds the rest"
        )
    if resolved.source and resolved.source.modules:
        after, normalizes = layers.after_pooling(resolved.source, skip_dense=not lacking)
    elif lacking:
        raise WrongResults("vectors", "this file lacks the model's dense layers, which --source supplies")
    else:
        after, normalizes = [], True
    template, names = _template(settings), [*(resolved.source.model_names[:1] if resolved.source else ()), model.name]
    # A template says itself what a text is for.
    family = None if template else find_task_prompts(resolved.metadata.names, (PurePath(name).name for name in names))

    def build(inputs: Inputs) -> Embedder:
        engine = inputs.served.engine
        if engine.survey.pools and not engine.launch:
            # It does not say how it pools. Without a key in the file, its operator has chosen with --pooling.
            is_stated = engine.reads_source or engine.survey.applied.pooling
            if _pools_wrongly(inputs.served.differences if is_stated else left):
                raise UsageError(f"--upstream may not pool by {wanted}; start it with --pooling none")
            _log.warning("--upstream does not say how it pools; it must be by %s, or with --pooling none", wanted)
        if not engine.survey.keeps_lengths and (after or not normalizes):
            raise WrongResults(
                "vectors", "--upstream normalizes them where the source does not; give it --pooling none"
            )
        own = [] if engine.reads_source else after
        embedder = Embedder(inputs=inputs, layers=own, normalizes=normalizes, family=family, template=template)
        _ = embedder.frames  # A template that cannot be followed is refused now.
        return embedder

    return Setup("none" if _pools_wrongly(left) else wanted, build)


class _RerankerChoice:
    """By ids with the head applied here wherever that can be done, and otherwise by the engine's own route."""

    def __init__(
        self, model: LocatedModel, resolved: ResolvedModel, settings: Settings | None, is_upstream: bool
    ) -> None:
        self._model, self._case, self._settings, self._is_upstream = model, resolved, settings, is_upstream
        self._scored = settings.scored_tokens if settings else ()
        self._form = heads.normed_form(resolved, settings)
        if outside := [token for token in self._scored if token not in resolved.vocabulary]:
            raise SourceError(f"the source's LogitScore module names the id {outside[0]}, which the model lacks")

    def setup(self) -> Setup:
        resolved, tensors = self._case, self._case.metadata.tensors
        if not (resolved.needed.prompt or self._scored) and (labels := _label_count(resolved)) > 1:
            raise UsageError(f"this model's head gives {labels} labels, and nothing says which one means relevant")
        layout, answers, activation = self._layout(), self._scored or resolved.needed.answers or (), self._activation()

        def by_answers(inputs: Inputs) -> Reranker:
            if not inputs.served.engine.has_native_routes:
                return self._by_engine(layout, inputs)
            return YesNo(inputs=inputs, activation=activation, layout=layout, answers=answers)

        can_generate = "cls.output.weight" not in tensors or "output.weight" in tensors
        if len(answers) == 2 and can_generate and (self._is_upstream or not self._scored):
            return Setup(None, by_answers)
        head = None if self._is_upstream else self._head()
        if head is None:
            return Setup("rank", partial(self._by_engine, layout))
        copy = None
        if isinstance(layout, AsPair) and self._settings and self._settings.sends_segments and needs_segments(resolved):
            layout, copy = AsPair(second_segment=len(resolved.vocabulary)), segmented_copy(self._model)
        reranker = partial(WithOwnHead, activation=activation, layout=layout, pooling=head.pooling, head=head.layers)
        pooling = head.pooling if head.pooling in keys.POOLING_NAMES else "none"
        return Setup(pooling, lambda inputs: reranker(inputs=inputs), copy)

    def _layout(self) -> Layout:
        if self._settings and (template := _template(self._settings)):
            return InTemplate.of(template, self._settings.source.prompts.default_text)
        return InPrompt(prompt) if (prompt := self._case.needed.prompt) else AsPair()

    def _activation(self) -> Layer:
        source, needed = self._case.source, self._case.needed
        if source and (self._scored or not needed.prompt):
            return layers.score_activation(source)
        return layers.sigmoid if needed.answers else layers.identity

    def _head(self) -> heads.Head | None:
        model, resolved, settings = self._model, self._case, self._settings
        if settings and self._scored:
            return heads.logit_head(model, resolved, settings, self._scored)
        if resolved.needed.prompt:
            return heads.yes_no_head(model) if resolved.needed.answers else None
        if not resolved.needed.pair:
            return None
        if settings and (head := heads.source_head(settings)):
            return head
        return heads.file_head(model, resolved, self._form) if self._form or has_sound_pooler_head(resolved) else None

    def _by_engine(self, layout: Layout, inputs: Inputs) -> Reranker:
        resolved, engine = self._case, inputs.served.engine
        if unmet := self._beyond_the_engine(layout, engine):
            cure = "--source needs the model's safetensors" if engine.launch else "leave out --upstream"
            raise WrongResults("scores", f"the engine's own route may not {unmet}; {cure}")
        if engine.reads_source:
            return ByEngine(inputs=inputs, activation=layers.identity)
        _refuse_wrong_scores(resolved, engine)
        gives_chances = resolved.metadata.architecture in NEWEST.yes_no_heads and bool(resolved.needed.answers)
        activation = self._activation() if gives_chances or not resolved.needed.prompt else layers.identity
        return ByEngine(inputs=inputs, activation=activation, gives_chances=gives_chances)

    def _beyond_the_engine(self, layout: Layout, engine: Engine) -> str | None:
        """What the source asks for and the contract has no field for."""
        needed = self._case.needed
        if self._scored and self._scored != needed.answers:
            return f"score by the logit of {self._case.vocabulary.describe_all(self._scored)}"
        if isinstance(layout, InTemplate) and layout.usual.filled({r: f"{{{r}}}" for r in ROLES}) != needed.prompt:
            return "wrap a pair in the source's chat template"
        if self._form and self._form != heads.Form() and not engine.reads_source:
            return f"pool by {self._form.pooling} and apply {excerpt(self._form.activation)} in the head"
        return None


def _label_count(resolved: ResolvedModel) -> int:
    if head := resolved.metadata.tensors.get("cls.output.weight"):
        return math.prod(head.shape[1:])
    dense = [module.dense for module in (resolved.source.modules if resolved.source else ()) if module.dense]
    return dense[-1].outputs if dense else 1


def _refuse_wrong_scores(resolved: ResolvedModel, engine: Engine) -> None:
    errors = diagnose(resolved.edited(engine.launch.overrides if engine.launch else ()), [engine.survey.profile]).errors
    faults = [error for error in errors if any(error.rule == rule.id for rule in SPOILING)]
    if not faults:
        return
    if all(fault.fixable for fault in faults):
        cure = "`endmark fix` repairs the file"
    elif not engine.launch:
        cure = "the cure needs --source and a copy of the model, which an upstream cannot load, so leave out --upstream"
    else:
        cure = "--source with the original model, safetensors included, supplies what is missing"
    raise WrongResults("scores", f"{'; '.join(fault.evidence for fault in faults)}; {cure}")
