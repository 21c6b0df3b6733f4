"""The base class of encoders. An encoder turns one column into a network's inputs or targets."""

from __future__ import annotations

import abc
import importlib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Optional

from madgpu.common.columns import Column, Type
from madgpu.model.encoders.formulas import Formula
from madgpu.model.encoders.notations import NOTATIONS
from madgpu.model.encoders.parsing import Parser
from madgpu.model.encoders.reading import is_textual, json_text

# A column's wire is the form in which its values reach a worker: as float32, as float64, as text
# that becomes category codes, or as bytes that the worker decodes.
Wire = Literal["singles", "doubles", "codes", "raw"]
# What a worker measures on its training rows: see `worker/workloads/keras/data/statistics.py`.
Statistic = Literal["moments", "quantiles", "counts", "marks", "nothing"]
# One column's statistics from each shard that has rows.
Measured = Sequence[Mapping[str, Any]]
# A scaling is the means and the divisors. The network sees (x - mean) / divisor, or 0 where the
# divisor is 0. Each list has one value, or one for each element.
Scaling = Optional[tuple[list[float], list[float]]]
# A NumPy array with one row for each row of the table.
Array = Any

# A number beyond float32's range counts as missing.
LARGEST = 3.4e38


# What `Encoder.fit_scaling` may find wrong with a column.
ScalingProblem = Literal["constant", "flattened", "no longer constant", "uncentred"]


class Request(NamedTuple):
    """The facts that decide a new encoder's class and its initial fields."""

    # Whether the option `encode` or autofit named the choice. If not, it is fit's default.
    is_named: bool
    # Whether the column, or its JSON key, holds arrays.
    is_array: bool
    # Whether numbers are scaled by their median and quartiles.
    robust: bool
    # Whether madgpu makes the network.
    own_network: bool


class BranchSpec(NamedTuple):
    """Layers that madgpu's own networks give to some of a feature's inputs."""

    layers: Literal["lookup", "picture", "text", "sequence", "trend"]
    # The arguments of the `Branch` that makes those layers, except its position.
    arguments: tuple[Any, ...]
    # The index, among the feature's inputs, of the first input that the branch takes.
    offset: int = 0


def numpy() -> Any:
    """Imports NumPy, which only transforming rows needs. Database processes run without it."""
    return importlib.import_module("numpy")


def are_finite(values: Iterable[float]) -> bool:
    return all(map(math.isfinite, values))


