"""An encoder's SQL and its parser read a value alike, and a bad value counts as missing."""

import json
import math
from datetime import datetime

import pytest

from madgpu.common.columns import JSON, JSONB, TEXT, Column, Type
from madgpu.model.encoders import parsing
from madgpu.model.encoders.presence import Presence
from madgpu.model.encoders.quantities import Quantities
from madgpu.model.encoders.reading import as_seconds
from madgpu.model.encoders.tags import Tags
from madgpu.model.encoders.times import Times

OF_TEXT = {"name": "v", "shape": [], "family": "text", "imputes": True}
OF_KEY = {"name": "v.a.b", "shape": [], "column": "v", "parents": ["a"], "key": "b"}


def seconds(iso):
    return datetime.fromisoformat(f"{iso}+00:00").timestamp()


def by_sql(db, sql, kind, texts):
    source = f"(SELECT (%s::text[])[n]::{kind.name} AS v, n FROM generate_series(1, %s) n) s"
    return db.column(f"SELECT {sql} FROM {source} ORDER BY n", list(texts), len(texts))


def by_parser(encoder, column, value):
    try:
        (number,) = encoder.parser(column, True)(value)
    except parsing.NeedsZone as time:
        number = time.seconds
    return number


def assert_reads(db, encoder, kind, expected):
    column = Column("v", kind, kind.name)
    wanted = pytest.approx(
        [math.nan if x is None else x for x in expected.values()], 1e-15, 0, True
    )
    assert by_sql(db, encoder.sql(encoder.read(column)), kind, expected) == wanted
    values = [
        parsing.decode(text)
        for text in by_sql(db, "COALESCE(to_json(v)::text, 'null')", kind, expected)
    ]
    for key in encoder.path:
        values = [each.get(key) if isinstance(each, dict) else None for each in values]
    assert [by_parser(encoder, column, each) for each in values] == wanted


def nested(values):
    """The same under two keys, and objects that lack them."""
    lacking = [None, "null", "3", "[1]", "{}", '{"a": 1}', '{"a": [1]}', '{"b": 1}']
    return {json.dumps({"a": {"b": text}}): x for text, x in values.items()}, lacking


NUMBERS = {
    **{"12": 12, " -1.5\t": -1.5, ".5": 0.5, "5.": 5, "+1e3": 1000, "2.5E-120": 2.5e-120},
    **dict.fromkeys([None, "", "N/A", "?", ".", "1,5", "1e999", "1e-999", "9" * 400, "NaN", "٣"]),
}
TIMESTAMPS = {
    "2024-02-29": seconds("2024-02-29T00:00"),
    "2000/02/29": seconds("2000-02-29T00:00"),
    " 2024-03 ": seconds("2024-03-01T00:00"),
    "2024/01/02 9:05": seconds("2024-01-02T09:05"),
    "2024-01-02T9:05Z": seconds("2024-01-02T09:05"),
    "2024-12-31T23:59:59.9999999": seconds("2025-01-01T00:00"),
    "2024-01-31 14:30:00.25+05:30": seconds("2024-01-31T09:00:00.250"),
    "2024-01-31 14:30:00 -0800": seconds("2024-01-31T22:30"),
    "2024-01-31 14:30:00 UTC": seconds("2024-01-31T14:30"),
    **dict.fromkeys(["2024-02-30", "2023-02-29", "1900-02-29", "2024-04-31", "2024-13", "now"]),
    **dict.fromkeys([None, "", "0000-00-00", "2024-01-01 25:00", "2024-01-01 10:00+99", "10:00"]),
}
TIMES_OF_DAY = {
    **{"9:05": 32700, "23:59:59.5": 86399.5, "00:30+01": 84600, "12:00:00Z": 43200},
    **dict.fromkeys([None, "", "25:00", "12:60", "2024-01-01", "noon"]),
}


@pytest.mark.parametrize(
    "kind, own, expected",
    [
        (Quantities, {}, NUMBERS),
        (Times, {}, TIMESTAMPS),
        (Times, {"written_as": "timestamptz"}, TIMESTAMPS),
        (Times, {"written_as": "time"}, TIMES_OF_DAY),
    ],
)
def test_numbers_and_times_in_text_and_under_keys(db, kind, own, expected):
    objects, lacking = nested(expected)
    with db.connection.transaction(force_rollback=True):
        db.run("SET DateStyle = 'ISO, DMY'; SET TimeZone = 'Asia/Kolkata'")
        assert_reads(db, kind(**OF_TEXT, **own), TEXT, expected)
        for holder in (JSON, JSONB):
            encoder = kind(**OF_KEY, **own, imputes=True)
            assert_reads(db, encoder, holder, {**objects, **dict.fromkeys(lacking)})


def test_the_seconds_of_a_text_need_no_encoder(db):
    sql = as_seconds(Column("v", TEXT, "text", zone="Asia/Kolkata")).sql
    assert by_sql(db, sql, TEXT, TIMESTAMPS) == list(TIMESTAMPS.values())


def test_presence(db):
    texts = {None: 0, "": 0, " \t": 0, "x": 1, "null": 1}
    objects, lacking = nested({**texts, False: 1, (): 1})
    assert_reads(db, Presence(**OF_TEXT), TEXT, texts)
    assert_reads(db, Presence(**OF_KEY), JSONB, {**objects, **dict.fromkeys(lacking, 0)})
    assert_reads(db, Presence("v"), JSON, {None: 0, " null": 0, '" \\n"': 0, "{}": 1, "0": 1})
    for name, expected in {
        "float8": {None: 0, "NaN": 0, "-Infinity": 0, "0": 1},
        "point": {None: 0, "(1,2)": 1},
    }.items():
        assert_reads(db, Presence("v"), Type(0, "pg_catalog", name), expected)


@pytest.mark.parametrize("holder", [JSON, JSONB])
def test_tags_under_keys(db, holder):
    encoder, column = Tags(**OF_KEY, values=["1", "x"]), Column("v", holder, holder.name)
    objects, lacking = nested({("x", 1, None): ["x", "1", None], (): [], "x": None})
    found = by_sql(db, encoder.sql(encoder.read(column)), holder, [*objects, *lacking])
    assert [text and json.loads(text) for text in found] == [*objects.values(), *[None] * 8]
    parse = encoder.parser(column, True)
    assert [parse(parsing.decode(text)) for text in ('["x", 1, null]', "[]")] == [
        [1, 1, 3],
        [0] * 3,
    ]
    assert all(map(math.isnan, parse("x")))
