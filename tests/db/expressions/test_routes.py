"""A value gets one answer and the same notices by every route, whatever type holds it."""

import json
import random
import re

import numpy as np
import pandas as pd
import psycopg
import pytest

import madgpu
from tests.helpers.database import eventually
from tests.helpers.messy import COLUMNS as MESSY
from tests.helpers.messy import hashed

# With a gap at midnight, half an hour of summer time, a name that is also an abbreviation's, and
# a bare offset.
ZONES = ["America/Sao_Paulo", "CET", "Australia/Lord_Howe", "Asia/Kathmandu", "-7", "UTC"]
SETTINGS = {
    "DateStyle": ["ISO, MDY", "SQL, DMY", "German", "Postgres, YMD"],
    "IntervalStyle": ["postgres", "sql_standard", "iso_8601", "postgres_verbose"],
    "extra_float_digits": ["-9", "0", "3"],
    "bytea_output": ["hex", "escape"],
}
_WORD = "(ARRAY['red', 'green', 'blue', 'small', 'large', 'old', 'new'])[1 + r({}) % 7]"
_STAMP = "timestamp '2018-02-01' + r({}) * interval '7 hours'"
COLUMNS = {
    **MESSY,
    "wait": "r(7) * interval '1 hour' - interval '9 days'",
    "moment": _STAMP.format(14),
    "day": "date '2018-02-01' + r(11) % 300",
    "customer": "'c' || r(9) % 30",
    "instant": f"({_STAMP.format(15)}) AT TIME ZONE 'UTC'",
    "ancient": "CASE WHEN r(28) < 50 THEN 'infinity' ELSE date '0044-03-15 BC' + r(28) END",
    "mood": "(ARRAY['sad', 'glad'])[1 + r(29) % 2]::route_mood",
    "amount": "(r(30) / 4.0)::route_amount",
    "padded": "('p' || r(31) % 3)::char (4)",
    "half": "(r(32) % 4 / 2.0)::numeric(5, 2)",
    "holiday": "date '2018-06-01' + r(33) % 3",
    "opening": "timestamp '2018-06-01 08:00' + r(34) % 3 * interval '1 day'",
    "launch": "timestamptz '2018-06-01 08:00+00' + r(35) % 3 * interval '24 hours'",
    "term": "r(36) % 3 * interval '24 hours'",
    "visits": "ARRAY[timestamptz '2018-06-01 08:00+00' + r(37) % 3 * interval '24 hours']",
    "area": "CASE WHEN r(38) < 20 THEN 'N/A' ELSE ' ' || r(38) / 10 || '.5' END",
    "listed": f"to_char({_STAMP.format(39)}, 'YYYY-MM-DD HH24:MI:SS')",
    "note": " || ' ' || ".join(_WORD.format(n) for n in range(1, 6)),
    "coupon": "CASE WHEN r(2) < 500 THEN md5(i::text) ELSE '' END",
    "event": "json_build_object('cart', json_build_object('total', r(3), 'store', 's' || r(4) % 3),"
    f" 'at', to_char({_STAMP.format(5)}, 'YYYY-MM-DD\"T\"HH24:MI:SS+02:00'),"
    f" 'tags', ARRAY['t' || r(6) % 3])",
}
ENCODE = {
    **dict.fromkeys(["half", "holiday", "opening", "launch", "term", "visits"], "category"),
    **{"area": "number", "note": "text"},
}
_TIMES = ["timestamp", "timestamptz"]
# By column: other types that can hold its values.
RETYPED = {
    **dict.fromkeys(["small", "store_id"], ("int8", "numeric(9, 2)", "float8")),
    **dict.fromkeys(["single", "half", "amount"], ("real", "float8", "numeric")),
    **dict.fromkeys(["city", "customer", "padded"], ("char(12)", "varchar", "text")),
    **dict.fromkeys(["day", "moment", "instant", "ancient"], _TIMES),
    **dict.fromkeys(["holiday", "opening", "launch"], _TIMES),
    "clock": ["timetz"],
    "mood": ["text"],
    "network": ["cidr"],
    "tags": ["char(12)[]", "varchar[]"],
    "point3": ["float8[]", "numeric[]"],
    "note": ["char(60)"],
    "area": ["char(9)"],
    "doc": ["json"],
    "event": ["jsonb"],
}


def rows(first, count):
    values = ", ".join(
        f"CASE WHEN r({40 + n}) >= 30 THEN {value} END AS {name}"
        for n, (name, value) in enumerate(COLUMNS.items())
    )
    numbers = f"generate_series({first}, {first + count - 1}) i"
    return hashed(f"SELECT i AS id, {values}, r(1) + r(2) AS y FROM {numbers}")


