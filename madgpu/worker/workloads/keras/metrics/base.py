"""The values that metrics read, and the base class that tallies them over chunks and shards."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data.answers import Answer
from madgpu.worker.workloads.keras.data.shard import Rows

Values = NDArray[np.float64]


class Scored:
    """One output's values for some rows, with their labels.

    Each step of a sequence, and each pixel of an image, counts as a row.
    """

    def __init__(self, answer: Answer, truth: NDArray[Any], output: Rows) -> None:
        self.answer, self._truth, self._output = answer, truth, output
        self.has_classes = answer.label.has_classes
        self._width = output.size // len(output) if self.has_classes else (answer.shape or [1])[-1]
        # Whether each row has exactly one class.
        self.is_exclusive = self.has_classes or answer.family in ("sparse", "categorical")

    @functools.cached_property
    def _classes(self) -> tuple[NDArray[Any], NDArray[np.intp]]:
        if self.has_classes:
            return self.answer.classes(self._output)
        found = self._steps(self.answer.probabilities(self._output))
        return found, found.argmax(axis=1)

    def _steps(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(-1, self._width)

    @property
    def probabilities(self) -> NDArray[Any]:
        """Has a column for each class, even if the output has one unit for two classes."""
        return self._classes[0]

    @property
    def predicted(self) -> NDArray[np.intp]:
        return self._classes[1]

    @functools.cached_property
    def actual(self) -> NDArray[np.intp]:
        """Each row's true class, or -1 for a class that the model does not have."""
        if self.has_classes or self.answer.family == "sparse":
            return self._truth.ravel().astype(np.intp)
        return np.asarray(self.expected.argmax(axis=1))

    @functools.cached_property
    def one_hot(self) -> NDArray[np.bool_]:
        return np.asarray(self.actual[:, None] == np.arange(self.probabilities.shape[1]))

    @functools.cached_property
    def expected(self) -> Values:
        """The labels. Like `found` and `raw`, it has a column for each unit of the output."""
        if self.has_classes or self.answer.family == "sparse":
            return self.one_hot[:, -self._width :].astype(np.float64)
        return self._steps(self._truth).astype(np.float64)

    @functools.cached_property
    def found(self) -> Values:
        if self.answer.family == "regression":
            return self._steps(self.answer.values(self._output))
        return self.probabilities[:, -self._width :].astype(np.float64)

    @property
    def raw(self) -> Values:
        """The network's own outputs, with no sigmoid or softmax added, or a regression's values."""
        if self.answer.family == "regression":
            return self.found
        return self._steps(self._output).astype(np.float64)

    @property
    def known(self) -> NDArray[np.bool_]:
        return self.actual >= 0 if self.has_classes else np.ones(len(self.expected), bool)


class Metric(abc.ABC):
    """A metric summarizes rows in a tally, which is an array that can be merged with others."""

    def __init__(self, spec: Header, answer: Answer) -> None:
        self.class_name: str = spec["class_name"]
        self.config: Header = spec["config"]
        self.answer = answer

    @abc.abstractmethod
    def tally(self, scored: Scored) -> Values: ...

    def merge(self, tallies: Sequence[Values]) -> Values:
        return np.asarray(np.sum(tallies, axis=0))

    @abc.abstractmethod
    def result(self, tally: Values) -> float:
        """Returns the metric's value, which is NaN or infinite if the metric is undefined."""
