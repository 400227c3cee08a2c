"""Runs a file as it is in a real engine."""

from dataclasses import replace

from endmark.backends.client import EngineError
from endmark.backends.connect import chosen_backend, connect
from endmark.backends.settings import EngineOptions, Launch
from endmark.contract.compare import Differences, compare
from endmark.contract.terms import Applied
from endmark.errors import EngineFailed
from endmark.proof.answers import answers_end, stop_set
from endmark.proof.chats import compare_chats, template_works
from endmark.proof.hard_texts import compare_ids, known_limit
from endmark.proof.outcome import Outcome, judged
from endmark.proof.retrieval import Retrieval
from endmark.proof.tokens import reference_tokenizer
from endmark.read.models import Model, local_path
from endmark.resolve.case import Case
from endmark.rules.diagnose import diagnose
from endmark.serve.launching import for_vectors, trained_context

_CONTEXT = 2048


async def verify(model: Model, options: EngineOptions) -> list[Outcome]:
    case, launch = Case(model.reading), None
    if chosen_backend(options):
        options = replace(options, context=options.context or min(_CONTEXT, trained_context(case)))
        path, pooling = local_path(model), "rank" if case.kind == "reranker" else case.metadata.pooling or "none"
        launch = Launch(model=path, context=options.context, slots=1)
        launch = launch if case.generates else for_vectors(case, path, options, pooling, ())
    retrieval = None if case.generates else Retrieval(model, case, options)
    outcomes: list[Outcome] = []
    try:
        async with connect(case, options, launch) as engine:
            outcomes.append(Outcome("loads", "pass", f"in {engine.survey.name}"))
            if engine.reads_source:
                return [
                    *outcomes,
                    Outcome("all", "skip", "the engine does not read the GGUF's keys; use `probe`"),
                ]
            differences = compare(case.needed, applied := engine.survey.applied)
            outcomes += [] if case.kind == "reranker" else [_wrapping(case, applied, differences)]
            diagnosis = diagnose(case, [engine.survey.profile])
            reference = None if case.doubts_source_tokenizer else reference_tokenizer(case)
            limit = known_limit(diagnosis)
            outcomes += await compare_ids(case, engine, reference, limit)
            if retrieval:
                await retrieval.run_as_it_is(engine)
            else:
                outcomes.append(Outcome("stop-set", *stop_set(case, differences)))
                outcomes += [*template_works(diagnosis), *await compare_chats(case, engine, reference, limit)]
                outcomes.append(Outcome("answers-end", *await answers_end(case, engine, outcomes)))
        outcomes += await retrieval.compare() if retrieval else ()
    except (EngineFailed, EngineError) as error:
        outcomes.append(Outcome("runs" if outcomes else "loads", "fail", str(error)))
    return outcomes


def _wrapping(case: Case, applied: Applied, differences: Differences) -> Outcome:
    holds, describe = not (differences.of("prefix") or differences.of("suffix")), case.vocabulary.describe_all
    detail = f"the engine adds {describe(applied.prefix)} before an input and {describe(applied.suffix)} after it"
    needed = f"; the contract has {describe(case.needed.prefix)} and {describe(case.needed.suffix)}"
    return judged("wrapping", holds, detail if holds else detail + needed)