@pytest.fixture(scope="module")
def model(shared_db):
    """It has hardly been trained, so that every input still moves its answer."""
    db = shared_db
    eventually(db.recovered)
    db.run("CREATE TYPE route_mood AS ENUM ('sad', 'glad'); CREATE DOMAIN route_amount AS numeric")
    db.run(f"CREATE TABLE route_rows AS {rows(1, 400)}")
    with db.connection.transaction():
        db.run("SET LOCAL TimeZone = 'Pacific/Auckland'")
        own = {"encode": ENCODE, "exclude": "id", "task": "regression", "max_seconds": 1}
        db.autofit("route_model", "route_rows", "y", **own)
    yield "route_model"
    db.run("DROP TABLE route_model, route_rows; DROP TYPE route_mood, route_amount CASCADE")


@pytest.fixture
def session(db):
    """Its settings end with it. SET LOCAL would not reach all of Greenplum's processes."""
    with db.connection.transaction(force_rollback=True):
        yield db


def notices(db):
    """Those since the last call, without the words that count the rows or name the source."""
    said = [each for each in db.notices if re.search("column|no prediction", each)]
    # Greenplum adds the segment that a notice came from.
    said = [re.sub(r" +\(seg\d+ .*\)$", "", each) for each in said]
    db.notices.clear()
    return {
        re.sub(r"^.*?(rows?( of \S+| of the data)? ha(s|ve)| is \w[^,]*,) ", "", e) for e in said
    }


def by_every_route(db, model, source):
    """By route: the predictions in the order of id, and the notices."""
    db.notices.clear()
    db.call("predict", model, source, "predicted", "id", {"replace": True})

    def exactly(sql):
        """In binary, numbers come whole under any extra_float_digits."""
        return [row[0] for row in db.connection.execute(sql, binary=True)]

    found = {"predict": (exactly("SELECT prediction FROM predicted ORDER BY id"), notices(db))}
    for route, given, relation in [
        ("table", "s", source),
        ("subquery", "s", f"(SELECT *, 1 AS unused FROM {source})"),
        ("json", "madgpu._as_json(s)", source),
        ("jsonb", "madgpu._as_json(s)::jsonb", source),
    ]:
        call = f"madgpu.predict_value('{model}', {given})"
        found[route] = exactly(f"SELECT {call} FROM {relation} s ORDER BY id"), notices(db)
    types = db.rows(
        "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute"
        " WHERE attrelid = %s::regclass AND attnum > 0",
        source,
    )
    (few,) = db.value(
        "SELECT madgpu._predict_rows(%s, %s, %s, 'id')",
        model,
        json.dumps({each["attname"]: each["format_type"] for each in types}),
        db.column(f"SELECT madgpu._as_json(s)::text FROM {source} s ORDER BY id"),
    )
    found["few rows"] = [float(row[0]) if row else None for row in few["rows"]], notices(db)
    return found


def assert_one_answer(found):
    expected, said = found["predict"]
    for route, (values, own) in found.items():
        assert values == pytest.approx(expected, rel=1e-5, abs=1e-3), route
        assert own == said, route


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 24))]
)
def test_equal_values_of_any_type_get_one_answer_under_any_settings(model, session, seed):
    db, chance, zone = session, random.Random(seed), ZONES[seed % len(ZONES)]
    db.run(f"CREATE TABLE as_trained AS {rows(1000 * (seed + 1), 60)}")
    db.run(f"SET TimeZone = '{zone}'")
    types = {name: chance.choice(own) for name, own in RETYPED.items()}
    # In the hour that the clocks skip or repeat, a time has no equal of the other type.
    for name, own in (("moment", "timestamp"), ("day", "timestamp"), ("instant", "timestamptz")):
        there_and_back = f"{name}::{types[name]}::{own}"
        db.run(f"UPDATE as_trained SET {name} = NULL WHERE {there_and_back} <> {name}")
    casts = ", ".join(f"{name}::{types[name]}" if name in types else name for name in COLUMNS)
    db.run(f"CREATE TABLE retyped AS SELECT id, {casts} FROM as_trained")
    expected = [row["prediction"] for row in db.predict(model, "as_trained", keep="id")]
    assert len(set(expected)) == 60
    for name, values in SETTINGS.items():
        db.run(f"SET LOCAL {name} = '{chance.choice(values)}'")
    found = by_every_route(db, model, "retyped")
    assert_one_answer(found)
    assert found["predict"] == (pytest.approx(expected, rel=1e-5, abs=1e-3), set())


def test_the_model_of_that_test_has_every_kind_of_encoder(model, db):
    info = db.value(f"SELECT info FROM {model} WHERE piece = 0")
    features = info["model"]["encoding"]["features"]
    kinds = {each["name"]: each["kind"] for each in features}
    assert {each["column"] or each["name"] for each in features} == set(COLUMNS)
    assert [kinds[name] for name in ("listed", "coupon")] == ["times", "presence"]
    of_keys = [kinds[f"event.{key}"] for key in ("cart.total", "at", "tags")]
    assert of_keys == ["quantities", "times", "tags"]


