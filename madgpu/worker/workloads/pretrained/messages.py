"""What the coordinator may ask of a worker that runs a pretrained model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from madgpu.protocol import Header
from madgpu.protocol.replies import Done
from madgpu.protocol.requests import WorkerRequest
from madgpu.protocol.typed import Reply

# How a row's numbers are written: as an array, as pgvector's vector, as the columns of predict, or
# as the array from which a classifier's metrics are computed.
Form = Literal["array", "vector", "prediction", "logarithms"]


@dataclass(frozen=True)
class LoadedPretrained(Reply):
    # How many numbers the model gives for a row.
    size: int
    # How many tokens it reads, or 0 if it takes pictures.
    most_tokens: int


@dataclass(frozen=True)
class InputProblems(Reply):
    """Counts the rows that were cut, had a NULL, or could not be read."""

    cut: int
    missing: int
    unreadable: int
    # What was wrong with one of the unreadable rows.
    example: str | None


@dataclass(frozen=True)
class ExpectFiles(WorkerRequest[Done]):
    description: Header


@dataclass(frozen=True)
class WriteFiles(WorkerRequest[Done]):
    """The next piece of the model's state."""

    payload: bytes = b""


@dataclass(frozen=True)
class LoadPretrained(WorkerRequest[LoadedPretrained]):
    pass


@dataclass(frozen=True)
class OpenInputs(WorkerRequest[Done]):
    """Opens the scan. A row has the literal of its kept columns, and then a field for each input.

    An input's field is empty for NULL. Otherwise the value follows one byte that means nothing.
    """

    marker: str


@dataclass(frozen=True)
class AnswerInputs(WorkerRequest[Done]):
    """Ends the scan, and makes the model's answers the worker's result rows."""

    form: Form
    keeps: bool
    prefix: str = ""
    # The checked value of the option "chunks", or None to cut long texts.
    chunks: dict[str, int] | None = None


@dataclass(frozen=True)
class CountInputProblems(WorkerRequest[InputProblems]):
    pass
