"""Stores small models that together use every encoder, with the predictions that they give.

Run it once for each new format, on the commit that releases that format:
`python -m pytest tests/cases/make_encoders_fixture.py`. It never overwrites a fixture.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers
from psycopg import sql

from madgpu.db.coordinator.store import FORMAT
from tests.networks import to_file
from tests.pictures import as_file
from tests.sql.messy import COLUMNS, hashed

CASES = Path(__file__).parent
ROWS, TRAINING_ROWS = 36, 30
HEADER = f"""\
-- Models in format {FORMAT} that together use every encoder, and what its release predicted.
-- make_encoders_fixture.py wrote this file. Never regenerate it: add a file for each new format.
"""

WORDS = "(ARRAY['red fox', 'grüne Wiese', 'a slow boat', '東京の空', 'Old Road'])"
# These are never NULL. Each is an expression of the row's number i and of r(n), a hash.
COMPLETE = {
    "length": "(r(60) / 8.0)::real",
    "stamp": "(1700000000 + r(61) / 100.0)::float8",
    "sold": "r(62) < 500",
    "always": "7",
    "pair": "ARRAY[r(63), r(64) / 10.0]::real[]",
    "grid": "ARRAY[[r(65), r(66)], [r(67), r(68)]]::int[]",
    "colour": f"'colour ' || CASE WHEN i > {TRAINING_ROWS} THEN 9 ELSE r(69) % 3 END",
    "country": "'Peru'::text",
    "digits": "(r(70) / 4.0)::numeric(6, 2)::text",
    "note": f"{WORDS}[1 + r(71) % 5] || ' ' || {WORDS}[1 + r(72) % 5]",
    "readings": "(ARRAY[r(73), 0, r(74), r(75)]::real[])[1:1 + r(76) % 4]",
    "track": "(ARRAY[[r(77), 1], [r(78), 2], [r(79), 4]]::real[])[1:1 + r(80) % 3]",
    "visits": "(ARRAY[1 + r(81) % 9, 1 + r(82) % 9, 1 + r(83) % 9])[1:1 + r(84) % 3]",
    "three_ids": "ARRAY[1 + r(85) % 9, r(86) % 9, r(87) % 9]",
    "opened": "date '2020-01-01' + r(89)",
    "shelf": "'shelf ' || i / 2",
    "aisle": "'aisle ' || i / 2",
    "stickers": "ARRAY['new', 'lot ' || i / 2]",
    "specs": "json_build_object('volts', r(90), 'plug', 'p' || i % 2)::text::jsonb",
    "heft": "(1 + r(88) % 3)::real",
    "kind": "(ARRAY['ant', 'bee', 'cat'])[1 + i % 3]",
    "liked": "i % 2 = 0",
    "amount": "(500 + r(60) / 4.0)::float8",
    "stars": "1 + i % 4",
}
TIMES = ("day", "clock", "zoned_clock", "moment", "instant")
TINY = {"hidden_units": [2], "epochs": 2}


def make_rows(db):
    """The models train on the first rows, so that the others have values that they never saw."""
    gappy = {
        name: f"CASE WHEN r({30 + n}) >= 100 THEN {value} END"
        for n, (name, value) in enumerate(COLUMNS.items())
    }
    gappy["customer"] = "'c' || r(9) % 15"
    values = ", ".join(f"{value} AS {name}" for name, value in {**gappy, **COMPLETE}.items())
    rows = f"SELECT i AS id, {values}, NULL::bytea AS photo FROM generate_series(1, {ROWS}) i"
    db.run(hashed(f"CREATE TABLE things AS {rows}"))
    generator = np.random.default_rng(0)
    for number in range(1, ROWS + 1):
        pixels = generator.integers(256, size=(3 + number % 2, 4, 3))
        db.run("UPDATE things SET photo = %s WHERE id = %s", as_file(pixels), number)
    db.run(f"CREATE TEMP VIEW training AS SELECT * FROM things WHERE id <= {TRAINING_ROWS}")


def train_on_columns(db):
    db.fit(
        "standard",
        "training",
        "kind",
        features="length, stamp, sold, always, pair, grid, colour, country, digits",
        encode={"digits": "number"},
        weight="heft",
        class_weight={"ant": 2},
        positive="bee",
        validation_split=0.25,
        **TINY,
    )
    gaps = {"features": "small, single, flag, point3, city", "nulls": "impute"}
    db.fit("imputing", "training", "amount", **gaps, **TINY)
    db.fit("unscaled", "training", "liked", features="heft, sold", scale="none", **TINY)
    db.fit("divided", "training", "pair", features="length, grid", scale=1000, **TINY)
    kinds = dict.fromkeys(("price", "wait"), "number") | dict.fromkeys(TIMES, "time")
    kinds |= dict.fromkeys(("city", "store_id", "token", "address", "tags"), "category")
    kinds |= {"customer": "id", "doc": "keys"}
    columns = ", ".join(["big", "skewed", "point3", *kinds])
    encoded = {"features": columns, "encode": kinds, "nulls": "impute"}
    db.fit("robust", "training", "stars, amount", scale="robust", **encoded, **TINY)
    # A value whose rows are all held out is rare.
    kinds = {"opened": "time", "shelf": "category", "aisle": "id", "stickers": "category"}
    kinds["specs"] = "keys"
    encoded = {"features": ", ".join(kinds), "encode": kinds, "validation_split": 0.5}
    db.fit("without_gaps", "training", "liked", **encoded, **TINY)
    db.fit("robust_without_gaps", "training", "liked", features="length", scale="robust", **TINY)
    space = {"hidden_units": [[2], [3]]}
    db.tune("tuned", "training", "kind", space, features="length, colour", epochs=2)


def train_ensembles(db):
    # Members of the usual 128 units would take megabytes. Nothing else depends on the number.
    db.probe("installation(); sys.modules['madgpu.model.architecture.ensemble'].WIDTH = 2")
    features = "skewed, city, tags, doc, clock, customer"
    db.autofit("ensemble", "training", "liked", features=features, encode={"customer": "id"})
    db.autofit("regressing_ensemble", "training", "amount", features="length, small, flag")


def train_on_pictures_texts_and_sequences(db):
    kinds = {"note": "text", "track": "sequence"}
    # Without Adam's state, a model takes a third of the room.
    plain = {"compile_params": "optimizer=SGD(0.01)", "image_size": [2, 2]}
    features = "photo, note, track"
    db.fit("branches", "training", "kind", features=features, encode=kinds, **plain, **TINY)
    db.fit("autoencoder", "training", "photo", features="photo", **plain, **TINY)
    shapes = {"photo": (3, 3, 1), "note": (6,), "readings": (None, 1), "visits": (3,)}
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    parts = [
        layers.Flatten()(inputs["photo"]),
        mean_embedding(inputs["note"], 60),
        layers.GlobalAveragePooling1D()(layers.Masking(-9.0)(inputs["readings"])),
        mean_embedding(inputs["visits"], 10),
    ]
    output = layers.Dense(1, activation="sigmoid")(layers.Concatenate()(parts))
    db.fit(
        "own_network",
        "training",
        "liked",
        features=", ".join(shapes),
        architecture=keras.Model(inputs, output).to_json(),
        encode={"note": "text", "readings": "sequence", "visits": "sequence"},
        scale="standard",
        epochs=2,
    )


def mean_embedding(ids, count):
    return layers.GlobalAveragePooling1D()(layers.Embedding(count, 2, mask_zero=True)(ids))


def import_models(db):
    def store(name, inputs, last, features, label, classes=None, **options):
        file = to_file(keras.Model(inputs, last))
        db.call("import_model", name, file, features, label, classes, options)

    numbers, ids, picture = keras.Input((3,)), keras.Input((3,)), keras.Input((2, 2, 3))
    three = layers.Dense(3, activation="softmax")(numbers)
    store("imported", numbers, three, "pair, length", "kind", ["cat", "ant", "bee"], scale=500)
    store("imported_ids", ids, layers.Dense(1)(mean_embedding(ids, 10)), "three_ids", "heft")
    one = layers.Dense(1, activation="sigmoid")(layers.Flatten()(picture))
    liked = "photo", "liked", ["false", "true"]
    store("imported_pictures", picture, one, *liked, scale=255, label_type="boolean")
    any_size = keras.Input((None, None, 1))
    one = layers.Dense(1)(layers.GlobalAveragePooling2D()(any_size))
    store("imported_any_size", any_size, one, "photo", "heft", image_size=[3, 2])
    features = "small, single, flag, point3, city"
    db.call("import_model", "reimported", db.export("imputing"), features, "amount")


def carry_on_from_older_models(db):
    db.run((CASES / "model_format_1.sql").read_text())
    db.run((CASES / "madlib_iris.sql").read_text())
    db.run("CREATE TABLE irises AS SELECT * FROM released.probe")
    db.run("CREATE TABLE from_format_1 AS SELECT * FROM released.model")
    db.fit("from_format_1", "irises", "species", epochs=1, warm_start=True)
    db.run("CREATE TABLE madlib_irises AS SELECT * FROM madlib_iris.probe")
    db.call("import_madlib_model", "from_madlib", "madlib_iris.model")
    return {"from_format_1": "irises", "from_madlib": "madlib_irises"}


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
    keras.utils.set_random_seed(0)
    db.run("CREATE SCHEMA released_encoders; SET search_path = released_encoders")
    make_rows(db)
    train_on_columns(db)
    train_ensembles(db)
    train_on_pictures_texts_and_sequences(db)
    import_models(db)
    sources = carry_on_from_older_models(db)
    tables = ["things", *sources.values(), "cases"]
    db.run("CREATE TABLE cases (model text, source text, loss float8)")
    for name in db.column("SELECT model FROM madgpu.models WHERE model ~ '^released_encoders'"):
        model = name.partition(".")[2]
        source = sources.get(model, "things")
        db.call("predict", model, source, f"{model}_predicted", "id")
        loss = db.evaluate(model, source)["loss"]
        db.run("INSERT INTO cases VALUES (%s, %s, %s)", model, source, loss)
        tables += [model, f"{model}_predicted"]
    statements = ["CREATE SCHEMA released_encoders;\n", *(dump(db, each) for each in tables)]
    with (CASES / f"encoders_format_{FORMAT}.sql").open("x", encoding="utf-8") as file:
        file.write(HEADER + "".join(statements))