@pytest.mark.parametrize("change", ["2018-03-25", "2018-10-28"])
def test_the_routes_agree_while_the_clocks_change(model, session, change):
    session.run("SET TimeZone = 'CET'")
    step = "(id - 4) * interval '20 minutes'"
    own = {
        "moment": f"timestamptz '{change} 00:00+00' + {step}",
        "instant": f"timestamp '{change} 02:00' + {step}",
    }
    values = ", ".join(f"{own.get(name, name)} AS {name}" for name in COLUMNS)
    session.run(f"CREATE TABLE changing AS SELECT id, {values} FROM route_rows WHERE id < 12")
    assert_one_answer(by_every_route(session, model, "changing"))


def test_every_route_reports_unseen_categories_and_changed_units(model, session):
    own = {"city": "upper(city)", "store_id": "store_id + 0.5", "single": "single * 1000"}
    own |= {"big": "big / 1000", "day": "day + 3000"}
    values = ", ".join(f"{own.get(name, name)} AS {name}" for name in COLUMNS)
    session.run(f"CREATE TABLE changed AS SELECT id, {values} FROM route_rows WHERE id < 60")
    found = by_every_route(session, model, "changed")
    assert {re.search('column "(.*?)"', each)[1] for each in found["table"][1]} == set(own)
    assert_one_answer(found)


def test_a_category_of_another_type_in_a_subquery_is_read_as_in_a_table(model, session):
    own = {"city": "id", "customer": "flag", "store_id": "store_id::text"}
    values = ", ".join(f"{own.get(name, name)} AS {name}" for name in COLUMNS)
    session.run(f"CREATE VIEW other_types AS SELECT {values} FROM route_rows WHERE id < 40")
    answers = []
    for relation in ("other_types", "other_types", "(SELECT *, 1 AS unused FROM other_types)"):
        session.notices.clear()
        sql = f"SELECT madgpu.predict_value('{model}', s) FROM {relation} s ORDER BY 1"
        answers.append((session.column(sql), notices(session)))
    assert answers[0] == answers[1] == answers[2]
    assert sum("in training it was" in each for each in answers[0][1]) == 2


def test_a_date_equals_its_midnight_in_the_callers_time_zone(session):
    db = session
    db.run(
        "SET TimeZone = 'Europe/Berlin'; CREATE TABLE calendar AS"
        " SELECT day, extract(isodow FROM day) > 5 AS weekend"
        " FROM (SELECT date '2024-01-01' + i AS day FROM generate_series(0, 349) i) t;"
        " CREATE VIEW midnights AS SELECT date_trunc('day', day) AS day, weekend FROM calendar"
    )
    db.fit("weekend_model", "calendar", "weekend", epochs=30, encode={"day": "time"})
    for given, relation in [
        ("c", "calendar"),
        ("c", "(SELECT day, weekend, 1 AS unused FROM midnights)"),
        ("to_json(c)::jsonb", "midnights"),
    ]:
        right = f"madgpu.predict_class('weekend_model', {given}) = weekend::text"
        assert db.value(f"SELECT avg(({right})::int) FROM {relation} c") == 1
    assert db.evaluate("weekend_model", "midnights")["metrics"]["accuracy"] == 1
    client = madgpu.connect(db.connection, progress=False)
    days = pd.DataFrame({"day": pd.date_range("2024-03-29", periods=4, tz="Europe/Berlin")})
    weekend = [False, True, True, False]
    assert list(client.predict("weekend_model", days)["prediction"]) == weekend
    in_utc = [{"day": day.tz_convert("UTC")} for day in days["day"]]
    assert [client.predict_class("weekend_model", row) == "true" for row in in_utc] == weekend


def test_one_row_with_an_unseen_category_is_reported_for_autofits_model(model, db):
    row = db.value("SELECT to_json(s) FROM route_rows s WHERE id = 1")
    db.value("SELECT madgpu.predict_value(%s, %s)", model, json.dumps({**row, "city": "CITY 1"}))
    assert db.said('a row has a rare or unseen category in column "city"')


def test_a_needed_name_that_occurs_twice_is_refused(db, iris, iris_model):
    call = f"SELECT madgpu.predict_class('{iris_model}', {{}}) FROM (SELECT *, {{}} FROM {iris}) s"
    for given in ("s", "to_json(s)"):
        with pytest.raises(psycopg.errors.AmbiguousColumn, match='"pl" occurs more than once'):
            db.run(call.format(given, "9 AS pl"))
        assert set(db.column(call.format(given, "9 AS id"))) == set(
            db.column(f"SELECT species FROM {iris}")
        )
    row = pd.Series(np.ones(5), ["sl", "sw", "pl", "pw", "pl"])
    with pytest.raises(madgpu.MadgpuError, match='"pl" occurs more than once'):
        madgpu.connect(db.connection, progress=False).predict_class(iris_model, row)
