"""Finds out whether a source's rows are dated events, and whether they come in groups."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

from madgpu.common.columns import FLOATS, INTEGERS, Column
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime.session import Row
from madgpu.model.autofit import column_names
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.dividers import DATES
from madgpu.model.encoders.reading import as_seconds
from madgpu.model.encoding import Encoding

# A column can be the time of events only if at least this share of the rows have a value.
_FILLED = 0.9

_MOST_COLUMNS, _SCANNED_ROWS, _SAMPLE_ROWS = 40, 200_000, 20_000
# A column whose name does not suggest an entity needs this many groups, and the labels within its
# groups must agree this much.
_MANY_GROUPS, _AGREEMENT = 100, 0.2
# Two columns may also repeat together because one follows from the other, as a price does from
# minutes. So the labels must agree more for such a pair.
_AGREEMENT_OF_PAIRS = 0.8
_FEWEST_GROUPS, _REPEATING = 5, 0.1


def may_date_events(feature: Encoder) -> bool:
    return feature.has_dates and column_names.may_date_events(feature.name)


async def event_time(source: Source, encoding: Encoding) -> Column | None:
    """Returns the first date column that nearly every row has, converted to seconds.

    Features are tried before the source's other columns.
    """
    used = {each.column_name for each in encoding.columns(labelled=True)}
    columns = [
        replace(source.read_by(each), name=each.name)
        for each in encoding.features
        if may_date_events(each)
    ]
    columns += [
        as_seconds(each)
        for each in source.columns.values()
        if each.type.builtin_name in DATES and each.readable and each.name not in used
        if column_names.may_date_events(each.name)
    ]
    tests = [
        f"pg_catalog.count({each.sql}) >= {_FILLED} * pg_catalog.count(*)"
        f" AND pg_catalog.min({each.sql}) < pg_catalog.max({each.sql})"
        for each in columns[:_MOST_COLUMNS]
    ]
    if not tests:
        return None
    (row,) = await source.session.scan(
        f"SELECT ARRAY[{', '.join(tests)}] AS suit FROM {source.sql}"
    )
    return next((column for column, suits in zip(columns, row["suit"]) if suits), None)


@dataclass(frozen=True)
class Groups:
    """The groups of rows that share a column's value, estimated from a sample of its values."""

    column: Column
    is_feature: bool
    count: int
    rows: int
    # This is 0 if a group's labels are no more alike than any others, and 1 if they are all equal.
    agreement: float


def _label_as_number(source: Source, label: Encoder) -> str:
    value = label.sql(source.read_by(label))
    if label.has_classes:
        return f"(pg_catalog.hashtext({value}) & 1023)::float8"
    if label.shape or label.choice != "number":
        return "0::float8"
    return f"CASE WHEN pg_catalog.abs({value}::float8) < 1e38::float8 THEN {value}::float8 END"


async def _sizes(source: Source, values: list[str], label: str, one_in: int) -> dict[int, Row]:
    """Measures the groups that each expression in `values` forms, keyed by its position.

    It samples values and not rows, so that each sampled group stays whole.
    """
    hashes = ", ".join(f"pg_catalog.hashtext({value}::text)" for value in values)
    pairs = f"pg_catalog.generate_series(0, {len(values) - 1}), pg_catalog.unnest(ARRAY[{hashes}])"
    groups = (
        "SELECT i, pg_catalog.count(*)::float8, pg_catalog.avg(y), pg_catalog.var_pop(y)"
        f" FROM (SELECT {pairs}, {label} FROM {source.sample(_SCANNED_ROWS).sql}) AS t(i, v, y)"
        f" WHERE v % {one_in} = 0 AND y IS NOT NULL GROUP BY i, v"
    )
    found = await source.session.scan(
        "SELECT i, pg_catalog.count(*), pg_catalog.sum(n) AS total, pg_catalog.sum(n * n) AS pairs,"
        " pg_catalog.sum(n * variance) AS within, pg_catalog.sum(n * mean) AS amount,"
        f" pg_catalog.sum(n * mean * mean) AS squares FROM ({groups}) AS t(i, n, mean, variance)"
        " GROUP BY i ORDER BY i"
    )
    return {row["i"]: row for row in found}


def _agreement(sizes: Row) -> float:
    total, within = sizes["total"], sizes["within"]
    overall = (within + sizes["squares"] - sizes["amount"] ** 2 / total) / (total - 1)
    return float(1 - within / (total - sizes["count"]) / overall) if overall > 0 else 0.0


def _candidates(source: Source, encoding: Encoding, features: dict[str, Encoder]) -> list[Column]:
    labels = {each.column_name for each in encoding.labels}
    columns = [
        each
        for each in source.columns.values()
        if each.type.is_text or each.type.builtin_name in (*INTEGERS, *FLOATS, "uuid")
        if each.readable and each.name not in labels and not each.type.element
        if each.name not in features or features[each.name].choice not in ("text", "time")
    ]
    columns.sort(key=lambda each: (not column_names.is_entity(each.name), each.name in features))
    return columns[:_MOST_COLUMNS]


async def groups_in(
    source: Source, encoding: Encoding, rows: int, time: Column | None
) -> Groups | None:
    """Looks for a column that groups the rows by a customer, a patient or a similar entity.

    `time` is the column that dates the rows, if there is one.
    """
    features = {e.column_name: e for e in encoding.features if e.key is None}
    if not (columns := _candidates(source, encoding, features)):
        return None
    small = [source.column(name).sql for name, each in features.items() if each.wire_size == 1]
    values = [
        *(each.sql for each in columns),
        f"ROW({', '.join(small)})",
        time.sql if time else "0",
    ]
    one_in = math.ceil(min(rows, _SCANNED_ROWS) / _SAMPLE_ROWS)
    found = await _sizes(source, values, _label_as_number(source, encoding.labels[0]), one_in)
    copies, days = found.pop(len(columns), None), found.pop(len(columns) + 1, None)
    # Identical rows stay on one side of validation anyway, so a pair of columns counts only if its
    # groups are larger than the groups of identical rows.
    least_size = (1 + _REPEATING) * copies["total"] / copies["count"] if copies else 1
    # Two features that always repeat together, such as an income and an age, identify someone too,
    # unless they only stand for the day.
    patterns = Counter((each["count"], each["pairs"]) for each in found.values())
    if days:
        del patterns[days["count"], days["pairs"]]
    ranked = []
    for place, sizes in found.items():
        column, count, total = columns[place], sizes["count"], round(sizes["total"])
        if count < _FEWEST_GROUPS or total - count < _REPEATING * total:
            continue
        feature = features.get(column.name)
        groups = Groups(column, bool(feature), count * one_in, total * one_in, _agreement(sizes))
        is_id = feature.choice == "id" if feature else column.type.builtin_name not in FLOATS
        is_paired = patterns[count, sizes["pairs"]] > 1 and total / count > least_size
        is_paired = is_paired and groups.agreement >= _AGREEMENT_OF_PAIRS
        agrees, is_named = groups.agreement >= _AGREEMENT, column_names.is_entity(column.name)
        are_many = min(groups.count, groups.rows - groups.count) >= _MANY_GROUPS
        if is_named or ((is_id or is_paired) and agrees and are_many):
            ranked.append(((agrees, is_named, count), groups))
    return max(ranked, key=lambda each: each[0])[1] if ranked else None
