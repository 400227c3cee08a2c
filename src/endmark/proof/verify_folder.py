"""`verify` for a Hugging Face folder or an adapter, which it runs in transformers."""

from endmark.advice import Advice, Command
from endmark.backends.transformers_model import TransformersModel
from endmark.checks.model import ResolvedModel
from endmark.checks.resolve import as_chat_model
from endmark.contract.tokenizer import PLAIN_TEXT
from endmark.errors import EngineFailed, SourceError
from endmark.proof.end_token import EndToken, WeightTable
from endmark.proof.outcome import Answer, Outcome, pass_or_fail
from endmark.proof.stopping import answers_end
from endmark.text import excerpt


async def verify_folder(model: ResolvedModel, threads: int | None, max_tokens: int | None) -> list[Outcome]:
    model, source = as_chat_model(model), model.source
    assert source is not None
    if source.adapter and model.base is None:
        raise SourceError(f"{source.name}: the adapter cannot run, because {model.why_base_unread}")
    # transformers would render it with no limit on time or memory.
    if model.own_rendering and model.own_rendering.broken:
        return [Outcome("template", "fail", f"the chat template is broken: {model.own_rendering.failure}")]
    outcomes: list[Outcome] = []
    try:
        runner = TransformersModel(source, model.base, threads)
        stops, of_stops = _stops(model, runner)
        outcomes += [Outcome("loads", "pass", f"in {runner.name}"), _text_survives(runner), of_stops]
        if model.kind != "chat":
            return [*outcomes, Outcome("answers-end", "skip", "the model has no chat template")]

        async def ask(question: str, limit: int) -> Answer:
            tokens = runner.generate(question, limit, stops)
            has_ended = bool(tokens) and tokens[-1] in stops
            return Answer(question, runner.tokenizer.decode(tokens[: len(tokens) - has_ended]), (*tokens,), has_ended)

        # A LoRA on the output table changes its rows only as they are applied.
        table = WeightTable("the output table", runner.output_rows, runner.read_output_rows)
        end_token = EndToken(model, None if source.adapter and source.adapter.adapts_head else table)
        outcomes += await answers_end(model, ask, end_token, outcomes, max_tokens)
    except EngineFailed as error:
        outcomes.append(Outcome("runs" if outcomes else "loads", "fail", error.message))
    return outcomes


def _text_survives(runner: TransformersModel) -> Outcome:
    decoded = runner.tokenizer.decode(runner.tokenizer.encode(PLAIN_TEXT, add_special_tokens=False))
    holds = decoded.strip().lower() == PLAIN_TEXT.lower()
    detail = (
        "a text comes back from its ids unchanged" if holds else f'"{PLAIN_TEXT}" comes back as "{excerpt(decoded)}"'
    )
    return pass_or_fail("ids", holds, detail)


def _stops(model: ResolvedModel, runner: TransformersModel) -> tuple[tuple[int, ...], Outcome]:
    """The ids to stop on, and whether those are the right ones."""
    describe, stops, end = model.vocabulary.describe_all, runner.stop_ids, model.turns.answer
    ends = end.sufficient if end else {*model.needed.stop}
    if not ends or not ends.isdisjoint(stops):
        return stops, Outcome("stop-set", "pass" if ends else "skip", f"generate() stops on {describe(stops)}")
    # An adapter has no say in the generation config, so whoever runs it passes its EOS.
    if model.source and model.source.adapter and not ends.isdisjoint(model.stops.declared):
        stops = tuple(sorted({*stops, *model.stops.declared}))
        detail = f"generate() stops on {describe(stops)} with eos_token_id={list(stops)}, which you must pass too"
        return stops, Outcome("stop-set", "pass", detail)
    cause = f"generate() does not stop on {describe(sorted(ends))}"
    is_untrained = model.untrained and model.untrained.is_certain
    return stops, Outcome(
        "stop-set", "fail", cause if is_untrained else Advice(f"{cause}; repair it: ", Command("fix"))
    )
