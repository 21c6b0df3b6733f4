"""The commands, flags and help of the command line."""

from __future__ import annotations

import argparse
import csv
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from madgpu import __version__
from madgpu.client.loading.csv_options import CHOICES
from madgpu.client.loading.dataset import DATA_SUFFIXES

Parser = argparse.ArgumentParser

_OVERVIEW = """\
a first model:
  export MADGPU_DSN="$(madgpu up --dir ~/madgpu-db)"
  madgpu load wine.csv wine
  madgpu fit wine_model wine --label cultivar
  madgpu predict wine_model wine --output guesses

exit codes: 0 success, 1 failure, 2 wrong usage, 130 interrupted"""


class _Option(argparse.Action):
    """Collects a flag into `options`, which goes to the SQL function as it is."""

    def __call__(
        self, parser: Parser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if self.dest == "options":
            name, value = values
        else:
            name, value = self.dest, True if self.nargs == 0 else values
        namespace.options = {**(getattr(namespace, "options", None) or {}), name: value}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        parser.exit(2)
    return arguments


def build_parser() -> Parser:
    parser = Parser(
        prog="madgpu",
        description="Train Keras models inside Greenplum and PostgreSQL, one GPU per segment.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"madgpu {__version__}")
    _add_connection_flags(parser)
    parser.set_defaults(dsn="", json=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, (summary, example, add_flags) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  madgpu {name} {example}".rstrip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if add_flags:
            add_flags(command)
        if name not in ("install", "up", "down"):
            _add_connection_flags(command, with_json=name != "demo")
    return parser


def _add_connection_flags(parser: Parser, *, with_json: bool = True) -> None:
    # With no default here, these flags work both before and after the command's name.
    parser.add_argument(
        "--dsn", default=argparse.SUPPRESS, help="connection string (default: MADGPU_DSN, PG*)"
    )
    if with_json:
        parser.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )


def _add_install_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--pg-config", metavar="PATH", help="the server's pg_config (default: the one on PATH)")
    add("--python", metavar="PATH", help="the workers' interpreter (default: this one)")
    add("--run-dir", metavar="DIR", default="", help="where leases and the queue are kept")
    add("--cache-dir", metavar="DIR", default="/var/tmp", help="where workers spill rows")


def _add_directory_flag(parser: Parser) -> None:
    parser.add_argument("--dir", type=_path, required=True, help="the server's directory")


def _add_devices_flags(parser: Parser) -> None:
    parser.add_argument("--watch", action="store_true", help="live hosts, GPUs and jobs")
    parser.add_argument(
        "--interval", type=_seconds, default=1.0, metavar="SECONDS", help="between updates (1)"
    )
    _add_placement_flags(parser)


def _add_load_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="CSV (also compressed), Parquet or .npz")
    add("table", metavar="TABLE", help="the table to create")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--replace", action="store_true", help="replace the table if it exists")
    existing("--append", action="store_true", help="add to the table if it exists")
    add("--key", metavar="COLUMN", help="make it the primary key, which fit does not train on")
    add("--columns", type=_names, metavar="A,B", help="load only these")
    add = parser.add_argument_group("CSV", "Needed only when a message asks for one.").add_argument
    add("--encoding", metavar="NAME", help="such as cp1250 or cp932")
    add("--delimiter", metavar="CHARACTER", help='one character, or "tab"')
    add("--decimal", choices=CHOICES["decimal"], metavar="MARK", help="a point or a comma")
    add("--date-order", choices=CHOICES["date_order"], help="how to read 01/02/2024")
    add("--header-line", type=int, metavar="N", help="the line that has the column names")
    add("--no-header", action="store_true", help="name the columns column_1, column_2, ...")
    add("--totals", choices=CHOICES["totals"], help="what to do with rows of totals")
    add("--skip-line", type=int, action="append", metavar="N", help="leave a line out; repeatable")
    add("--null", action="append", metavar="VALUE", help="read it as NULL; repeatable")
    add("--unit", action="append", help="drop it from beside numbers, such as kg; repeatable")
    add("--text", action="append", metavar="COLUMN", help="load it as text; repeatable")


def _add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model's table")


def _add_model_and_source(parser: Parser) -> None:
    _add_model(parser)
    parser.add_argument("source", type=_table, metavar="SOURCE", help="a table or a view")


def _add_training_flags(parser: Parser) -> None:
    _add_model_and_source(parser)
    add = parser.add_argument
    add("--label", required=True, metavar="COLUMN", help="the column to predict")
    add("--features", metavar="A,B", help="default: all other columns but the key")
    add(
        "--architecture", type=_json_text, metavar="FILE", help="Keras JSON (default: dense layers)"
    )
    add("--compile-params", metavar="TEXT", help="such as \"optimizer='adam', loss='mse'\"")
    add("--epochs", type=int, default=10, metavar="N", help="passes over the data (10)")
    add("--batch-size", type=int, metavar="N", help="rows a step (32)")
    add("--validation", type=_table, metavar="TABLE", help="rows to measure on after each epoch")
    _add_option(parser, "--validation-split", float, "SHARE", "or hold out this share of SOURCE")
    _add_option(parser, "--hidden-units", _integers, "N,N", "widths of the default architecture")
    _add_option(parser, "--patience", int, "N", "stop after N epochs without improvement")
    _add_option(parser, "--seed", int, "N", "makes the result repeatable")
    _add_option(parser, "--nulls", str, "error|skip", "what to do with rows that have NULLs")
    add("--replace", action=_Option, nargs=0, help="replace the model if it exists")


def _add_fit_flags(parser: Parser) -> None:
    _add_training_flags(parser)
    add = parser.add_argument
    add("--warm-start", action=_Option, nargs=0, help="train an existing model further")
    add("--checkpoint-every", type=int, metavar="N", help="commit every N epochs; rerun to resume")
    _add_placement_flags(parser)


def _add_tune_flags(parser: Parser) -> None:
    _add_training_flags(parser)
    parser.add_argument(
        "--space", type=_json_object, required=True, metavar="JSON", help="or a file that holds it"
    )
    _add_option(parser, "--method", str, "NAME", "grid, random, tpe or hyperband")
    _add_option(parser, "--trials", int, "N", "how many configurations to try")
    _add_option(parser, "--max-concurrent-trials", int, "N", "how many may run at once")
    _add_option(parser, "--objective", str, "NAME", "what decides the best trial")
    _add_placement_flags(parser)


def _add_predict_flags(parser: Parser) -> None:
    _add_model_and_source(parser)
    parser.add_argument("--output", metavar="TABLE", help="create this table (default: print)")
    parser.add_argument("--keep", metavar="A,B", help="default: all columns but the features")
    parser.add_argument("--replace", action=_Option, nargs=0, help="replace the output table")
    _add_placement_flags(parser)


def _add_evaluate_flags(parser: Parser) -> None:
    _add_model_and_source(parser)
    _add_placement_flags(parser)


def _add_plot_flags(parser: Parser) -> None:
    _add_model(parser)
    parser.add_argument(
        "--output", type=_path, metavar="FILE", help=".png, .svg or .pdf (default: MODEL.png)"
    )


def _add_export_flags(parser: Parser) -> None:
    _add_model(parser)
    parser.add_argument("file", type=_path, metavar="FILE", help="the .keras file to write")


def _add_import_flags(parser: Parser) -> None:
    _add_model(parser)
    add = parser.add_argument
    add("file", type=_path, metavar="FILE", help="the .keras file to read")
    add("--features", required=True, metavar="A,B", help="the columns that it takes, in order")
    add("--label", required=True, metavar="COLUMN", help="the column that it predicts")
    add("--classes", type=_names, metavar="A,B", help="a classifier's classes, in output order")
    add("--replace", action=_Option, nargs=0, help="replace the model if it exists")
    _add_any_option(parser)


def _add_placement_flags(parser: Parser) -> None:
    group = parser.add_argument_group("placement")
    _add_option(group, "--device", str, "auto|gpu|cpu", "auto: GPUs while they last, then CPUs")
    _add_option(group, "--gpu-fraction", float, "SHARE", "of one GPU, for each worker (1)")
    _add_option(group, "--max-gpus", int, "N", "the most GPUs to use")
    _add_option(group, "--wait-seconds", float, "N", "the longest wait for busy GPUs")
    _add_option(group, "--workers", int, "N", "local workers, on PostgreSQL (1)")
    _add_option(group, "--backend", str, "NAME", "tensorflow, jax or torch")
    _add_any_option(parser)


def _add_option(parser: Any, flag: str, convert: Any, metavar: str, summary: str) -> None:
    parser.add_argument(flag, action=_Option, type=convert, metavar=metavar, help=summary)


def _add_any_option(parser: Parser) -> None:
    parser.add_argument(
        "-o",
        "--option",
        dest="options",
        action=_Option,
        default={},
        type=_key_and_value,
        metavar="KEY=VALUE",
        help="any option of the SQL function, as JSON or text; repeatable",
    )


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _table(text: str) -> str:
    if text.lower().endswith(DATA_SUFFIXES) and os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"{text} is a file; make it a table with madgpu load")
    return text


