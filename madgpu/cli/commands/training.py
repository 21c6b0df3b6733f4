"""Commands that train: autofit, fit and tune."""

from __future__ import annotations

from argparse import Namespace

import madgpu
from madgpu.cli.declaration import command, flag, together
from madgpu.cli.flags import (
    ANY_OPTION,
    BACKGROUND,
    CONNECTION,
    MODEL,
    PLACEMENT,
    REPLACE_MODEL,
    SOURCE,
    connect,
    option,
    options_for,
    pick,
    switch,
)
from madgpu.cli.output import narrowed, show, show_submitted
from madgpu.cli.values import (
    as_integers,
    as_json_object,
    as_json_text,
    as_names,
    as_table,
    as_validation_by,
)
from madgpu.client.terminal import row_table, rows_table


def _as_layers(text: str) -> list[str]:
    return as_names(text) if text else []


_TABLE = together(
    MODEL,
    SOURCE,
    flag("--label", required=True, metavar="COLUMN", help="the column to predict"),
    flag(
        "--features",
        metavar="A,B",
        help="the input columns (default: all but the label and the primary key)",
    ),
    option("--exclude", as_names, "A,B", "columns to leave out of the default features"),
    option(
        "--encode", as_json_object, "JSON", 'how to encode columns, such as {"zip": "category"}'
    ),
    option(
        "--image-size",
        as_integers,
        "H,W",
        "resize pictures to this (default: the network's input size, or their own)",
    ),
    option("--weight", str, "COLUMN", "a column of row weights"),
    option(
        "--task",
        str,
        "classification|regression",
        "the kind of model (default: chosen by the label's type)",
    ),
    option("--nulls", str, "error|skip|impute", "what to do with rows that have NULLs"),
    flag(
        "--validation", type=as_table, metavar="TABLE", help="rows to measure on after each epoch"
    ),
    option(
        "--validation-split",
        float,
        "SHARE",
        "hold out this share of SOURCE instead of using --validation",
    ),
    option(
        "--validation-by",
        as_validation_by,
        "HOW",
        "which rows to hold out: random, time:COLUMN (the latest) or group:COLUMN (whole groups)",
    ),
    option("--seed", int, "N", "makes the result repeatable"),
    REPLACE_MODEL,
)
_TRAINING = together(
    _TABLE,
    flag(
        "--architecture",
        type=as_json_text,
        metavar="FILE",
        help="Keras JSON (default: dense layers)",
    ),
    flag("--compile-params", metavar="TEXT", help="such as \"optimizer='adam', loss='mse'\""),
    flag("--epochs", type=int, default=10, metavar="N", help="passes over the data (10)"),
    flag("--batch-size", type=int, metavar="N", help="the number of rows in each step (32)"),
    option(
        "--hidden-units", as_integers, "N,N", "the widths of the default network's hidden layers"
    ),
    option("--initial-weights", str, "MODEL", "start from this stored model"),
    option(
        "--freeze", _as_layers, "A,B", "layers or sub-models not to train; '' trains all of them"
    ),
    option("--patience", int, "N", "stop after N epochs without improvement"),
)
_TRAINING_ARGUMENTS = (
    "features",
    "architecture",
    "compile_params",
    "epochs",
    "batch_size",
    "validation",
)
_TRIAL_COLUMNS = ("trial", "params", "state", "epochs", "val_loss", "val_metrics", "best", "error")


@command(
    "autofit",
    "train on a table as it is, with madgpu's own choices",
    example="loan_model loans --label defaulted",
    flags=[
        _TABLE,
        option("--max-seconds", float, "N", "end the training after about this long"),
        PLACEMENT,
        BACKGROUND,
        ANY_OPTION,
        CONNECTION,
    ],
)
def autofit(arguments: Namespace) -> None:
    flags = pick(arguments, "background", "model", "source", "label", "features", "validation")
    with connect(arguments) as client:
        result = client.autofit(**flags, **options_for(arguments, madgpu.Client.autofit))
    if arguments.background:
        return show_submitted(arguments, result)
    show(arguments, result, row_table(result))


@command(
    "fit",
    "train a model",
    example="wine_model wine --label cultivar --epochs 30",
    flags=[
        _TRAINING,
        switch("--warm-start", "train an existing model further"),
        flag(
            "--checkpoint-every",
            type=int,
            metavar="N",
            help="commit every N epochs; after a crash, the same command resumes",
        ),
        PLACEMENT,
        BACKGROUND,
        ANY_OPTION,
        CONNECTION,
    ],
)
def fit(arguments: Namespace) -> None:
    flags = pick(
        arguments,
        "background",
        "model",
        "source",
        "label",
        "checkpoint_every",
        *_TRAINING_ARGUMENTS,
    )
    with connect(arguments) as client:
        result = client.fit(**flags, **options_for(arguments, madgpu.Client.fit))
    if arguments.background:
        return show_submitted(arguments, result)
    show(arguments, result, row_table(result))


@command(
    "tune",
    "search for the best model",
    example="""wine_model wine --label cultivar --space '{"learning_rate": [0.01, 0.001]}'""",
    flags=[
        _TRAINING,
        flag(
            "--space",
            type=as_json_object,
            required=True,
            metavar="JSON",
            help="the search space, as JSON or as the name of a JSON file",
        ),
        option("--method", str, "NAME", "grid, random, tpe or hyperband"),
        option("--trials", int, "N", "how many configurations to try"),
        option("--max-concurrent-trials", int, "N", "how many trials may run at once"),
        option("--objective", str, "NAME", "the loss or metric that decides the best trial"),
        PLACEMENT,
        BACKGROUND,
        ANY_OPTION,
        CONNECTION,
    ],
)
def tune(arguments: Namespace) -> None:
    flags = pick(arguments, "background", "model", "source", "label", "space", *_TRAINING_ARGUMENTS)
    with connect(arguments) as client:
        trials = client.tune(**flags, **options_for(arguments, madgpu.Client.tune))
    if arguments.background:
        return show_submitted(arguments, trials)
    show(arguments, trials, rows_table(narrowed(trials, _TRIAL_COLUMNS)))
