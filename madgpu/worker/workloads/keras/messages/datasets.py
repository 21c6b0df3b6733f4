"""Messages that load a dataset into a Keras worker, divide it, and describe it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from madgpu.protocol.framing import Header
from madgpu.protocol.replies import Done, Layout, Piece
from madgpu.protocol.requests import WorkerRequest
from madgpu.protocol.typed import Reply

Purpose = Literal["train", "evaluate", "predict"]
# What happens to a row with a NULL. With "keep" the row stays, but gets no prediction.
Nulls = Literal["error", "skip", "keep"]


@dataclass(frozen=True)
class RowCounts(Reply):
    rows: int
    incomplete: int
    # For each column, the number of rows with a category or a class that the model does not have.
    unseen: dict[str, int]
    spilled: bool
    # For each column, the number of values that were too long, and that could not be decoded.
    cut: dict[str, int]
    unreadable: dict[str, int]
    # A few unreadable values, each as its column, a description, its length and its MD5.
    examples: list[tuple[str, str, int, str]]
    # For each column, the number of rows whose value is far outside the range seen in training.
    far_outside: dict[str, int]


@dataclass(frozen=True)
class ClassCounts(Reply):
    counts: list[int]


@dataclass(frozen=True)
class RepeatedRows(Reply):
    # The fields of a `holdout.Repeats`.
    repeats: Header
    # The hashes of a few distinct rows.
    examples: list[int]


@dataclass(frozen=True)
class RowHashes(Reply):
    hashes: list[int]


@dataclass(frozen=True)
class TimeQuantiles(Reply):
    # The number of rows that have a time.
    rows: int
    quantiles: list[float]


@dataclass(frozen=True)
class Levels(Reply):
    # The rows are divided into periods with about equally many rows. `times` has the mean time of
    # each period, and `span` has the first and the last time.
    times: list[float]
    span: list[float]
    # For each label, its level in each period.
    levels: dict[str, list[float]]
    # For each label, the range of the months' effects on it. The levels exclude those effects.
    seasons: dict[str, float]


@dataclass(frozen=True)
class Statistics(Reply):
    rows: int
    # The number of held-out rows in each dataset.
    held_out: dict[str, int]
    # The statistics of each column. See `../data/statistics.py`.
    columns: dict[str, Header]
    # The statistics of the validation rows, for the class labels only.
    held_out_columns: dict[str, Header]


@dataclass(frozen=True)
class Leaks(Reply):
    features: list[str]


@dataclass(frozen=True)
class Adapt(WorkerRequest[Piece]):
    """Completes a `Raw` encoder from a sample of its column, and returns its JSON."""

    encoder: Header
    # The lengths of the sample's values. The payload is those values, concatenated.
    lengths: list[int]
    own_network: bool
    # The shape of the input that takes the column, and the number of ids in the Embedding that
    # reads it.
    declared: list[int | None] | None
    ids: int | None
    image_size: list[int] | None
    standardizes: bool
    payload: bytes = b""


@dataclass(frozen=True)
class Open(WorkerRequest[Done]):
    dataset: str
    purpose: Purpose
    nulls: Nulls
    encoding: Header
    layout: Layout
    # The bytes that precede each field, in hexadecimal. See `protocol/row_buffer.py`.
    marker: str
    # For each array wire (see `model/row_layout.py`), the shape of the array that a row sends.
    shapes: dict[str, list[int]]
    # For each column, texts that SQL treats as equal to one of the model's values, with its code.
    spellings: dict[str, dict[str, int]] = field(default_factory=dict)
    # The features whose missing values do not make a row incomplete.
    optional: Sequence[str] = ()
    # The name of a label whose unseen classes each get a code of their own, from -2 downwards.
    names_unseen: str | None = None


@dataclass(frozen=True)
class Seal(WorkerRequest[RowCounts]):
    """Ends the scan."""

    # Whether the rows will be shuffled, so that the order of the scan does not matter.
    shuffle: bool = False


@dataclass(frozen=True)
class CountBelow(WorkerRequest[ClassCounts]):
    """Counts each class's rows whose key is below that class's threshold.

    `model/training/holdout.py` explains the keys.
    """

    seed: int
    # If this is None, all rows count as one class.
    label: str | None
    thresholds: list[int]
    # What a key is a hash of (`holdout.Unit`). The default is for rules stored before release
    # 0.3.0.
    unit: str = "copy"
    # For each column, how many categories it had when the rule was made. Categories that were added
    # later do not change any key.
    known: dict[str, int] = field(default_factory=dict)
    # The hashes of frequent rows. Each copy of such a row gets its own key, whatever the unit.
    frequent: Sequence[int] = ()


@dataclass(frozen=True)
class CountRepeats(WorkerRequest[RepeatedRows]):
    pass


@dataclass(frozen=True)
class HashValidation(WorkerRequest[RowHashes]):
    """Hashes a sample of the rows of a validation table."""

    rows: int


@dataclass(frozen=True)
class FindRows(WorkerRequest[RowHashes]):
    """Returns those of the hashes that belong to a row of the source."""

    hashes: list[int]


@dataclass(frozen=True)
class ListTimes(WorkerRequest[TimeQuantiles]):
    """Returns the quantiles of the time column by which rows are held out."""


@dataclass(frozen=True)
class Describe(WorkerRequest[Statistics]):
    """Splits all the source's rows again, and measures these columns on the training rows."""

    columns: Sequence[str]
    # For each dataset, the rule that holds its rows out of training. A rule has either a `cutoff`
    # or the fields of a `CountBelow`. Or it has those fields under `folds`: then all rows are both
    # trained on and validated on, by different members of an ensemble.
    holdouts: dict[str, Header] = field(default_factory=dict)


@dataclass(frozen=True)
class MeasureLevels(WorkerRequest[Levels]):
    """Finds how each numeric label's level changes over this time feature, all else equal."""

    encoding: Header
    feature: str


@dataclass(frozen=True)
class FindLeaks(WorkerRequest[Leaks]):
    """Looks for features that by themselves give away a training row's label."""