@dataclass
class Encoder(abc.ABC):
    """Encodes one kind of column. The dataclass's fields are what is stored with a model.

    To add a kind, write a subclass and list it in `registry.py`. The subclass needs `kind`,
    `choice`, `plain_type`, the abstract methods, and `is_default_for` or `suits`. Everything else
    has a default.
    """

    kind: ClassVar[str]
    # The name by which the option `encode` chooses this encoder.
    choice: ClassVar[str]
    # A type that `parser` always accepts, and that can hold every value that `sql` gives.
    plain_type: ClassVar[Type]
    # Whether the option `encode` may choose this encoder for a key of a JSON column.
    reads_keys: ClassVar[bool] = False
    # The training options that change how this encoder works.
    shaped_by: ClassVar[tuple[str, ...]] = ()
    # Whether a new encoder takes its shape from the column's arrays.
    takes_column_shape: ClassVar[bool] = False
    # Whether a worker decodes the values from bytes. Their axes then have a meaning, so they must
    # not be reshaped.
    is_decoded: ClassVar[bool] = False
    # Whether the encoder's shape limits the number of bytes that a row sends to a worker.
    has_bounded_field: ClassVar[bool] = True
    # Whether NaN, an infinity or a NULL element in a numeric column makes the row incomplete.
    needs_finite_numbers: ClassVar[bool] = True
    # Whether each row has exactly one code: one of `codes`, or the code of an unseen value.
    gives_one_code: ClassVar[bool] = False
    # Whether training may meet values that the encoder has no code for.
    expects_unseen: ClassVar[bool] = False
    # Whether `expand` treats each value separately, so that one call can serve several columns.
    is_elementwise: ClassVar[bool] = False
    # Whether `parser` gives a JSON number's own value, if the encoder reads one number.
    takes_number_as_is: ClassVar[bool] = False
    # Whether a warm start of autofit's model may give the feature more inputs: see `grown`.
    grows: ClassVar[bool] = False
    # As a label: whether a prediction is one of `classes`, and not a number.
    has_classes: ClassVar[bool] = False
    # As a label: whether all its values lie between 0 and 1.
    is_from_0_to_1: ClassVar[bool] = False

    name: str
    # The shape is empty for a scalar. For an imported model, it is None until a table is read.
    shape: list[int] | None = None
    # The family of the column's type in training, if it is known.
    family: str | None = None
    # For a label: the type of its predictions.
    type_schema: str = "pg_catalog"
    type_name: str = "text"
    # True for a model of format 1, which rounded numbers to float32, and classes to 15 digits.
    rounded: bool = False
    # The column's type in training, as SQL spells it.
    declared: str | None = None
    # The column's name if it differs from `name`, and the JSON key that is read, if any.
    column: str | None = None
    key: str | None = None
    # Whether a missing value is imputed, and whether an extra input flags that it was missing.
    imputes: bool = False
    flag: bool = False
    # The keys of the objects above `key`, the outermost first.
    parents: list[str] = field(default_factory=list)
    # For numbers or dates that are written as text in a local notation: its name in `NOTATIONS`.
    notation: str | None = None

    @classmethod
    def is_default_for(cls, column: Column) -> bool:
        """Whether fit gives the column this `choice` without being asked."""
        return False

    @classmethod
    def is_usual_for(cls, column: Column) -> bool:
        """Whether autofit starts from this `choice`, and fit's errors suggest it."""
        return cls.is_default_for(column)

    @classmethod
    def suits(cls, column: Column) -> bool:
        """Whether the option `encode` may give the column this `choice`."""
        return cls.is_usual_for(column)

    @classmethod
    def serves(cls, request: Request) -> bool:
        """Whether this class is the one to use, where several have the same `choice`."""
        return True

    @classmethod
    def initial_fields(cls, request: Request) -> dict[str, Any]:
        """The fields in which a new encoder differs from the defaults, such as its shape."""
        return {}

    @property
    def column_name(self) -> str:
        return self.column or self.name

    @property
    def path(self) -> list[str]:
        """The JSON keys that lead to the value. Empty if the encoder reads the whole column."""
        return [] if self.key is None else [*self.parents, self.key]

    @property
    def size(self) -> int:
        return math.prod(self.shape or [])

    @property
    def wire_size(self) -> int:
        """How many values the column takes up in a worker's row."""
        return self.size

    @property
    def encoded_size(self) -> int:
        return math.prod(self.encoded_shape)

    @property
    def encoded_shape(self) -> list[int]:
        """The shape of one row's encoded value, as the network gets it."""
        return [math.prod(self.expanded_shape) + 1] if self.flag else self.expanded_shape

    @property
    @abc.abstractmethod
    def expanded_shape(self) -> list[int]:
        """The shape of one row's encoded value, without the flag for a missing value."""

    @property
    def scaling(self) -> Scaling:
        return None

    @property
    def usual_range(self) -> tuple[float, float] | None:
        """For a single number or time: the range beyond which a value is far outside training.

        The bounds apply to values as they reach a worker, before any scaling.
        """
        return None

    @property
    def least_usual_size(self) -> float:
        """A value that is nearer to 0 than this, and is not 0, is far outside training too."""
        return 0.0

    def is_far_outside(self, values: Array) -> Array:
        """Whether a number, or each number of an array, is far from the values of training.

        It takes values as they reach a worker. The answer is False for a missing value.
        """
        low, high = self.usual_range or (-math.inf, math.inf)
        size = abs(values)
        shrunken = (size > 0) & (size < self.least_usual_size)
        return ((values < low) | (values > high) | shrunken) & (size < LARGEST)

    @property
    def learns(self) -> bool:
        """Whether `learn` must run before the encoder is complete and its size is known."""
        return self.imputes

    @property
    @abc.abstractmethod
    def statistic(self) -> Statistic: ...

    @property
    def is_pooled(self) -> bool:
        """Whether all the elements of an array share one set of statistics."""
        return False

    @property
    def has_dates(self) -> bool:
        """Whether the values are seconds since 1970, by which rows can be ordered in time."""
        return False

    @property
    def vocabulary_size(self) -> int | None:
        """How many values the encoder has codes for, or None if it does not use codes."""
        return None

    @property
    def codes(self) -> Mapping[str, int]:
        """The code of each text that the encoder knows."""
        return {}

    @property
    def classes(self) -> list[str | None]:
        """A label's classes, in the order of the network's outputs."""
        return []

    @property
    def null_is_a_value(self) -> bool:
        """Whether NULL is a value like any other, so that a row with it is complete."""
        return False

    @property
    def needs_description(self) -> bool:
        """Whether an exported file needs all the encoder's fields, not only shape and values."""
        return True

    def read(self, column: Column) -> Column:
        """Returns the value that the encoder takes from its column, for `wire` and `sql`."""
        value = column if self.key is None else self._member(column)
        if self.notation and is_textual(value):
            value = NOTATIONS[self.notation].plain_column(value)
        return self._convert(value)

    def with_notation(self, parse: Parser) -> Parser:
        """Wraps a parser so that it first rewrites a text's local notation, as `read` does.

        Under a JSON key, a number counts as a text too.
        """
        if not self.notation:
            return parse
        plain, in_key = NOTATIONS[self.notation].plain, self.key is not None

        def rewriting(value: Any) -> Sequence[float]:
            is_text = type(value) is str or (in_key and isinstance(value, str))
            return parse(plain(value) if is_text else value)

        return rewriting

    def _member(self, column: Column) -> Column:
        return json_text(column, self.path)

    @abc.abstractmethod
    def _convert(self, column: Column) -> Column:
        """Converts the column to a type that `sql` takes. Raises MadgpuError if it cannot."""

    @abc.abstractmethod
    def wire(self, column: Column) -> Wire: ...

    @abc.abstractmethod
    def sql(self, column: Column) -> str:
        """Returns the SQL for the column's value, in the type that its wire carries."""

    @abc.abstractmethod
    def parser(self, column: Column, trusted: bool) -> Parser | None:
        """Returns a function that does for one JSON value what `read` and `sql` do for a column.

        Returns None if only SQL can read the column's type. `trusted` means that the values come
        from a column of that type. For a JSON key, the parser is given the key's value.
        """

    def learn(self, shards: Measured) -> None:
        # If no training row is missing, a flag would have weights that were never trained.
        self.flag = self.imputes and any(shard["missing"] for shard in shards)

    def indicators(self, values: Array) -> Array:
        """Returns the inputs that need no statistics. A worker reports the range of each."""
        return values[:, :0]

    def cycles(self, values: Array, with_months: bool) -> Array | None:
        """One-hot inputs for the hours, weekdays and months, if its values have them."""
        return None

    def scaling_needs_rows(self, column: Column, scale: str | float) -> bool:
        """Whether `fit_scaling` needs the statistics of the training rows."""
        return False

    def fit_scaling(
        self, column: Column, scale: str | float, shards: Measured
    ) -> list[ScalingProblem]:
        """Applies the option `scale` to a feature, and returns what the user should be told."""
        return []

    def widen_range(self, shards: Measured) -> None:
        """Extends `usual_range` over the rows of a warm start."""
        return

    def suit_text(self, written_as: str | None) -> None:
        """Adjusts the encoder to numbers or times that autofit found in text.

        For times, `written_as` is the type that they are written as.
        """
        return

    def suit_regression(self) -> None:
        """Adjusts a feature of autofit's model to a label that is a quantity."""
        return

    def use_bins(self, bins: int) -> None:
        """Takes autofit's number of bins, if the encoder can use bins and has no number yet."""
        return

    def forget_labels(self) -> None:
        """Drops what a feature has learnt about the labels, for a model with other labels."""
        return

    def branches(self) -> list[BranchSpec]:
        """The special layers for this feature in madgpu's own networks.

        If there are none, the feature's inputs go straight to the dense layers.
        """
        return []

    def grown(self, shards: Measured) -> Encoder:
        """Returns an encoder with inputs for what is new in these training rows."""
        return self

    def input_meanings(self) -> list[Hashable]:
        """Names for the feature's first inputs. A name stays the same when the feature grows."""
        return []

    def embedding_rows(self) -> list[Hashable]:
        """Names for the rows of the feature's embedding, if it gains rows as the feature grows."""
        return []

    def is_same_task(self, other: Encoder) -> bool:
        """Whether an output that was trained for the other label suits this label."""
        return type(self) is type(other) and self.name == other.name and self.size == other.size

    def follow_label(self, other: Encoder) -> None:
        """Takes over the scaling, or the order of classes, of a label with the same task."""
        return

    def true_values(self, values: Array) -> Array:
        """Converts a label's values in a worker's row to what predictions are compared with."""
        return values

    @abc.abstractmethod
    def expand(self, values: Array) -> Array:
        """Converts the values in a worker's row to the network's values, before scaling.

        NaN stands for a missing value.
        """

    def encode(self, values: Array) -> Array:
        if not self.imputes:
            return self.expand(values)
        np = numpy()
        present = abs(values) < LARGEST
        expanded = self.expand(np.where(present, values, np.nan))
        return np.hstack([expanded, ~present.all(axis=1, keepdims=True)]) if self.flag else expanded

    def formulas(self) -> list[Formula] | None:
        """Says what `expand` computes, for an ONNX graph. It is None if ONNX cannot express that.

        A scorer then calls `encode` for each row, and the column cannot be an ONNX file's input.
        """
        return None

    @property
    def stand_ins(self) -> Sequence[float]:
        """What `formulas` get in place of a missing value: one number, or one for each value."""
        return [0.0]

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns the description that madgpu.features shows."""

    def exported(self) -> Encoder:
        """Returns the encoder to use with an exported Keras file, which does its own scaling."""
        return self

    def check_stored(self) -> None:
        """Raises TypeError or ValueError for a state that madgpu could not have written."""
        texts = self.name, self.column or "", self.key or "", self.declared or "", *self.parents
        if not all(isinstance(text, str) and "\0" not in text for text in texts) or not all(
            isinstance(axis, int) and axis > 0 for axis in self.shape or []
        ):
            raise ValueError(f"bad description of column {self.name!r}")
        if self.notation not in (None, *NOTATIONS):
            raise ValueError(f"bad notation of column {self.name!r}")
