"""A sample of a regressor's predictions beside the true values, for `plot`.

The rows are scored by SQL expressions, which also work in a read-only transaction.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from psycopg import sql

from madgpu.client.loading.dataset import Note
from madgpu.client.names import table_identifier
from madgpu.client.results import Row
from madgpu.client.session import Session
from madgpu.common import errors, sql_names
from madgpu.common.errors import MadgpuError, suggestion

MOST_POINTS = 5000
_MOST_LABELS = 4
_TIME_TYPES = ("date", "timestamp", "timestamptz")
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
# A date outside these years, such as 9999-12-31, is a placeholder.
_FIRST_YEAR, _LAST_YEAR = 1000, 3000


class Point(NamedTuple):
    actual: float
    predicted: float
    time: datetime | float | None


class Residuals(NamedTuple):
    label: str
    # The column of the points' times, if they have any.
    time: str | None
    points: list[Point]
    is_sample: bool


class _Type(NamedTuple):
    """A column's type. For a domain, this is the base type."""

    name: str
    # As in pg_type: A for an array, N for a number, S for a string.
    category: str


def _column_types(session: Session, source: str) -> dict[str, _Type]:
    rows = session.query(
        "SELECT attname::text, base.typname::text, base.typcategory::text"
        " FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type own ON own.oid = atttypid"
        " JOIN pg_catalog.pg_type base"
        " ON base.oid = CASE WHEN own.typtype = 'd' THEN own.typbasetype ELSE own.oid END"
        " WHERE attrelid = %s::pg_catalog.regclass AND attnum > 0"
        " AND pg_catalog.has_column_privilege(attrelid, attnum, 'SELECT') ORDER BY attnum",
        [table_identifier(source).as_string(session.connection)],
    ).rows
    return {row["attname"]: _Type(row["typname"], row["typcategory"]) for row in rows}


def _named(text: str, among: Mapping[str, _Type]) -> str:
    """Return the column that the text names, either exactly or by SQL's rules."""
    return text if text in among else sql_names.parse_name(text) or text


def _given_time(text: str, types: Mapping[str, _Type]) -> str:
    if (name := _named(text, types)) not in types:
        raise MadgpuError(
            f"the source has no column {sql_names.quote(text)} to take as the time"
            + (suggestion(text, types) or "; name one of its dates or timestamps"),
            errors.UNDEFINED_COLUMN,
        )
    if types[name].name not in _TIME_TYPES and types[name].category not in "NS":
        raise MadgpuError(
            f"column {sql_names.quote(name)} is of type {types[name].name}, which cannot be "
            "the time; "
            "name a date, a timestamp or a number"
        )
    return name


def _usual_time(session: Session, stored: Row, types: Mapping[str, _Type]) -> str | None:
    """Choose the validation's time column, else the model's first date, else the source's."""
    split = stored.get("validation_by")
    if isinstance(split, dict) and split.get("time") in types:
        return str(split["time"])
    dates = [name for name, each in types.items() if each.name in _TIME_TYPES]
    texts = [name for name, each in types.items() if each.category == "S"]
    own = [
        row["feature"]
        for row in session.call("features", model=stored["model"]).rows
        if row["encoding"] == "time" and row["feature"] in (*dates, *texts)
    ]
    return next(iter([*own, *dates]), None)


def _value(name: str, kind: _Type) -> sql.Composable:
    column = sql.Identifier("madgpu_sample", name)
    if kind.name in (*_TIME_TYPES, "interval"):
        seconds = "CASE WHEN pg_catalog.isfinite({0}) THEN pg_catalog.date_part('epoch', {0}) END"
        return sql.SQL(seconds).format(column)
    return sql.SQL("{}::pg_catalog.numeric").format(column) if kind.name == "money" else column


def _numbers(value: Any) -> Iterator[float]:
    """Yield a value or an array's elements as floats. Anything that is not a number is NaN."""
    if isinstance(value, list):
        for each in value:
            yield from _numbers(each)
        return
    try:
        yield float(value)
    except (TypeError, ValueError):
        yield math.nan


