"""Runs a file as it is in a real engine."""

from dataclasses import replace

from endmark.backends.client import EngineError
from endmark.backends.connect import chosen_backend, connect
from endmark.backends.settings import EngineOptions, Launch
from endmark.checks.diagnose import diagnose
from endmark.checks.model import ResolvedModel
from endmark.contract.compare import Differences, compare
from endmark.contract.values import AppliedContract
from endmark.errors import EngineFailed
from endmark.locate.loader import LocatedModel, local_path
from endmark.proof.answers import answers_end, stop_set
from endmark.proof.chats import compare_chats, template_works
from endmark.proof.hard_texts import compare_ids, known_limit
from endmark.proof.outcome import Outcome, judged
from endmark.proof.retrieval import Retrieval
from endmark.proof.tokens import reference_tokenizer
from endmark.serve.launching import for_vectors, trained_context

_CONTEXT = 2048


async def verify(model: LocatedModel, options: EngineOptions) -> list[Outcome]:
    resolved, launch = ResolvedModel(model.loaded), None
    if chosen_backend(options):
        options = replace(options, context=options.context or min(_CONTEXT, trained_context(resolved)))
        path, pooling = (
            local_path(model),
            "rank" if resolved.kind == "reranker" else resolved.metadata.pooling or "none",
        )
        launch = Launch(model=path, context=options.context, slots=1)
        launch = launch if resolved.generates else for_vectors(resolved, path, options, pooling, ())
    retrieval = None if resolved.generates else Retrieval(model, resolved, options)
    outcomes: list[Outcome] = []
    try:
        async with connect(resolved, options, launch) as engine:
            outcomes.append(Outcome("loads", "pass", f"in {engine.survey.name}"))
            if engine.reads_source:
                return [
                    *outcomes,
                    Outcome("all", "skip", "the engine does not read the GGUF's keys; use `probe`"),
                ]
            differences = compare(resolved.needed, applied := engine.survey.applied)
            outcomes += [] if resolved.kind == "reranker" else [_wrapping(resolved, applied, differences)]
            diagnosis = diagnose(resolved, [engine.survey.profile])
            reference = None if resolved.doubts_source_tokenizer else reference_tokenizer(resolved)
            limit = known_limit(diagnosis)
            outcomes += await compare_ids(resolved, engine, reference, limit)
            if retrieval:
                await retrieval.run_as_it_is(engine)
            else:
                outcomes.append(Outcome("stop-set", *stop_set(resolved, differences)))
                outcomes += [*template_works(diagnosis), *await compare_chats(resolved, engine, reference, limit)]
                outcomes.append(Outcome("answers-end", *await answers_end(resolved, engine, outcomes)))
        outcomes += await retrieval.compare() if retrieval else ()
    except (EngineFailed, EngineError) as error:
        outcomes.append(Outcome("runs" if outcomes else "loads", "fail", str(error)))
    return outcomes


def _wrapping(resolved: ResolvedModel, applied: AppliedContract, differences: Differences) -> Outcome:
    holds, describe = not (differences.of("prefix") or differences.of("suffix")), resolved.vocabulary.describe_all
    detail = f"the engine adds {describe(applied.prefix)} before an input and {describe(applied.suffix)} after it"
    needed = f"; the contract has {describe(resolved.needed.prefix)} and {describe(resolved.needed.suffix)}"
    return judged("wrapping", holds, detail if holds else detail + needed)
