"""Gives stored columns the Arrow types that the function sees.

SQL's types do not say how many dimensions an array has, or how many digits a plain numeric has. So
every worker measures its values, and the types follow from the merged measurements.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.common.sql_names import quote
from madgpu.worker.workloads.function.fields import NO_SCALE, NUMERIC, Extent, Field
from madgpu.worker.workloads.function.records import Records, offsets_of

_DECIMAL128_DIGITS, _DECIMAL256_DIGITS = 38, 76


class _NumericScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Decimal | None:
        return None if self.value is None else Decimal(self.value.as_py())


class NumericText(pa.ExtensionType):  # type: ignore[misc]
    """Numerics that no decimal type holds as they are written. They are stored as their text.

    A plain string type would let `price * 2` repeat the text without an error.
    """

    def __init__(self) -> None:
        super().__init__(pa.string(), "madgpu.numeric")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, data: bytes) -> NumericText:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _NumericScalar

    def to_pandas_dtype(self) -> pd.ArrowDtype:
        return pd.ArrowDtype(self)

    def __hash__(self) -> int:
        return hash(self.extension_name)


def declared_extent(field: Field) -> Extent:
    found = re.match(r"numeric\((\d+),(\d+)\)", field.declared)
    return Extent(int(found[1]) - int(found[2]), [int(found[2])]) if found else Extent()


def _ends_of(numbers: pa.Array) -> list[int]:
    return sorted(set(pc.min_max(numbers).as_py().values()) - {None})


def extent_of(field: Field, stored: pa.Array) -> Extent:
    dimensions = []
    if pa.types.is_struct(stored.type):
        sizes, values = stored.flatten()
        ranks = pc.list_value_length(sizes)
        dimensions, stored = _ends_of(ranks.filter(pc.greater(ranks, 0))), values.flatten()
    if field.kind != NUMERIC:
        return Extent(dimensions=dimensions)
    texts = pc.ascii_ltrim(stored.drop_null(), "-0")
    length, point = pc.binary_length(texts).to_numpy(), pc.find_substring(texts, ".").to_numpy()
    scales = np.where(point < 0, 0, length - point - 1)
    scales[pc.ascii_is_alpha(texts).to_numpy(zero_copy_only=False)] = NO_SCALE
    digits = int(np.where(point < 0, length, point).max(initial=0))
    return Extent(digits, _ends_of(pa.array(scales)), dimensions)


def _numerics(texts: pa.Array, extent: Extent) -> pa.Array:
    scale, *others = extent.scales or [0]
    precision = max(1, extent.digits + scale)
    if others or scale == NO_SCALE or precision > _DECIMAL256_DIGITS:
        return pa.ExtensionArray.from_storage(NumericText(), texts)
    decimal = pa.decimal128 if precision <= _DECIMAL128_DIGITS else pa.decimal256
    return texts.cast(decimal(precision, scale))


def require_one_rank(field: Field, extent: Extent) -> None:
    if len(extent.dimensions) > 1:
        raise MadgpuError(
            "column {} has arrays of {} and of {} dimensions, and Arrow needs one number; cast the "
            "column to text in a view, or make its arrays alike".format(
                quote(field.name), *extent.dimensions
            ),
            BAD_DATA,
        )


def typed(field: Field, stored: pa.Array, extent: Extent) -> pa.Array:
    if not pa.types.is_struct(stored.type):
        return _numerics(stored, extent) if field.kind == NUMERIC else stored
    dimensions, flat = stored.flatten()
    values, rank = typed(field, flat.flatten(), extent), max(extent.dimensions, default=1)
    has_values = pc.list_value_length(dimensions).fill_null(0).to_numpy() > 0
    sizes = np.zeros((len(stored), rank), np.int64)
    sizes[has_values] = dimensions.flatten().to_numpy().reshape(-1, rank)
    for level in range(rank - 1, 0, -1):
        counts = np.repeat(sizes[:, level], sizes[:, :level].prod(axis=1))
        values = pa.ListArray.from_arrays(offsets_of(counts), values)
    return pa.ListArray.from_arrays(offsets_of(sizes[:, 0]), values, mask=stored.is_null())


def python_values(record: bytes, fields: Sequence[Field]) -> dict[str, Any]:
    """One record's values by name, as `to_pylist` would give them from a batch."""
    columns = Records(record).columns(np.zeros(1, np.int64), fields)
    return {
        field.name: typed(field, stored, extent_of(field, stored))[0].as_py()
        for field, stored in zip(fields, columns)
    }