def _time(value: Any, kind: _Type) -> datetime | float | None:
    try:
        if kind.category == "N":
            return float(value) if math.isfinite(value) else None
        if kind.category == "S":
            time = datetime.fromisoformat(value.strip() if value else "")
        else:
            time = _EPOCH + timedelta(seconds=value)
    except (OverflowError, TypeError, ValueError):
        return None
    is_real = _FIRST_YEAR <= time.year <= _LAST_YEAR
    return time.replace(tzinfo=time.tzinfo or timezone.utc) if is_real else None


def _of_label(
    session: Session,
    stored: Row,
    source: str,
    types: Mapping[str, _Type],
    label: str,
    time: str | None,
) -> Residuals:
    labelled = sql.SQL("{} WHERE {} IS NOT NULL").format(
        table_identifier(source), sql.Identifier(label)
    )
    most_rows, is_array = MOST_POINTS, types[label].category == "A"
    if is_array:
        size = sql.SQL("SELECT pg_catalog.cardinality({}) AS size FROM {} LIMIT 1")
        for row in session.query(size.format(sql.Identifier(label), labelled)).rows:
            most_rows = max(1, MOST_POINTS // max(1, row["size"]))
    read = dict.fromkeys([*stored["features"], label, *filter(None, [time])])
    statement = sql.SQL(
        "SELECT {actual} AS actual, {time} AS time,"
        " madgpu.{function}({model}, madgpu_sample.*, {label}) AS predicted FROM"
        " (SELECT {read} FROM {labelled} ORDER BY pg_catalog.random() LIMIT {limit})"
        " AS madgpu_sample"
    ).format(
        actual=_value(label, types[label]),
        time=_value(time, types[time]) if time else sql.SQL("NULL::integer"),
        function=sql.SQL("predict_vector" if is_array else "predict_value"),
        model=stored["model"],
        label=label,
        read=sql.SQL(", ").join(map(sql.Identifier, read)),
        labelled=labelled,
        # One extra row shows whether the source has more rows than the sample.
        limit=most_rows + 1,
    )
    rows = session.query(statement).rows
    points = [
        Point(actual, predicted, _time(row["time"], types[time]) if time else None)
        for row in rows[:most_rows]
        for actual, predicted in zip(_numbers(row["actual"]), _numbers(row["predicted"]))
        if math.isfinite(actual - predicted)
    ]
    is_dated = any(point.time is not None for point in points)
    return Residuals(label, time if is_dated else None, points, len(rows) > most_rows)


def sample(
    session: Session, stored: Row, source: str, label: str | None, time: str | None, note: Note
) -> list[Residuals]:
    """Sample the residuals of the named label, or else of each numeric label of the model."""
    if stored.get("task") not in ("regression", "mixed"):
        if time is not None:
            raise MadgpuError('"time" is for the residuals of a regressor; leave it out')
        return []
    types = _column_types(session, source)
    time = _usual_time(session, stored, types) if time is None else _given_time(time, types)
    listed = label or stored["label"]
    labels = [listed] if listed in types else sql_names.split(listed, ",")
    found: list[Residuals] = []
    for name in (_named(each.strip(), types) for each in labels):
        if label and name not in types:
            raise MadgpuError(
                f"the source has no label {sql_names.quote(name)}{suggestion(name, types)}",
                errors.UNDEFINED_COLUMN,
            )
        if name not in types or types[name].name == "bytea":
            continue
        if len(found) == _MOST_LABELS:
            note(f'only {_MOST_LABELS} labels are drawn; choose another with the option "label"')
            break
        try:
            found.append(_of_label(session, stored, source, types, name, time))
        except MadgpuError as error:
            # In a model with several labels, some labels may be classes.
            if stored["task"] == "mixed" and error.sqlstate == errors.WRONG_OBJECT:
                continue
            if label or error.sqlstate == errors.CANCELLED:
                raise
            # The other reports can still be drawn: workers run models that scoring processes
            # cannot.
            note(f"the predictions of {sql_names.quote(name)} are not drawn: {error}")
    if time and any(each.points and not each.time for each in found):
        note(
            f"column {sql_names.quote(time)} has no dates that can be drawn, so the residuals are "
            "drawn against the prediction; cast it in a view, or name another as the time"
        )
    return [each for each in found if each.points]
