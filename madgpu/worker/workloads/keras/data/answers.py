"""Turns labels into the network's targets, and the network's outputs into predictions.

Metrics read outputs through this module too, so that they describe the predictions that users get.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.common.errors import MadgpuError
from madgpu.model.architecture.heads import OutputHead
from madgpu.model.assembly import pairing
from madgpu.model.compile.params import LossFamily, loss_family
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoding import Encoding
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data.shard import Rows

_INTEGER_BOUNDS = {"int2": 2**15 - 1, "int4": 2**31 - 1, "int8": 2**63 - 1024}
# PostgreSQL 9.4 refuses to read a real that is smaller than this.
SMALLEST_REAL = 1.2e-38


def readable(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.abs(values) < SMALLEST_REAL, 0, values)


@dataclass
class Answer:
    label: Encoder
    head: OutputHead
    loss: Header
    # The output's shape, without the batch axis.
    shape: list[int]
    # See `Conventions`.
    gives_probabilities: bool = True

    @property
    def family(self) -> LossFamily:
        return loss_family(self.loss)

    @property
    def target_shape(self) -> list[int]:
        return self.shape[:-1] if self.family == "sparse" else self.shape

    @property
    def value_shape(self) -> list[int]:
        """The shape of a prediction that is not a class."""
        if self.label.shape is not None:
            return self.label.shape
        return self.target_shape if self.label.type_name.startswith("_") else []

    @property
    def is_integer(self) -> bool:
        return self.label.type_name.lstrip("_") in _INTEGER_BOUNDS

    @property
    def largest_integer(self) -> int:
        return _INTEGER_BOUNDS[self.label.type_name.lstrip("_")]

    @property
    def are_scores(self) -> bool:
        return pairing.puts_out_scores(self.head, self.loss)

    @property
    def is_double(self) -> bool:
        """Whether a prediction has more digits than the network's own float32."""
        return self.label.scaling is not None and self.label.type_name.lstrip("_") != "float4"

    def target(self, truth: NDArray[Any]) -> Rows:
        label = self.label
        if label.has_classes:
            if self.family != "sparse" and math.prod(self.shape) > 1:
                truth = label.expand(truth)
        elif label.scaling:
            truth = (truth - np.array(label.scaling[0])) / np.array(label.scaling[1])
        elif self.family == "sparse" and not np.isin(truth, range(self.shape[-1])).all():
            raise MadgpuError(
                f'label "{label.name}" must have whole numbers from 0 to {self.shape[-1] - 1}, '
                "one for each unit of the last layer; filter other rows, or add units"
            )
        return truth.astype(np.float32).reshape(len(truth), *self.target_shape)

    def probabilities(self, output: Rows) -> Rows:
        """Returns the output as probabilities, in the same shape."""
        if not self.are_scores:
            return output
        if output.shape[-1] == 1 or self.family == "binary":
            return np.asarray((1 + np.tanh(output / 2)) / 2)
        raised = np.exp(output - output.max(axis=-1, keepdims=True))
        return np.asarray(raised / raised.sum(axis=-1, keepdims=True))

    def require_probabilities(self, output: Rows) -> None:
        """Checks the values of a last layer whose range cannot be told from the architecture."""
        if self.head.activation or self.family == "regression" or not self.gives_probabilities:
            return
        found = self.probabilities(output)
        if found.min() < -1e-3 or found.max() > 1.001:
            raise MadgpuError(
                f'the output for label "{self.label.name}" has values from {found.min():.3g} to '
                f"{found.max():.3g}, but the loss {self.loss['class_name']} takes probabilities; "
                "end the model with sigmoid or softmax, or give from_logits=True"
            )

    def by_class(self, output: Rows) -> Rows:
        """Returns each class's probability. An earlier release's model may go outside 0 to 1."""
        found = self.probabilities(output.reshape(len(output), -1))
        return np.concatenate([1 - found, found], axis=1) if found.shape[1] == 1 else found

    def classes(self, output: Rows) -> tuple[Rows, NDArray[np.intp]]:
        """Returns every class's probability, and the predicted class."""
        found = self.by_class(output)
        return readable(found.clip(0, 1)), found.argmax(axis=1)

    def unrounded(self, output: Rows) -> NDArray[np.float64]:
        """Returns predictions that are not classes, flattened and in the label's units."""
        if self.family == "sparse":
            output = output.argmax(axis=-1).astype(np.float32)
        elif self.family != "regression" and self.gives_probabilities:
            output = self.probabilities(output).clip(0, 1)
        values = output.reshape(len(output), -1).astype(np.float64)
        if self.label.scaling:
            values = values * np.array(self.label.scaling[1]) + np.array(self.label.scaling[0])
        return values

    def values(self, output: Rows) -> NDArray[np.float64]:
        """Returns `unrounded`, rounded and clipped to what the label's type can hold."""
        values = self.unrounded(output)
        if self.is_integer:
            return np.asarray(np.rint(values).clip(-self.largest_integer, self.largest_integer))
        if self.is_double:
            return values
        return readable(values.clip(-3.4e38, 3.4e38).astype(np.float32)).astype(np.float64)


def answers_for(
    encoding: Encoding, architecture: Header, compiled: Header, shapes: list[list[int]]
) -> list[Answer]:
    heads = pairing.heads_of(architecture, len(encoding.labels))
    parts = zip(encoding.labels, heads, compiled["loss"], shapes)
    answers = [Answer(*each, encoding.conventions.gives_probabilities) for each in parts]
    for answer in answers:
        pairing.check_output(answer.label, answer.shape, answer.family)
    return answers
