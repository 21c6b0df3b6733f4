"""A column of Python objects, as single values, as arrays or as JSON."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from madgpu.client.loading.arrow import arrow_source
from madgpu.client.loading.binary_arrays import element_type, encode_arrays, encode_lists
from madgpu.client.loading.dataset import Column, ColumnSource
from madgpu.client.loading.json_values import json_values
from madgpu.client.loading.python_values import common_type, plain_value, with_nulls

_LISTS = (list, tuple, set, np.ndarray)
_NUMPY_NUMBERS = (np.number, np.bool_)
_NONE = type(None)
_JSON_GROUPS = ((bool, np.bool_), str)


def python_source(name: str, given: Sequence[Any], *, nan_is_null: bool) -> ColumnSource:
    cells = with_nulls(given, nan_is_null=nan_is_null)
    types = set(map(type, cells)) - {_NONE}
    if not any(issubclass(each, (Mapping, *_LISTS)) for each in types):
        return _single_values(name, cells, types)
    if all(issubclass(each, _LISTS) for each in types) and (arrays := _arrays(name, cells)):
        return arrays
    return ColumnSource(Column(name, "jsonb"), cells, (len(cells),), json_values)


def _single_values(name: str, cells: list[Any], types: set[type]) -> ColumnSource:
    pandas = sys.modules.get("pandas")
    if pandas and types == {pandas.Period} and len({cell.freq for cell in cells if cell}) == 1:
        return arrow_source(name, pa.array(pandas.array(cells)))
    if _is_one_kind_of_number(types):
        # Arrow keeps the width of NumPy's numbers, and fails on an integer that is too large.
        with suppress(pa.ArrowException, OverflowError):
            return arrow_source(name, pa.array(cells))
    if types != {str}:
        cells = [plain_value(name, cell) for cell in cells]
    sql_type, convert = common_type(name, [cell for cell in cells if cell is not None])

    def values(_column: Column, rows: Sequence[Any]) -> Sequence[Any]:
        return [None if cell is None else convert(cell) for cell in rows]

    return ColumnSource(Column(name, sql_type), cells, (len(cells),), values)


def _is_one_kind_of_number(types: set[type]) -> bool:
    if len(types) != 1 or types == {np.timedelta64}:
        return False
    return types <= {int, float, bool} or issubclass(next(iter(types)), _NUMPY_NUMBERS)


def _arrays(name: str, cells: list[Any]) -> ColumnSource | None:
    """Read the lists as SQL arrays. Return None if they are ragged, or only JSON can hold them."""
    present = [cell for cell in cells if cell is not None]
    types: set[type] = set()
    shapes = {_shape(cell, types) for cell in present}
    types.discard(_NONE)
    if None in shapes or any(issubclass(each, Mapping) for each in types):
        return None
    shape = (len(cells), *(_shape(present[0], set()) or ()))
    are_plain_arrays = all(type(cell) is np.ndarray and cell.dtype != object for cell in present)
    if are_plain_arrays and len(shape) > 2 and _share_a_type(types):
        return _matrices(name, cells, element_type(name, np.result_type(*types)), shape)
    if _is_one_kind_of_number(types) or types == {int, float}:
        with suppress(pa.ArrowException, OverflowError):
            return arrow_source(name, pa.array(cells))
    rows = [None if cell is None else _plain_list(name, cell) for cell in cells]
    elements = list(_elements(rows))
    for group in _JSON_GROUPS:
        if len({isinstance(element, group) for element in elements}) > 1:
            return None
    element, convert = common_type(name, elements)

    def converted(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(converted, item))
        return None if item is None else convert(item)

    def values(_column: Column, batch: Sequence[Any]) -> Sequence[Any]:
        return encode_lists(name, converted(batch), element)

    return ColumnSource(Column(name, element + "[]"), rows, shape, values)


def _shape(cell: Any, types: set[type]) -> tuple[int, ...] | None:
    """Return a nested list's shape, or None if it is ragged. Add its elements' types to `types`."""
    if isinstance(cell, np.ndarray) and cell.dtype != object:
        types.add(cell.dtype.type)
        return cell.shape or None
    own = set(map(type, cell))
    nested = [issubclass(each, _LISTS) for each in own]
    if not any(nested):
        types |= own
        return (len(cell),)
    inner, *others = {_shape(item, types) for item in cell} if all(nested) else {None}
    return (len(cell), *inner) if inner and all(inner) and not others else None


def _share_a_type(types: set[type]) -> bool:
    """Whether NumPy has a type that holds all of these. A float cannot hold every large integer."""
    if not all(issubclass(each, _NUMPY_NUMBERS) for each in types):
        return False
    return np.result_type(*types).kind != "f" or not types & {np.int64, np.uint64}


def _matrices(name: str, cells: list[Any], element: str, shape: Sequence[int]) -> ColumnSource:
    """Read a column of matrices or images, which Arrow does not convert."""

    def values(_column: Column, rows: Sequence[Any]) -> Sequence[Any]:
        return [None if row is None else encode_arrays(name, row[None], element)[0] for row in rows]

    return ColumnSource(Column(name, element + "[]"), cells, shape, values)


def _plain_list(name: str, cell: Any) -> list[Any]:
    return [
        _plain_list(name, item) if isinstance(item, _LISTS) else plain_value(name, item)
        for item in with_nulls(list(cell), nan_is_null=False)
    ]


def _elements(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list):
            yield from _elements(item)
        elif item is not None:
            yield item
