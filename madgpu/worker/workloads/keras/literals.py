"""Writes predictions as literals of the output table's row type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from madgpu.model.encoders.categories import Categories, as_classes
from madgpu.model.row_layout import RowLayout
from madgpu.worker.workloads.keras.data.answers import Answer, readable
from madgpu.worker.workloads.keras.data.shard import Rows, Shard
from madgpu.worker.workloads.keras.predictor import Predictor

_ROWS_PER_CHUNK = 32_768
# Nine significant digits are enough to read a float32 back exactly.
_FLOAT = b"%.9g"

# A part of a row's format string, and the lists of values that fill its placeholders.
_Fields = tuple[bytes, list[Any]]


def _quoted(value: str | None) -> bytes:
    if value is None:
        return b""
    return b'"' + value.replace("\\", "\\\\").replace('"', '""').encode() + b'"'


def _array(element: bytes, shape: list[int]) -> bytes:
    for axis in reversed(shape):
        element = b"{" + b",".join([element] * axis) + b"}"
    return b'"' + element + b'"' if shape else element


def _columns(values: NDArray[Any]) -> list[Any]:
    return list(values.T.tolist())


def _class_fields(output: Rows, answer: Answer, label: Categories) -> _Fields:
    probabilities, best = answer.classes(output)
    names = np.array([_quoted(value) for value in label.values], object)
    template = b",".join([b"%b", _FLOAT, _array(_FLOAT, [len(names)])])
    confidence = probabilities.max(axis=1).tolist()
    return template, [names[best].tolist(), confidence, *_columns(probabilities)]


def _value_fields(output: Rows, answer: Answer) -> _Fields:
    element = b"%d" if answer.is_integer else b"%r" if answer.is_double else _FLOAT
    return _array(element, answer.value_shape), _columns(answer.values(output))


class Predictions(NamedTuple):
    answers: list[Answer]

    @property
    def size(self) -> int:
        return sum(math.prod(each.shape) for each in self.answers)

    def fields(self, outputs: list[Rows]) -> tuple[_Fields, int]:
        """Returns the format string with its values, and how many table columns they fill."""
        templates, columns, count = [], [], 0
        for answer, output in zip(self.answers, outputs):
            if label := as_classes(answer.label):
                template, values = _class_fields(output, answer, label)
                count += 3
            else:
                template, values = _value_fields(output, answer)
                count += 1
            templates.append(template)
            columns += values
        return (b",".join(templates), columns), count


class Embeddings(NamedTuple):
    size: int
    as_vector: bool

    def fields(self, outputs: list[Rows]) -> tuple[_Fields, int]:
        template = _array(_FLOAT, [self.size])
        if self.as_vector:
            template = template.replace(b"{", b"[").replace(b"}", b"]")
        return (template, _columns(readable(outputs[0]))), 1


Form = Predictions | Embeddings


def _literals(predictor: Predictor, form: Form, rows: Rows, layout: RowLayout) -> list[bytes]:
    outputs, answered = predictor.outputs(rows, layout)
    (template, columns), fields = form.fields(outputs)
    literals = list(map((template + b")").__mod__, zip(*columns)))
    for row in np.flatnonzero(~answered):
        literals[row] = b"," * (fields - 1) + b")"
    return literals


def lines(predictor: Predictor, form: Form, shard: Shard, keeps: bool) -> Iterator[bytes]:
    """Yields a literal for each row. A row that cannot be predicted gets NULLs."""
    kept = shard.lines()
    batcher = predictor.batcher
    for rows in shard.chunks(
        min(_ROWS_PER_CHUNK, batcher.chunk_rows(1, 4 * (batcher.encoding.input_size + form.size)))
    ):
        for ending, record in zip(_literals(predictor, form, rows, shard.layout), kept):
            yield record[:-1] + b"," + ending if keeps else b"(" + ending
