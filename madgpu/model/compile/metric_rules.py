"""Decides which metrics suit a label, and which class each metric describes."""

from __future__ import annotations

from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.model.compile.params import loss_family
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories

Json = dict[str, Any]

F_SCORES = ("F1Score", "FBetaScore")
# These metrics compare one class with all the others.
BINARY = (
    *("AUC", "Precision", "Recall", "PrecisionAtRecall", "RecallAtPrecision"),
    *("SensitivityAtSpecificity", "SpecificityAtSensitivity"),
    *("TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"),
)


def check_metric(metric: Json, label: Encoder, loss: Json) -> None:
    class_name, config = metric["class_name"], metric["config"]
    if "package" in metric:
        return
    if loss_family(loss) == "regression" and (
        class_name == "accuracy" or ("Categorical" in class_name and label.shape == [])
    ):
        raise MadgpuError(
            f"{config['name']} needs a classifier, but the loss {loss['class_name']} means"
            " regression; use a metric such as mae, or a cross-entropy loss"
        )
    if label.has_classes and config.get("class_id", 0) >= len(label.classes):
        raise MadgpuError(
            f'class_id of {config["name"]} is {config["class_id"]}, but label "{label.name}" has '
            f"{len(label.classes)} classes, counted from 0"
        )


def described_class(metric: Json, label: Categories, one_unit: bool) -> int | None:
    """Returns the position of the class that a metric describes, or None if it covers all classes.

    `one_unit` says that the network has a single output unit for two classes.
    """
    class_name, config = metric["class_name"], metric["config"]
    if class_name not in (*BINARY, *F_SCORES) or "average" in config:
        return None
    if "class_id" in config:
        return int(config["class_id"])
    if label.positive is not None:
        return label.values.index(label.positive)
    if class_name in F_SCORES:
        return 1 if one_unit else None
    return 1 if len(label.classes) == 2 and "top_k" not in config else None


def explain(metrics: list[Json], label: Categories, one_unit: bool) -> list[str]:
    """Returns notices that say which class each metric describes, where the user has not chosen."""
    if label.positive is not None:
        return []
    names: dict[bool, list[str]] = {True: [], False: []}
    for metric in metrics:
        described = described_class(metric, label, one_unit)
        if not metric["config"].keys() & {"class_id", "top_k", "average"} and (
            metric["class_name"] in (*BINARY, *F_SCORES)
        ):
            names[described is not None].append(metric["config"]["name"])
    remedy = 'the option "positive" chooses the class'
    scopes = {True: f'the class "{label.values[-1]}"', False: "all the classes together"}
    return [
        f'{", ".join(listed)}: for {scopes[one]} of label "{label.name}"; {remedy}'
        for one, listed in names.items()
        if listed
    ]
