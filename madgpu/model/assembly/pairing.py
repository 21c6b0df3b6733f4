"""Whether a label, a model's last layer and a loss fit each other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.model.architecture.heads import OutputHead, output_heads
from madgpu.model.compile.params import check_compile_params, expects_logits, loss_family
from madgpu.model.description import Model
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.numbers import Summary

Json = dict[str, Any]

_LINEAR = ("linear", "rescaled")
_SIGMOIDS = ("sigmoid", "hard_sigmoid", "sparse_sigmoid")
_SOFTMAXES = ("softmax", "sparsemax")
# These losses take the logarithm of the prediction.
POSITIVE_LOSSES = ("Poisson", "MeanSquaredLogarithmicError")
RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys((*_SIGMOIDS, *_SOFTMAXES), (0, 1.0)),
    **dict.fromkeys(("tanh", "hard_tanh", "softsign"), (-1, 1.0)),
    **dict.fromkeys(
        ("relu", "softplus", "exponential", "squareplus", "sparse_plus"), (0, math.inf)
    ),
    **dict.fromkeys(("silu", "swish", "gelu", "mish", "hard_silu", "hard_swish"), (-0.4, math.inf)),
    **dict.fromkeys(("elu", "celu"), (-1, math.inf)),
    **dict.fromkeys(("log_softmax", "log_sigmoid"), (-math.inf, 0)),
    "selu": (-1.76, math.inf),
    "relu6": (0, 6),
}


def heads_of(architecture: Json | None, labels: int) -> list[OutputHead]:
    if not architecture:
        return [OutputHead()] * labels
    heads = output_heads(architecture)
    if len(heads) != labels:
        raise MadgpuError(
            f"the model has {len(heads)} outputs but there are {labels} labels; list one label "
            "for each output"
        )
    return heads


def default_loss(label: Encoder, regression: bool, head: OutputHead) -> Json:
    units, activation = head
    if regression:
        name = "MeanSquaredError"
    elif not label.has_classes:
        binary = activation in _SIGMOIDS or label.shape == [1]
        name = "BinaryCrossentropy" if binary else "CategoricalCrossentropy"
    elif units == 1 or (units is None and len(label.classes) == 2 and activation not in _SOFTMAXES):
        name = "BinaryCrossentropy"
    else:
        name = "SparseCategoricalCrossentropy"
    logits = activation in (*_LINEAR, "log_softmax") and not regression
    loss = {"class_name": name, "config": {"from_logits": True} if logits else {}}
    checked: Json = check_compile_params({"loss": loss})["loss"][0]
    return checked


def leaves_task_to_label(loss: Json | None) -> bool:
    """Whether the label must decide the task, because the loss does not.

    That is so if there is no loss, or if it is a package's loss, which does not say what it is for.
    """
    return loss is None or ("package" in loss and "family" not in loss)


def fitted_loss(loss: Json, label: Encoder, regression: bool, head: OutputHead) -> Json:
    """Returns the loss. A package's loss is given the task that the default loss would have."""
    if not leaves_task_to_label(loss):
        return loss
    usual = default_loss(label, regression, head)
    family = "categorical" if loss_family(usual) == "sparse" else loss_family(usual)
    return {**loss, "family": family, "takes_scores": expects_logits(usual)}


def puts_out_scores(head: OutputHead, loss: Json) -> bool:
    """Whether a classifier's outputs have yet to pass through a sigmoid or a softmax."""
    if loss["class_name"] == "CategoricalHinge":
        return head.activation not in (*_SIGMOIDS, *_SOFTMAXES, None)
    return expects_logits(loss)


def activation_warnings(model: Model) -> Iterator[str]:
    """Yields a warning for each output whose activation does not suit its loss.

    fit refuses such a model, but an earlier release or another program may have made one.
    """
    labels = model.encoding.labels
    heads = heads_of(model.architecture, len(labels))
    for fault in filter(None, map(activation_fault, labels, heads, model.compile["loss"])):
        yield f"this model's answers are not to be trusted: {fault}"


def activation_fault(label: Encoder, head: OutputHead, loss: Json) -> str | None:
    """Returns what is wrong with the last activation and how to fix it, or None if nothing is."""
    (units, activation), name, family = head, loss["class_name"], loss_family(loss)
    ending = f'the output for label "{label.name}" has the activation {activation}'
    if activation is None:
        return None
    if units == 1 and activation in (*_SOFTMAXES, "log_softmax"):
        return f"{ending} over one unit, which is a constant; use sigmoid, or no activation"
    if family == "regression":
        return None
    if puts_out_scores(head, loss):
        low, high = RANGES.get(activation, (-math.inf, math.inf))
        if low <= -1 and (high >= 1 or (family != "binary" and activation == "log_softmax")):
            return None
        other = ", or from_logits" if loss["config"].get("from_logits") else ""
        return f"{ending}, but the loss {name} takes scores around 0; remove the activation{other}"
    if activation in _SOFTMAXES or (activation in _SIGMOIDS and name != "KLDivergence"):
        return None
    wanted = "sigmoid" if family == "binary" else "softmax"
    other = ", or none and from_logits=True" if name.endswith("Crossentropy") else ""
    return f"{ending}, but the loss {name} takes probabilities; give it {wanted}{other}"


