"""`verify`: runs a file unchanged in a real engine, and collects the outcome of each check."""

from dataclasses import replace

from endmark.backends.connect import chosen_backend, connect
from endmark.backends.engine import Engine
from endmark.backends.errors import EngineError
from endmark.backends.hf_tokenizer import HfTokenizer
from endmark.backends.launching import for_vectors, trained_context
from endmark.backends.settings import EngineOptions, LaunchConfig
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import as_chat_model, resolve
from endmark.contract.compare import Comparison, compare
from endmark.contract.values import AppliedContract
from endmark.errors import EngineFailed
from endmark.locate.loader import LocatedModel, local_path
from endmark.proof.chats import ChatEngine, compare_chats, template_works
from endmark.proof.end_token import EndToken, table_of_gguf
from endmark.proof.logprobs import compare_logprobs, with_cause
from endmark.proof.next_tokens import NextTokens
from endmark.proof.outcome import Outcome, pass_or_fail
from endmark.proof.reference import single_file
from endmark.proof.retrieval import RetrievalComparison
from endmark.proof.stopping import answers_end, asking, stop_set
from endmark.proof.token_ids import compare_ids, known_limitation
from endmark.proof.tokens import reference_tokenizer, why_no_reference
from endmark.repair.diagnosis import diagnose

_CONTEXT = 2048


async def verify(model: LocatedModel, options: EngineOptions, max_tokens: int | None = None) -> list[Outcome]:
    resolved, launch = as_chat_model(resolve(model.loaded)), None
    if chosen_backend(options):
        options = replace(options, context=options.context or min(_CONTEXT, trained_context(resolved)))
        path, pooling = (
            local_path(model),
            "rank" if resolved.kind == "reranker" else resolved.metadata.pooling or "none",
        )
        launch = LaunchConfig(model=path, context=options.context, slots=1)
        launch = launch if resolved.generates else for_vectors(resolved, path, options, pooling, ())
    retrieval = None if resolved.generates else RetrievalComparison(model, resolved, options)
    outcomes: list[Outcome] = []
    try:
        async with connect(resolved, options, launch) as engine:
            outcomes.append(Outcome("loads", "pass", f"in {engine.info.name}"))
            if reason := engine.why_unsupported("verify"):
                return [*outcomes, Outcome("all", "skip", reason)]
            differences = compare(resolved.needed, applied := engine.info.applied)
            outcomes += (
                [] if resolved.kind == "reranker" else [_check_added_special_tokens(resolved, applied, differences)]
            )
            diagnosis = diagnose(resolved, [engine.info.profile])
            reference = None if resolved.distrusts_source_tokenizer else reference_tokenizer(resolved)
            limitation = known_limitation(diagnosis)
            outcomes += await compare_ids(resolved, engine, reference, limitation)
            if retrieval:
                await retrieval.run_unmodified(engine)
            else:
                outcomes.append(Outcome("stop-set", *stop_set(resolved, differences)))
                differing = [each.chat for each in resolved.compared_with(engine.info.profile).of("template")]
                chats = await compare_chats(resolved, ChatEngine(engine.chat_ids, differing), reference, limitation)
                outcomes += [*template_works(diagnosis), *chats]
                logprobs = await _logprobs(model, resolved, engine, reference, options.context)
                outcomes += [with_cause(each, diagnosis) for each in logprobs]
                end_token = EndToken(resolved, table_of_gguf(model))
                outcomes += await answers_end(resolved, asking(engine), end_token, outcomes, max_tokens)
        outcomes += await retrieval.compare() if retrieval else ()
    except (EngineFailed, EngineError) as error:
        outcomes.append(Outcome("runs" if outcomes else "loads", "fail", error.message))
    return outcomes


async def _logprobs(
    model: LocatedModel, resolved: ResolvedModel, engine: Engine, reference: HfTokenizer | None, context: int | None
) -> list[Outcome]:
    if resolved.source is None:
        return []
    if reference is None:
        return [Outcome("logprobs", "skip", why_no_reference(resolved))]
    server, file = NextTokens(engine.client, engine.info.model, resolved, reference), single_file(model)
    context = min(engine.info.context, context or engine.info.context)  # The engine rounds a small one up.
    return [await compare_logprobs(resolved, server, file, context, resolved.metadata.is_quantized)]


def _check_added_special_tokens(resolved: ResolvedModel, applied: AppliedContract, differences: Comparison) -> Outcome:
    holds, describe = not (differences.of("prefix") or differences.of("suffix")), resolved.vocabulary.describe_all
    detail = f"the engine adds {describe(applied.prefix)} before an input and {describe(applied.suffix)} after it"
    needed = f"; the model needs {describe(resolved.needed.prefix)} and {describe(resolved.needed.suffix)}"
    return pass_or_fail("wrapping", holds, detail if holds else detail + needed)
