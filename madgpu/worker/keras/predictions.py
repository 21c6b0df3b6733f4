"""Writes predictions as literals of the output table's row type."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from madgpu.model.compile.params import expects_logits, loss_family
from madgpu.model.encoders.encoding import Label
from madgpu.protocol import PIECE_BYTES, Header
from madgpu.worker.data.batches import Encoder
from madgpu.worker.data.shard import Rows, Shard
from madgpu.worker.keras.network import Network

_ROWS_PER_CHUNK = 32_768
# Few enough that the database stores one piece while the worker makes the next.
_ROWS_PER_PIECE = 32_768
_INTEGER_BOUNDS = {"int2": 2**15 - 1, "int4": 2**31 - 1, "int8": 2**63 - 1024}
# Nine digits bring a float32 back exactly.
_FLOAT = b"%.9g"

# A piece of the row's template, and the columns that fill it in.
_Fields = tuple[bytes, list[Any]]


def _quoted(value: str | None) -> bytes:
    if value is None:
        return b""
    return b'"' + value.replace("\\", "\\\\").replace('"', '""').encode() + b'"'


def _array(element: bytes, shape: list[int]) -> bytes:
    for axis in reversed(shape):
        element = b"{" + b",".join([element] * axis) + b"}"
    return b'"' + element + b'"' if shape else element


def _columns(values: Rows) -> list[Any]:
    # PostgreSQL 9.4 refuses to read a real that is smaller than this.
    return list(np.where(np.abs(values) < 1.2e-38, 0, values).T.tolist())


def _probabilities(output: Rows, loss: Header) -> Rows:
    if expects_logits(loss):
        if output.shape[1] == 1 or loss_family(loss) == "binary":
            output = (1 + np.tanh(output / 2)) / 2
        else:
            output = np.exp(output - output.max(axis=1, keepdims=True))
            output /= output.sum(axis=1, keepdims=True)
    return np.hstack([1 - output, output]) if output.shape[1] == 1 else output


def _class_fields(output: Rows, label: Label, loss: Header) -> _Fields:
    probabilities = _probabilities(output, loss)
    names = np.array([_quoted(value) for value in label.values or []], object)
    template = b",".join([b"%b", _FLOAT, _array(_FLOAT, [len(names)])])
    best = names[probabilities.argmax(axis=1)].tolist()
    return template, [best, probabilities.max(axis=1).tolist(), *_columns(probabilities)]


def _value_fields(output: Rows, label: Label, shape: list[int], loss: Header) -> _Fields:
    if loss_family(loss) == "sparse":
        output = output.reshape(len(output), -1, shape[-1]).argmax(axis=2).astype(np.float32)
    element = _FLOAT
    bound = _INTEGER_BOUNDS.get(label.type_name.lstrip("_"))
    if bound:
        element, output = b"%d", np.clip(np.rint(output.astype(np.float64)), -bound, bound)
    return _array(element, label.shape or []), _columns(output)


def _literals(network: Network, encoder: Encoder, labels: list[Label], rows: Rows) -> list[bytes]:
    complete = np.isfinite(rows).all(axis=1)
    inputs = encoder.inputs(
        rows if complete.all() else np.nan_to_num(rows, posinf=0, neginf=0), False
    )
    outputs = network.steps.predict(inputs, network.inference_batch)
    templates, columns = [], []
    for label, output, shape, loss in zip(labels, outputs, network.output_shapes, network.losses):
        output = output.reshape(len(rows), -1)
        complete &= np.isfinite(output).all(axis=1)
        output = np.nan_to_num(output)
        if label.values is None:
            template, values = _value_fields(output, label, shape, loss)
        else:
            template, values = _class_fields(output, label, loss)
        templates.append(template)
        columns += values
    literals = list(map((b",".join(templates) + b")").__mod__, zip(*columns)))
    nulls = b"," * (sum(1 if label.values is None else 3 for label in labels) - 1) + b")"
    for row in np.flatnonzero(~complete):
        literals[row] = nulls
    return literals


def lines(
    network: Network, encoder: Encoder, labels: list[Label], shard: Shard, keeps: bool
) -> Iterator[bytes]:
    """A literal for each row. A row that cannot be predicted gets NULLs."""
    kept = shard.lines()
    for rows in shard.chunks(min(_ROWS_PER_CHUNK, encoder.chunk_rows(1))):
        for ending, record in zip(_literals(network, encoder, labels, rows), kept):
            yield record[:-1] + b"," + ending if keeps else b"(" + ending


def pieces(literals: Iterable[bytes]) -> Iterator[bytes]:
    """Joins them with zero bytes. Only a literal alone in its piece can exceed the bound."""
    piece: list[bytes] = []
    size = 0
    for literal in literals:
        if piece and (size + len(literal) > PIECE_BYTES or len(piece) == _ROWS_PER_PIECE):
            yield b"\0".join(piece)
            piece, size = [], 0
        piece.append(literal)
        size += len(literal) + 1
    if piece:
        yield b"\0".join(piece)