def check_head(label: Encoder, head: OutputHead, loss: Json) -> None:
    """Refuses what the JSON alone shows to be wrong; a worker checks the built model."""
    name, family = loss["class_name"], loss_family(loss)
    if label.has_classes:
        if head.units is not None:
            check_output(label, [head.units], family)
    elif label.shape in ([], [1]) and (name == "CosineSimilarity" or family == "categorical"):
        raise MadgpuError(
            f'the loss {name} compares vectors, but label "{label.name}" has one value a row; '
            "use mse, or binary_crossentropy for 0 and 1"
        )
    if fault := activation_fault(label, head, loss):
        raise MadgpuError(fault)


def head_notices(label: Encoder, head: OutputHead, loss: Json) -> Iterator[str]:
    squashes = head.activation in ("tanh", "softsign", *_SIGMOIDS, *_SOFTMAXES)
    # These losses keep pushing an output outwards, until the activation saturates and its gradient
    # vanishes.
    pushes = "Hinge" in loss["class_name"] or loss["class_name"] == "CosineSimilarity"
    if pushes and squashes and (head.units or 1) > 1:
        yield (
            f"{head.activation} saturates under the loss {loss['class_name']}, so a unit for label "
            f'"{label.name}" may get stuck on the wrong side; remove that activation'
        )


def check_output(label: Encoder, shape: Sequence[int], family: str) -> None:
    size = math.prod(shape)
    if label.has_classes:
        classes = len(label.classes)
        fits = size == classes or (size == 1 and classes == 2 and family == "binary")
        needs = f"has {classes} classes; end the model with {classes} units"
        if classes == 2:
            needs += ", or with 1 unit and the loss binary_crossentropy"
    else:
        expected = math.prod(shape[:-1]) if family == "sparse" else size
        fits = label.shape is None or label.size == expected
        needs = f"has {label.size} values a row; end the model with {label.size} units"
        if family == "sparse":
            needs += " of classes each, or use binary_crossentropy or mse"
    if not fits:
        raise MadgpuError(
            f'the model\'s output has shape {tuple(shape)}, but label "{label.name}" {needs}'
        )


def check_values(label: Encoder, head: OutputHead, loss: Json, summary: Summary) -> Iterator[str]:
    """Refuses a numeric label that the loss or the output cannot take. Yields notices."""
    name, family = loss["class_name"], loss_family(loss)
    has = f'label "{label.name}" has values from {summary.low:g} to {summary.high:g}'
    low, high = _LOSS_RANGES.get(name) or _LOSS_RANGES.get(family, (-math.inf, math.inf))
    if family == "sparse" and head.units:
        high = head.units - 1
    if summary.low < low or summary.high > high:
        raise MadgpuError(
            f"{has}, but the loss {name} takes {low:g} to {high:g}; for quantities use mse",
            BAD_DATA,
        )
    if family == "categorical" or (head.activation in _SOFTMAXES and family != "sparse"):
        axis = head.units or (label.shape or [1])[-1]
        total = sum(summary.mean) * axis / len(summary.mean)
        if abs(total - 1) > 0.05 and name != "CosineSimilarity":
            cause = f"the loss {name}" if family == "categorical" else "softmax"
            raise MadgpuError(
                f'{cause} takes one class a row, but the values of label "{label.name}" add up to '
                f"{total:.3g} on average; for several at once use sigmoid and binary_crossentropy",
                BAD_DATA,
            )
    if family != "regression" or name == "CosineSimilarity":
        return
    low, high = RANGES.get(head.activation or "", (-math.inf, math.inf))
    if summary.low < low or summary.high > high:
        fault = (
            f"{has}, but an output with the activation {head.activation} stays within {low:g} to "
            f"{high:g}; remove that activation"
        )
        if any(usual[0] < low or usual[-1] > high for usual in summary.percentiles):
            raise MadgpuError(fault)
        yield fault
    starts_above_zero = label.scaling is not None and summary.is_far_above_zero
    if name in POSITIVE_LOSSES and low < 0 and head.activation and not starts_above_zero:
        yield f"the loss {name} needs predictions above 0; end the model with softplus"
    if name == "MeanAbsolutePercentageError" and summary.low <= 0 <= summary.high:
        yield f"{has}, and those near 0 will outweigh all others in the loss {name}; use mae"


_LOSS_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("binary", "categorical"), (0, 1.0)),
    **dict.fromkeys(("Hinge", "SquaredHinge"), (-1, 1.0)),
    **dict.fromkeys(("sparse", *POSITIVE_LOSSES), (0, math.inf)),
}
