"""Repair a GGUF's header or a source folder, or print the edits that would."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from endmark.api.fixing import fix, fix_found
from endmark.api.report_text import skipped_lines, tally
from endmark.api.reports import Repair, left_alone, with_whole_commands
from endmark.checks.sources import source_not_checked
from endmark.cli import advice, options
from endmark.cli.engine_options import add_engine_options
from endmark.cli.output import print_failure, print_lines, progress_bar
from endmark.cli.report import terminal
from endmark.cli.verify import add_max_tokens, answer_lines, outcomes_of
from endmark.engines.registry import PROFILES, checked_engines
from endmark.errors import EndmarkError, InPlaceRefused, NotAModel, UsageError
from endmark.locate import ollama
from endmark.locate.fix_options import FixOptions
from endmark.locate.loader import Loader
from endmark.locate.location import Location
from endmark.locate.names import Failure, Found, find_all, name_of, source_among
from endmark.text import command_line, printable


def configure(parser: ArgumentParser) -> None:
    options.add_model(parser)
    options.add_engines(parser)
    options.add_template(parser)
    help_text = "take the tokenizer keys of this other file of the same model"
    parser.add_argument("--from", dest="other", metavar="OTHER", help=help_text)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-o", "--output", metavar="OUT", help="write the repaired file or folder here")
    where.add_argument("--in-place", action="store_true", help="repair the file, or a folder's files, with undo")
    parser.add_argument(
        "--force",
        action="store_true",
        help=f"overwrite OUT; accept --from with other weights or another general.name; {options.FORCE_HELP}",
    )
    parser.add_argument("--verify", action="store_true", help="run the model before and after, as verify does")
    add_max_tokens(parser)
    add_engine_options(parser, upstream=False)


def run(arguments: Namespace) -> int:
    is_folder = arguments.output is None and options.is_folder(arguments.model)
    everything = list(find_all(arguments.model, None)) if is_folder else []
    has_ggufs = any(isinstance(found, Location | tuple) for found in everything)
    if arguments.verify and (has_ggufs or not (arguments.output or arguments.in_place)):
        raise UsageError("--verify needs one model, and -o or --in-place")
    if has_ggufs:
        return _run_on_many(everything, arguments)
    before = outcomes_of(arguments.model, arguments) if arguments.verify else None
    with _advising_a_copy(arguments.model, arguments), progress_bar("Writing") as progress:
        repair = fix(
            arguments.model,
            output=arguments.output,
            in_place=arguments.in_place,
            engines=arguments.engine,
            template=arguments.template,
            lenient=arguments.lenient,
            from_model=arguments.other,
            force=arguments.force,
            progress=progress,
            **options.evidence(arguments),
        )
    _print(repair, arguments)
    if before is None:
        return _status(repair)
    after = outcomes_of(str(repair.output), arguments)
    print_lines(["", *terminal.comparison_lines(before, after), *answer_lines(after)])
    return max(_status(repair), any(outcome.status == "fail" for outcome in after))


def _run_on_many(models: list[Found | Failure], arguments: Namespace) -> int:
    chosen = checked_engines(arguments.engine)
    fix_options = FixOptions(arguments.template, arguments.lenient, arguments.other, arguments.force)
    loader = Loader([arguments.model], fix_options=fix_options, **options.evidence(arguments))
    rows, statuses = [("model", "edits", "result")], [0]
    beside = source_among(models)
    for found in models:
        name = name_of(found)
        try:
            if isinstance(found, tuple):
                raise found[1]
            with _advising_a_copy(name, arguments), progress_bar("Writing") as progress:
                own = loader.for_source_beside() if found is beside else loader
                repair = fix_found(found, own, chosen, None, arguments.in_place, arguments.force, progress)
        except NotAModel:
            rows.append((name, "", "skipped"))
        except EndmarkError as error:
            if Path(name) == Path(arguments.model):
                raise
            print_failure(error)
            rows.append((name, "", "failed"))
            statuses.append(2)
        else:
            skipped = (each for each in repair.after.skipped if not beside or each != source_not_checked(beside.name))
            repair = replace(repair, after=replace(repair.after, skipped=tuple(skipped)))
            if repair.edits or repair.notes or repair.after.findings:
                _print(repair, arguments)
                print_lines([""])
            rows.append((name, str(len(repair.edits)), tally(repair.after.findings, repair.after.skipped)))
            statuses.append(_status(repair))
    print_lines([*terminal.table(rows), *skipped_lines(left_alone(arguments.model))])
    return max(statuses)


@contextmanager
def _advising_a_copy(model: str, arguments: Namespace) -> Iterator[None]:
    try:
        yield
    except InPlaceRefused as error:
        command = advice.commands(arguments).command("fix", model)
        raise EndmarkError(error.message, f"; write a copy instead: {command}") from error


def _print(repair: Repair, arguments: Namespace) -> None:
    undo = advice.commands(arguments).command("undo", str(repair.output)) if arguments.in_place else None
    # What is still to do is done to the result, but that lacks an Ollama model's manifest.
    is_in_ollama = repair.before.model.startswith(ollama.PREFIX)
    result = str(repair.before.model if is_in_ollama else repair.output or repair.before.model)
    repair = replace(repair, after=with_whole_commands(repair.after, advice.commands(arguments), result))
    print_lines(terminal.repair_lines(repair, undo, advice.commands(arguments).command("check", result)))
    for engine, flags in repair.launch_flags.items():
        print_lines([f"Without an edit, start {engine} with: {printable(command_line(list(flags)))}"])
        print_lines(filter(None, [PROFILES[engine].flags_note]))


def _status(repair: Repair) -> int:
    return 0 if (repair.after if repair.output else repair.before).ok else 1
