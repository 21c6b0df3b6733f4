"""A table with every supported type, and NULLs in each column."""

import json

import numpy as np

from tests.helpers import keras_inputs

# Each is an expression of the row's number i and of r(n), a hash from 0 to 999.
COLUMNS = {
    "small": "r(1)::int2",
    "big": "r(2)::int8 * 1000000000000",
    "skewed": "exp(r(3) / 60.0)::numeric(20, 4)",
    "single": "(r(4) / 8.0)::real",
    "flag": "r(5) < 500",
    "price": "r(6)::numeric::money",
    "wait": "r(7) * interval '1 hour'",
    "city": "'city ' || r(8) % 7",
    "customer": "'c' || r(9) % 300",
    "store_id": "r(10) % 9",
    "day": "date '2023-01-01' + r(11)",
    "clock": "time '00:00' + r(12) * interval '86 s'",
    "zoned_clock": "timetz '00:00+05' + r(13) * interval '86 s'",
    "moment": "timestamp '1969-06-01' + r(14) * interval '11 hours'",
    "instant": "timestamptz '2024-01-01 00:00+00' + r(15) * interval '7 hours'",
    "token": "md5((r(16) % 5)::text)::uuid",
    "address": "('10.0.0.' || r(17) % 6)::inet",
    "network": "('10.' || r(18) % 4 || '.0.0/16')::cidr",
    "device": "('08:00:2b:01:02:0' || r(19) % 3)::macaddr",
    "tags": "(ARRAY['a', 'it''s \"b\"', NULL, 'tag ' || r(20) % 4])[1:r(21) % 5]",
    "point3": "ARRAY[r(22), NULLIF(r(23) % 10, 0), 5]::real[]",
    "doc": "json_build_object('age', r(24), 'it''s \\ odd', 'v' || r(25) % 3, 'vip', r(26) < 300,"
    " 'nested', ARRAY[1], 'k' || r(27) % 2, 1)::text::jsonb",
}
# What `keras_inputs` takes in place of these.
_AS_NUMBERS = {
    "price": "price::numeric::float8",
    "skewed": "skewed::float8",
    "point3": "point3::float8[]",
    "single": "single::float8",
    "zoned_clock": "extract(epoch FROM (zoned_clock AT TIME ZONE 'UTC')::time)::float8",
    **{
        name: f"extract(epoch FROM {name})::float8"
        for name in ("wait", "clock", "moment", "instant")
    },
    "day": "extract(epoch FROM day::timestamp)::float8",
    **{name: f"{name}::text" for name in ("token", "address", "network", "device")},
}


def hashed(expression):
    """With each r(n) written out."""
    for n in range(100):
        expression = expression.replace(f"r({n})", f"((hashtext(i || '/{n}') & 1048575) % 1000)")
    return expression


def messy_rows(first, last):
    """The label depends on the weekday, a key, a tag and whether a number is missing."""
    values = ", ".join(
        f"CASE WHEN r({40 + n}) >= 100 THEN {value} END AS {name}"
        for n, (name, value) in enumerate(COLUMNS.items())
    )
    rows = f"SELECT i AS id, {values} FROM generate_series({first}, {last}) i"
    score = (
        "coalesce((extract(isodow FROM day) > 5)::int, 0) + (skewed IS NULL)::int"
        " + coalesce(((doc ->> 'age')::int > 700)::int, "
        "0) + coalesce(('tag 1' = ANY (tags))::int, 0)"
    )
    return hashed(f"SELECT *, {score} > 0 AS y FROM ({rows}) AS t")


def keras_answers(db, model, source, directory):
    """From the exported file and its madgpu.json, in the order of id."""
    import keras

    path = directory / "model.keras"
    path.write_bytes(db.export(model))
    names = db.value("SELECT features FROM madgpu.models WHERE model = %s", f"public.{model}")
    listed = ", ".join(f"{_AS_NUMBERS[n]} AS {n}" if n in _AS_NUMBERS else f'"{n}"' for n in names)
    rows = db.column(
        f"SELECT to_json(t)::text FROM (SELECT id, {listed} FROM {source}) t ORDER BY id"
    )
    inputs = keras_inputs.inputs(path, list(map(json.loads, rows)))
    return np.asarray(keras.saving.load_model(path)(inputs))
