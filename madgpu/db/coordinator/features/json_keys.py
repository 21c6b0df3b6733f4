"""Finds the keys of JSON columns, with one scan for each level of nesting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from madgpu.common import limits
from madgpu.common.columns import Column
from madgpu.db.coordinator.sources.source import Source
from madgpu.model.encoders.reading import json_at

_LEVELS = 6
# At most this many keys are listed for each column and level of nesting. An object that is used as
# a map may have millions of keys.
_MOST_NAMED = 5 * limits.JSON_KEYS
# A key counts as numeric if at least this share of its scalar values are numbers.
_MOSTLY = 0.9
_SCALAR = ("number", "string", "boolean")
_KINDS = (*_SCALAR, "object", "array", "tags", "nested")


@dataclass
class Key:
    column: Column
    path: list[str]
    # How many rows have each of JSON's types. "tags" counts the arrays that start with a text or a
    # whole number, and "nested" the other arrays that have elements.
    rows: Counter[str]
    # The reason why the key cannot be a feature. It is empty if the key can be one.
    fault: str = ""

    @property
    def name(self) -> str:
        return ".".join([self.column.name, *self.path])

    @property
    def scalars(self) -> int:
        return sum(self.rows[kind] for kind in _SCALAR)

    @property
    def is_array(self) -> bool:
        return self.rows["array"] > self.scalars

    @property
    def is_number(self) -> bool:
        return self.rows["number"] >= _MOSTLY * self.scalars > 0

    @property
    def filled(self) -> int:
        return max(self.scalars, self.rows["array"])


async def _children(source: Source, parents: Sequence[Key]) -> list[tuple[Key, int]]:
    """Returns the keys inside the parents, each with its parent's position in `parents`.

    The parents' columns must be all json or all jsonb.
    """
    prefix = f"pg_catalog.{parents[0].column.type.name}"
    objects = ", ".join(json_at(each.column, each.path).sql for each in parents)
    numbered = (
        f"SELECT pg_catalog.generate_series(1, {len(parents)}), pg_catalog.unnest(ARRAY[{objects}])"
        f" FROM {source.sql} OFFSET 0"
    )
    # Greenplum cannot always plan a function of the row in FROM.
    pairs = (
        f"SELECT i, {prefix}_each(o) AS pair FROM ({numbered}) AS n(i, o)"
        f" WHERE {prefix}_typeof(o) = 'object' OFFSET 0"
    )
    first = f"CASE kind WHEN 'array' THEN {prefix}_array_element(value, 0)::text END"
    is_tag = f"""pg_catalog.textregexeq({first} COLLATE "C", '^("|-?[0-9]+$|true|false|null)')"""
    tests = {"tags": is_tag, "nested": f"NOT {is_tag}"}
    counts = ", ".join(
        f"""pg_catalog.count(CASE WHEN {tests.get(kind, f"kind = '{kind}'")} THEN 1 END)"""
        for kind in _KINDS
    )
    columns = list(dict.fromkeys(each.column.name for each in parents))
    owners = ", ".join(str(columns.index(each.column.name)) for each in parents)
    counted = (
        f'SELECT i, key COLLATE "C" AS key, pg_catalog.count(*) AS n, ARRAY[{counts}] AS counts,'
        f" (ARRAY[{owners}])[i] AS owner FROM (SELECT i, (pair).key, (pair).value,"
        f" {prefix}_typeof((pair).value) FROM ({pairs}) AS p) AS t(i, key, value, kind)"
        " GROUP BY 1, 2"
    )
    found = await source.session.scan(
        "SELECT * FROM (SELECT i, key, counts, pg_catalog.count(*) OVER (PARTITION BY owner) AS"
        " total, pg_catalog.row_number() OVER (PARTITION BY owner ORDER BY n DESC, i, key) AS place"
        f" FROM ({counted}) AS counted) AS ranked WHERE place <= {_MOST_NAMED + 1}"
    )
    children = []
    for row in sorted(found, key=lambda row: (row["i"], row["key"])):
        parent = parents[row["i"] - 1]
        key = Key(
            parent.column, [*parent.path, row["key"]], Counter(dict(zip(_KINDS, row["counts"])))
        )
        if row["place"] > _MOST_NAMED:
            fault = f"{row['total'] - _MOST_NAMED} more keys at this depth, too rare to be listed"
            key = Key(parent.column, ["*"] * len(key.path), Counter(), fault)
        elif len(row["key"]) > limits.CATEGORY_CHARACTERS:
            key.path[-1] = f"{row['key'][: limits.CATEGORY_CHARACTERS]}..."
            key.fault = f"its name has over {limits.CATEGORY_CHARACTERS} characters"
        children.append((key, row["i"] - 1))
    return children


def _fault(key: Key) -> str:
    """Says why a key without nested keys cannot be a feature, or returns an empty string."""
    if key.is_array and key.rows["nested"] > (1 - _MOSTLY) * key.rows["array"]:
        return "an array of objects, arrays or fractions; extract its values in a view"
    if key.is_array and not key.rows["tags"]:
        return "has only empty arrays"
    if key.filled > 1:
        return ""
    if key.rows["object"] > 1:
        return "has only empty objects"
    return "only one row has it" if key.filled or key.rows["object"] else "has only nulls"


def _keep_within_limit(keys: list[Key]) -> None:
    for name in {key.column.name for key in keys}:
        own = [key for key in keys if key.column.name == name and not key.fault]
        own.sort(key=lambda key: (-max(key.filled, key.rows["object"]), len(key.path), key.path))
        for key in own[limits.JSON_KEYS :]:
            key.fault = f"not among the column's {limits.JSON_KEYS} most frequent keys"


async def find(source: Source, columns: Sequence[Column], only_plain: bool = False) -> list[Key]:
    """Returns the columns' keys. A key that holds objects is replaced by the keys inside them.

    With `only_plain`, nested objects and arrays are marked with a `fault`, as unusable.
    """
    keys: list[Key] = []
    for name in ("json", "jsonb"):
        parents = [Key(each, [], Counter()) for each in columns if each.type.name == name]
        while parents:
            children = await _children(source, parents)
            fruitful = {position for _, position in children}
            keys += (
                each
                for position, each in enumerate(parents)
                if each.path and (position not in fruitful or each.filled > 1)
            )
            level = [key for key, _ in children]
            objects = [key for key in level if key.rows["object"] > 1 and not key.fault]
            for key in objects:
                if (only_plain or len(key.path) == _LEVELS) and key.scalars < 2:
                    key.fault = "an object that lies too deep; extract its values in a view"
            _keep_within_limit(objects)
            parents = [k for k in objects if not (k.fault or only_plain or len(k.path) == _LEVELS)]
            opened = set(map(id, parents))
            keys += (key for key in level if id(key) not in opened)
    for key in keys:
        if only_plain and key.is_array and key.scalars > 1:
            key.rows["array"] = 0
        elif only_plain and key.is_array:
            key.fault = key.fault or "an array; extract its values in a view"
        key.fault = key.fault or _fault(key)
    _keep_within_limit(keys)
    return sorted(keys, key=lambda key: key.path)
