"""The parser of the command line, built from the commands' declarations."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from madgpu import __version__
from madgpu.cli.commands import COMMANDS
from madgpu.cli.flags import CONNECTION

_OVERVIEW = """\
a first model:
  export MADGPU_DSN="$(madgpu up --dir ~/madgpu-db)"
  madgpu load wine.csv wine
  madgpu fit wine_model wine --label cultivar
  madgpu predict wine_model wine --output guesses

exit codes: 0 success, 1 failure, 2 wrong usage, 130 interrupted"""


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        parser.exit(2)
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="madgpu",
        description="Train Keras models inside Greenplum and PostgreSQL, one GPU per segment.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"madgpu {__version__}")
    CONNECTION(parser)
    parser.set_defaults(dsn="", json=False)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog=f"example:\n  madgpu {name} {command.example}".rstrip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for add_flag in command.flags:
            add_flag(subparser)
    return parser
