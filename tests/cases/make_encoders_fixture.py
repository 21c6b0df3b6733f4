"""Stores small models with the encoders that are new in a format, and their predictions.

Rewrite its models for each new format, and run it once, before that format is released:
`python -m pytest tests/cases/make_encoders_fixture.py`. It never overwrites a fixture.
"""

from pathlib import Path

import numpy as np
from psycopg import sql

from madgpu.db.coordinator.store.model_table import FORMAT
from tests.helpers.messy import hashed
from tests.helpers.pictures import as_file

CASES = Path(__file__).parent
ROWS, TRAINING_ROWS = 70, 60
HEADER = f"""\
-- Models with the encoders that are new in format {FORMAT}, and what its release predicted.
-- make_encoders_fixture.py wrote this file. Never regenerate it: add a file for each new format.
"""
SOURCE = f"things_{FORMAT}"
# Each is an expression of the row's number i and of r(n), a hash.
COLUMNS = {
    "day": "date '2020-01-01' + 7 * i",
    "coupon": "CASE WHEN r(1) < 500 THEN md5(i::text) END",
    "area": "CASE WHEN i % 9 = 0 THEN 'N/A' ELSE (r(2) / 4.0)::numeric(6, 2)::text END",
    "seen": "'2021-03-' || 10 + r(3) % 15 || 'T' || 10 + r(4) % 9 || ':30:00+02:00'",
    "doc": "json_build_object('cart', json_build_object('total', r(5), 'tags', ARRAY['t' || i % 3],"
    " 'at', date '2022-01-01' + r(6)))::text::jsonb",
    "sales": "(100 + 5 * i + r(7) / 100.0)::float8",
}


def make_rows(db):
    """The models train on the first rows, so that the others have values that they never saw."""
    values = ", ".join(f"{value} AS {name}" for name, value in COLUMNS.items())
    rows = f"SELECT i AS id, {values}, NULL::bytea AS icon FROM generate_series(1, {ROWS}) i"
    db.run(hashed(f"CREATE TABLE {SOURCE} AS {rows}"))
    generator = np.random.default_rng(0)
    for number in range(1, ROWS + 1):
        white_on_clear = np.dstack([np.full((3, 3, 3), 255), generator.integers(256, size=(3, 3))])
        db.run(f"UPDATE {SOURCE} SET icon = %s WHERE id = %s", as_file(white_on_clear), number)
    db.run(f"CREATE TEMP VIEW training AS SELECT * FROM {SOURCE} WHERE id <= {TRAINING_ROWS}")


def train(db):
    # Members of the usual 128 units would take megabytes. Nothing else depends on the number.
    ensemble = "sys.modules['madgpu.model.architecture.ensemble'].Ensemble"
    db.probe(f"installation(); {ensemble}.__init__.__defaults__ = (2,)")
    db.autofit("trending", "training", "sales", exclude=["id", "icon"])
    plain = {"compile_params": "optimizer=SGD(0.01)", "image_size": [2, 2], "hidden_units": [2]}
    db.fit("icons", "training", "sales", features="icon", epochs=2, **plain)
    return ["trending", "icons"]


def dump(db, table):
    """Statements that PostgreSQL 9.4 takes too, under any locale."""
    columns = db.rows(
        "SELECT attname AS name, format_type(atttypid, atttypmod) AS type FROM pg_attribute"
        " WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum",
        table,
    )
    declared = ", ".join(f"{each['name']} {each['type']}" for each in columns)
    texts = ", ".join(
        each["name"] + ("::numeric::text" if each["type"] == "money" else "::text")
        for each in columns
    )
    rows = ",\n".join(
        "(" + ", ".join(sql.Literal(value).as_string().strip() for value in row) + ")"
        for row in db.run(f"SELECT {texts} FROM {table}")
    )
    name = f"released_encoders.{table}"
    return f"CREATE TABLE {name} ({declared});\nINSERT INTO {name} VALUES\n{rows};\n"


def test_write_the_fixture(db):
    db.run("CREATE SCHEMA released_encoders; SET search_path = released_encoders")
    make_rows(db)
    tables, statements = [SOURCE], []
    for model in train(db):
        db.call("predict", model, SOURCE, f"{model}_predicted", "id")
        case = f"'{model}', '{SOURCE}', {db.evaluate(model, SOURCE)['loss']!r}"
        statements.append(f"INSERT INTO released_encoders.cases VALUES ({case});\n")
        tables += [model, f"{model}_predicted"]
    statements += [dump(db, each) for each in tables]
    with (CASES / f"encoders_format_{FORMAT}.sql").open("x", encoding="utf-8") as file:
        file.write(HEADER + "".join(statements))
