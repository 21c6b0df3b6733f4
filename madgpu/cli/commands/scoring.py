"""Commands that apply a model to rows: predict and evaluate."""

from __future__ import annotations

from argparse import Namespace

import madgpu
from madgpu.cli.declaration import command, flag
from madgpu.cli.flags import (
    ANY_OPTION,
    CONNECTION,
    MODEL,
    PLACEMENT,
    SOURCE,
    connect,
    option,
    options_for,
    pick,
    switch,
)
from madgpu.cli.output import json_line, show
from madgpu.cli.values import as_names
from madgpu.client.terminal import output_console, printable, row_table, rows_table

_PRINTED_PREDICTIONS = 100


@command(
    "predict",
    "apply a model to a table",
    example="wine_model wine --output guesses",
    flags=[
        MODEL,
        SOURCE,
        flag("--output", metavar="TABLE", help="create this table (default: print)"),
        flag("--keep", metavar="A,B", help="default: all columns but the features"),
        switch("--replace", "replace the output table"),
        PLACEMENT,
        ANY_OPTION,
        CONNECTION,
    ],
)
def predict(arguments: Namespace) -> None:
    flags = pick(arguments, "model", "source", "output", "keep")
    with connect(arguments) as client:
        result = client.predict(**flags, **options_for(arguments, madgpu.Client.predict))
    if arguments.output is not None:
        summary = printable(f"Wrote {result:,} predictions to {arguments.output}.")
        show(arguments, {"table": arguments.output, "rows": result}, summary)
    elif arguments.json:
        print(json_line(result))
    else:
        shown = result[:_PRINTED_PREDICTIONS]
        output_console().print(rows_table(shown))
        if len(shown) < len(result):
            print(f"{len(shown)} of {len(result):,} rows; --output or --json gives them all.")


@command(
    "evaluate",
    "measure a model on labelled rows",
    example="wine_model wine_test",
    flags=[
        MODEL,
        SOURCE,
        option("--metrics", as_names, "A,B", "default: those of training"),
        PLACEMENT,
        ANY_OPTION,
        CONNECTION,
    ],
)
def evaluate(arguments: Namespace) -> None:
    options = options_for(arguments, madgpu.Client.evaluate)
    with connect(arguments) as client:
        result = client.evaluate(arguments.model, arguments.source, **options)
    show(arguments, result, row_table(result))
