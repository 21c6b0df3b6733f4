"""Runs the losses and metrics of allowed packages, on the inputs that Keras's fit gives them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from madgpu.common.errors import NOT_SUPPORTED, MadgpuError
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data.answers import Answer
from madgpu.worker.workloads.keras.framework import custom
from madgpu.worker.workloads.keras.framework.errors import explained
from madgpu.worker.workloads.keras.metrics.base import Metric, Scored, Values

# A form converts one-hot rows to the kind of labels that a loss takes.
Form = Callable[[Any], Any]

_MEANS = ("sum_over_batch_size", "mean", "auto")
_FORMS: list[Form] = [
    lambda one_hot: one_hot,
    lambda one_hot: ops.cast(ops.argmax(one_hot, axis=-1), "float32"),
    lambda one_hot: ops.cast(ops.argmax(one_hot, axis=-1, keepdims=True), "float32"),
]


def _made(checked: Header) -> Any:
    found, config = custom.resolve(checked, "loss", "function"), dict(checked["config"])
    if hasattr(found, "from_config"):
        loss = found.from_config(config)
    else:
        loss = keras.losses.Loss(name="custom")
        loss.call = lambda target, output: found(target, output, **config)
    if loss.reduction not in _MEANS:
        raise MadgpuError(
            f"the loss {checked['class_name']} has the reduction {loss.reduction}, but shards can "
            "only join means; use sum_over_batch_size",
            NOT_SUPPORTED,
        )
    return loss


def _form_for(checked: Header, loss: Any, shape: Sequence[int]) -> Form:
    """Nothing says whether a loss takes one-hot rows or class numbers, so it is tried on both."""
    if checked.get("family") != "categorical" or len(shape) != 1:
        return _FORMS[0]
    (units,) = shape
    # With as many rows as classes, a wrong shape would broadcast instead of failing.
    rows = 4 if units == 3 else 3

    def one_hot(position: int) -> Any:
        return ops.one_hot(np.full(rows, position % units), units)

    def error(form: Form, actual: int, guessed: int) -> float:
        guess = 4 * one_hot(guessed)
        guess = guess if checked.get("takes_scores") else ops.softmax(guess)
        return float(ops.convert_to_numpy(loss(form(one_hot(actual)), guess)))

    running: list[tuple[bool, int, Form]] = []
    for form in _FORMS:
        with contextlib.suppress(Exception):
            right = all(error(form, n, n) < error(form, n, n + 1) for n in (0, 1, units - 1))
            running.append((not right, len(running), form))
    return min(running)[-1] if running else _FORMS[0]


def make_loss(checked: Header, shape: Sequence[int], scaling: Any) -> Callable[..., Any]:
    """Wraps a package's loss, so that it gets the label and the output in the label's own units."""
    with explained(f"cannot make the loss {checked['class_name']}"):
        loss = _made(checked)
    form = _form_for(checked, loss, shape)

    def in_units(values: Any) -> Any:
        mean, divisor = (np.asarray(each, np.float32) for each in scaling)
        return ops.add(ops.multiply(ops.cast(values, "float32"), divisor), mean)

    def call(target: Any, output: Any, sample_weight: Any) -> Any:
        if scaling:
            target, output = in_units(target), in_units(output)
        return loss(form(target), output, sample_weight)

    with explained(f"the loss {checked['class_name']} does not take this label and output"):
        sample = ops.ones([2, *shape]) / math.prod(shape)
        call(sample, sample, None)
    return call


class CustomMetric(Metric):
    """A package's metric. Its tally is its variables, which must add up over any split of rows."""

    def __init__(self, spec: Header, answer: Answer) -> None:
        super().__init__(spec, answer)
        found, loss = custom.resolve(spec, "metric", "function"), answer.loss
        config = {key: value for key, value in self.config.items() if key != "name"}
        self._form = _FORMS[1] if answer.family == "sparse" else _FORMS[0]
        if "package" in loss:
            self._form = _form_for(loss, _made(loss), answer.shape)
        with explained(f"cannot compute the metric {self.class_name}"):
            is_class = isinstance(found, type)
            self._metric = (
                found.from_config(config)
                if is_class
                else keras.metrics.MeanMetricWrapper(found, **config)
            )
            self._require_additive()

    def _state(self, truth: Values, output: Values) -> Values:
        self._metric.reset_state()
        truth, output = (ops.convert_to_tensor(each, "float32") for each in (truth, output))
        self._metric.update_state(self._form(truth), output)
        parts = [np.ravel(ops.convert_to_numpy(each)) for each in self._metric.variables]
        return np.concatenate([np.zeros(0), *parts], dtype=np.float64)

    def _require_additive(self) -> None:
        generator, shape = np.random.default_rng(0), self.answer.shape or [1]
        truth, output = generator.uniform(0.05, 0.95, (2, 48, *shape))
        if self.answer.family == "binary":
            truth = truth.round()
        elif self.answer.family != "regression":
            truth = (truth == truth.max(axis=-1, keepdims=True)).astype(np.float64)
            output /= output.sum(axis=-1, keepdims=True)
        parts = [self._state(truth[rows], output[rows]) for rows in (slice(17), slice(17, None))]
        whole = self._state(truth, output)
        if not (whole.size and np.allclose(np.sum(parts, axis=0), whole, rtol=1e-3, atol=1e-5)):
            raise MadgpuError(
                f"the metric {self.class_name} cannot be added up over segments, because its "
                "variables are not sums over rows; keep only sums in them, or compute it in SQL "
                "from predict's output",
                NOT_SUPPORTED,
            )
        self._size = whole.size

    def tally(self, scored: Scored) -> Values:
        known, shape = scored.known, self.answer.shape or [1]
        if not known.any():
            return np.zeros(self._size)
        return self._state(
            *(each[known].reshape(-1, *shape) for each in (scored.expected, scored.raw))
        )

    def result(self, tally: Values) -> float:
        variables = self._metric.variables
        bounds = np.cumsum([math.prod(each.shape) for each in variables])
        for variable, values in zip(variables, np.split(tally, bounds)):
            variable.assign(values.reshape(variable.shape).astype(variable.dtype))
        with explained(f"the metric {self.class_name} must give one number"):
            return float(ops.convert_to_numpy(self._metric.result()).item())
