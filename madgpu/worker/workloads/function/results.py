"""Turns whatever a function yields or returns into Arrow tables of its declared columns."""

from __future__ import annotations

import contextlib
import datetime
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from madgpu.common import exact_json_text
from madgpu.common.errors import WRONG_TYPE, MadgpuError, suggestion
from madgpu.common.sql_names import quote
from madgpu.worker import failures
from madgpu.worker.workloads.function.fields import JSON, NUMERIC, OTHER, VECTOR, Field

_SEQUENCES = (list, tuple, range, np.ndarray)


class WrongResult(MadgpuError):
    """Its message follows the function's name in a sentence."""

    def __init__(self, message: str) -> None:
        super().__init__(message, WRONG_TYPE)


@contextlib.contextmanager
def naming(field: Field) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise WrongResult(
            f"gave a value that does not fit its column {quote(field.name)} of type "
            f"{field.declared}: {failures.summary(error)}; convert the value, or declare the "
            "column with another type"
        ) from None


def each_result(returned: Any) -> Iterable[Any]:
    if returned is None:
        return ()
    is_several = isinstance(returned, (Iterator, list, tuple, pa.RecordBatchReader))
    return returned if is_several else [returned]


def _plain(value: Any) -> Any:
    """Tensors of any framework become NumPy's arrays, and a single number becomes Python's."""
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # NumPy has no bfloat16.
        value = value.float() if str(value.dtype).endswith("bfloat16") else value
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()
    if hasattr(value, "__array__"):
        value = np.asanyarray(value)
        return value[()] if value.ndim == 0 else value
    return value


def _for_json(value: Any) -> Any:
    """Converts a value that JSON lacks, or raises a TypeError if it has no obvious form there."""
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, (datetime.date, datetime.time, uuid.UUID)):
        return str(value)
    if isinstance(value, (np.ndarray, np.generic)):
        # No type of Python's holds a long double.
        return (value.astype(float) if value.dtype == np.longdouble else value).tolist()
    if (plain := _plain(value)) is not value:
        return plain
    raise TypeError(f"JSON has no form for a value of type {type(value).__name__}")


def _as_json(value: Any) -> str:
    # Only the second way can write a Decimal, but it takes several times as long.
    with contextlib.suppress(TypeError):
        return json.dumps(value, default=_for_json, allow_nan=False, ensure_ascii=False)
    return exact_json_text.dumps(value, _for_json, text_keys_only=False)


def _convertible(value: Any, field: Field) -> Any:
    """One value of a column, made of parts that Arrow reads without loss."""
    value = _plain(value)
    if value is None:
        return None
    if isinstance(value, _SEQUENCES) and (field.is_array or field.kind != JSON):
        element = field._replace(is_array=False) if field.kind == JSON else field
        return [_convertible(each, element) for each in value]
    if field.kind == JSON and not isinstance(value, str):
        return _as_json(value)
    return str(value) if field.kind in (NUMERIC, OTHER) else value


def _from_python(values: Sequence[Any], field: Field) -> pa.Array:
    if field.kind not in (JSON, NUMERIC, OTHER):
        with contextlib.suppress(pa.ArrowException):
            return pa.array(values)
    return pa.array([_convertible(value, field) for value in values])


def _from_numpy(values: np.typing.NDArray[Any], field: Field) -> pa.Array:
    takes_lists = field.is_array or field.kind in (VECTOR, JSON)
    if values.ndim == 2 and values.shape[1] == 1 and not takes_lists:
        values = values[:, 0]
    if values.dtype == object or field.kind == JSON or not values.size:
        return _from_python(values.tolist(), field)
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _is_one_value(value: Any, field: Field) -> bool:
    if not isinstance(value, _SEQUENCES):
        return True
    # A flat list cannot be a column of arrays, so it is one array.
    if field.kind == VECTOR or (field.is_array and field.kind != JSON):
        first = next((_plain(each) for each in value if each is not None), ())
        return not isinstance(first, (*_SEQUENCES, str) if field.kind == VECTOR else _SEQUENCES)
    return False


def _column(value: Any, field: Field) -> pa.Array | pa.ChunkedArray | pa.Scalar:
    if isinstance(value, (pa.Array, pa.ChunkedArray)):
        is_structured = field.kind == JSON and not field.is_array and pa.types.is_nested(value.type)
        return _from_python(value.to_pylist(), field) if is_structured else value
    if isinstance(value, (pd.Series, pd.Index, pd.api.extensions.ExtensionArray)):
        series = pd.Series(value)
        if series.dtype == object:
            return _from_python(series.where(series.notna(), None).tolist(), field)
        return _column(pa.array(series, from_pandas=True), field)
    if hasattr(value, "__arrow_c_stream__"):
        return _column(pa.chunked_array(value), field)
    value = _plain(value)
    if _is_one_value(value, field):
        return _from_python([value], field)[0]
    return (_from_numpy if isinstance(value, np.ndarray) else _from_python)(value, field)


def _by_name(result: Any, fields: Sequence[Field]) -> list[tuple[Any, Any]]:
    if isinstance(result, pd.DataFrame):
        # After groupby, some of the columns are levels of the index.
        wanted = {field.name for field in fields} - set(result.columns)
        levels = [name for name in result.index.names if name in wanted]
        return list((result.reset_index(levels) if levels else result).items())
    if isinstance(result, Mapping):
        return list(result.items())
    if not hasattr(result, "__arrow_c_stream__"):
        raise WrongResult(
            f"gave a value of type {type(result).__name__}; yield or return a dict of columns, an "
            "Arrow batch or table, or a DataFrame"
        )
    table = pa.table(result)
    return list(zip(table.column_names, table.columns))


def _require_names(given: list[Any], fields: Sequence[Field]) -> None:
    declared = [field.name for field in fields]
    if given == declared:
        return
    missing = [name for name in declared if name not in given]
    for name in given:
        if name not in declared:
            remedy = suggestion(str(name), missing) or "; drop the column, or declare it"
            raise WrongResult(f"gave a column {quote(str(name))} that it does not declare{remedy}")
        if given.count(name) > 1:
            raise WrongResult(f"gave the column {quote(name)} twice; drop one of them")
    if missing:
        raise WrongResult(
            f"gave no column {quote(missing[0])}; give every declared column, with None for NULL"
        )


def as_table(result: Any, fields: Sequence[Field]) -> pa.Table:
    """A single value is repeated for each row. If all are single, they make one row."""
    given = _by_name(result, fields)
    _require_names([name for name, _ in given], fields)
    values, columns = dict(given), {}
    for field in fields:
        with naming(field):
            columns[field.name] = _column(values[field.name], field)
    lengths = {len(c): name for name, c in columns.items() if not isinstance(c, pa.Scalar)}
    if len(lengths) > 1:
        listed = " and ".join(f"{count} in {quote(name)}" for count, name in lengths.items())
        raise WrongResult(f"gave columns with different numbers of rows: {listed}")
    rows = next(iter(lengths), 1)
    return pa.table(
        {name: pa.repeat(c, rows) if isinstance(c, pa.Scalar) else c for name, c in columns.items()}
    )
