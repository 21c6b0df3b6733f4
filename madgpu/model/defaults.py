"""The loss and the network that a user who gave none would want."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from madgpu.errors import MadgpuError
from madgpu.model.architecture.network import Head, default_architecture, output_heads
from madgpu.model.compile.params import check_compile_params, expects_logits, loss_family
from madgpu.model.encoders.encoding import Encoding, Label

Json = dict[str, Any]
OutputHead = tuple["int | None", "str | None"]

HIDDEN_UNITS = [128, 64]


def losses_by_output(compiled: Json, outputs: int) -> list[Json] | None:
    losses: list[Json] | None = compiled["loss"]
    if losses is not None and len(losses) not in (1, outputs):
        raise MadgpuError(
            f"there are {len(losses)} losses for {outputs} labels; give one loss, or one for each"
        )
    weights = compiled["loss_weights"]
    if weights is not None and len(weights) != outputs:
        raise MadgpuError(f"there are {len(weights)} loss_weights for {outputs} labels")
    return losses and losses * (outputs // len(losses))


def metrics_for(compiled: Json, loss: Json) -> list[Json]:
    if compiled["metrics"] is None:
        default = "mae" if loss_family(loss) == "regression" else "accuracy"
        compiled = check_compile_params({"metrics": [default]})
    return list(compiled["metrics"])


def heads_of(architecture: Json | None, labels: int) -> list[OutputHead]:
    if not architecture:
        return [(None, None)] * labels
    heads = output_heads(architecture)
    if len(heads) != labels:
        raise MadgpuError(
            f"the model has {len(heads)} outputs but there are {labels} labels; list one label "
            "for each output, in the model's order"
        )
    return heads


def default_loss(label: Label, regression: bool, head: OutputHead) -> Json:
    units, activation = head
    if regression:
        name = "MeanSquaredError"
    elif label.values is None:
        name = "BinaryCrossentropy" if activation == "sigmoid" else "CategoricalCrossentropy"
    elif units == 1 or (units is None and len(label.values) == 2):
        name = "BinaryCrossentropy"
    else:
        name = "SparseCategoricalCrossentropy"
    config = {"from_logits": True} if activation == "linear" and not regression else {}
    loss: Json = check_compile_params({"loss": {"class_name": name, "config": config}})["loss"][0]
    return loss


def check_head(label: Label, head: OutputHead, loss: Json) -> None:
    """Refuses what the JSON alone shows to be wrong; a worker checks the built model."""
    units = head[0]
    if units is not None and label.values is not None:
        check_output(label, [units], loss_family(loss))


def check_output(label: Label, shape: Sequence[int], family: str) -> None:
    size = Label("", list(shape)).size
    if label.values is not None:
        classes = len(label.values)
        fits = size == classes or (size == 1 and classes == 2 and family == "binary")
        needs = f"has {classes} classes; end the model with {classes} units"
        if classes == 2:
            needs += ", or with 1 unit and the loss binary_crossentropy"
    else:
        expected = size // shape[-1] if family == "sparse" else size
        fits = label.shape is None or label.size == expected
        needs = f"has {label.size} values a row; end the model with {label.size} units"
    if not fits:
        raise MadgpuError(
            f'the model\'s output has shape {tuple(shape)}, but label "{label.name}" {needs}'
        )


def perceptron(
    encoding: Encoding,
    losses: Sequence[Json],
    hidden_units: Sequence[int],
    spreads: Mapping[str, tuple[list[float], list[float]]],
) -> Json:
    """`spreads` has each regression label's mean and deviation, which its output starts from."""
    heads = []
    for label, loss in zip(encoding.labels, losses):
        family = loss_family(loss)
        units = label.size if label.values is None else len(label.values)
        if family == "regression":
            mean, deviation = spreads.get(label.name, ([0.0], [1.0]))
            heads.append(Head(units, "linear", deviation, mean))
            continue
        activation = "sigmoid" if family == "binary" else "softmax"
        if family == "binary" and label.values is not None and units == 2:
            units = 1
        heads.append(Head(units, "linear" if expects_logits(loss) else activation))
    return default_architecture(encoding.input_size, hidden_units, heads)
