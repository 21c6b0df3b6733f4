"""Commands that explain a model."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import madgpu
from madgpu.cli.declaration import command
from madgpu.cli.flags import (
    ANY_OPTION,
    CONNECTION,
    MODEL,
    PLACEMENT,
    SOURCE,
    connect,
    option,
    options_for,
)
from madgpu.cli.output import show
from madgpu.client.terminal import rows_table

_ON_ROWS = [MODEL, SOURCE, PLACEMENT, ANY_OPTION, CONNECTION]
_EXAMPLE = "loan_model loans_test"


def _report(arguments: Namespace, method: Callable[..., Any]) -> None:
    with connect(arguments) as client:
        rows = method(client, arguments.model, arguments.source, **options_for(arguments, method))
    show(arguments, rows, rows_table(rows))


@command("features", "show how each column reaches a model", flags=[MODEL, CONNECTION])
def features(arguments: Namespace) -> None:
    with connect(arguments) as client:
        rows = client.features(arguments.model)
    show(arguments, rows, rows_table(rows))


@command(
    "confusion-matrix", "count actual against predicted classes", example=_EXAMPLE, flags=_ON_ROWS
)
def confusion_matrix(arguments: Namespace) -> None:
    _report(arguments, madgpu.Client.confusion_matrix)


@command(
    "class-report", "show precision, recall, F1 and AUC by class", example=_EXAMPLE, flags=_ON_ROWS
)
def class_report(arguments: Namespace) -> None:
    _report(arguments, madgpu.Client.class_report)


@command(
    "thresholds",
    "show precision and recall at each threshold",
    example=f"{_EXAMPLE} --positive yes",
    flags=[option("--positive", str, "CLASS", "the class that counts as positive"), *_ON_ROWS],
)
def thresholds(arguments: Namespace) -> None:
    _report(arguments, madgpu.Client.thresholds)


@command(
    "feature-importance",
    "show how the loss rises when each column is shuffled",
    example=_EXAMPLE,
    flags=[option("--repeats", int, "N", "how often to shuffle each column (5)"), *_ON_ROWS],
)
def feature_importance(arguments: Namespace) -> None:
    _report(arguments, madgpu.Client.feature_importance)