def _names(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True))


def _integers(text: str) -> list[int]:
    try:
        return [int(part) for part in _names(text.strip("[]"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers such as 64,32, not {text!r}") from None


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"expected seconds above 0 and up to a day, not {text!r}")
    return seconds


def _key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, such as seed=1, not {text!r}")
    try:
        return key.replace("-", "_"), json.loads(value)
    except ValueError:
        return key.replace("-", "_"), value


def _json_text(text: str) -> str:
    """JSON given in place, or the content of the file that is named."""
    if text.lstrip().startswith(("{", "[")):
        return text
    try:
        # json.detect_encoding knows the marks that Windows tools put first.
        content = _path(text).read_bytes()
        return content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"expected JSON or a file of JSON: {error}") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(_json_text(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('expected an object, such as {"batch_size": [16, 64]}')
    return value


# Name: summary, the arguments of an example, and what adds its flags.
_COMMANDS = {
    "install": ("put the extension into a server", "--pg-config PATH", _add_install_flags),
    "up": ("start a private PostgreSQL with madgpu", "--dir ~/madgpu-db", _add_directory_flag),
    "down": ("stop the private PostgreSQL", "--dir ~/madgpu-db", _add_directory_flag),
    "demo": ("train on handwritten digits, on a private server or --dsn", "", None),
    "doctor": ("check each host's installation and GPUs", "", None),
    "devices": ("show the GPUs and where a job would run", "--watch", _add_devices_flags),
    "jobs": ("show running and waiting jobs", "--json", None),
    "models": ("list the models that you may read", "", None),
    "load": ("copy a file into a table", "wine.csv wine --key id", _add_load_flags),
    "fit": ("train a model", "wine_model wine --label cultivar --epochs 30", _add_fit_flags),
    "tune": (
        "search for the best model",
        """wine_model wine --label cultivar --space '{"learning_rate": [0.01, 0.001]}'""",
        _add_tune_flags,
    ),
    "predict": ("apply a model to a table", "wine_model wine --output guesses", _add_predict_flags),
    "evaluate": ("measure a model on labelled rows", "wine_model wine_test", _add_evaluate_flags),
    "plot": ("draw learning curves, and a search's timeline", "wine_model", _add_plot_flags),
    "export": ("write a model as a .keras file", "wine_model wine.keras", _add_export_flags),
    "import": (
        "store a .keras file as a model",
        "digits digits.keras --features pixels --label digit --classes 0,1,2,3,4,5,6,7,8,9",
        _add_import_flags,
    ),
}
