"""List the rules, or explain one."""

import textwrap
from argparse import ArgumentParser, Namespace

from endmark.checks.catalogue import RULES
from endmark.cli import options
from endmark.cli.output import print_lines
from endmark.cli.report.terminal import table
from endmark.colours import style


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("rule", metavar="RULE", nargs="?", help="a rule's id, such as stop-missing")


def run(arguments: Namespace) -> int:
    if arguments.rule is None:
        print_lines(table([("rule", "finding"), *((name, rule.title) for name, rule in RULES.items())]))
    else:
        rule = RULES[options.rule_id(arguments.rule)]
        print_lines([style(f"{arguments.rule}: {rule.title}", "bold"), "", textwrap.fill(rule.explanation, 88)])
    return 0
