"""With standard scaling, a column's offset and size do not change what is learned."""

import numpy as np
import pytest

from madgpu.model.compile import allowed_compile
from tests.helpers import networks
from tests.helpers.networks import dense, layer, sequential

# Whole numbers, which stay exact at every offset.
ROWS = "SELECT i AS id, (i * 37 % 101)::float8 AS x FROM generate_series(1, 240) i"
CHANGES = [(1e15, 1, 1e15, 0), (0, 1e-9, 1e-9, 0), (-1e9, 1e5, 3, 1e12)]


def learned(db, shift, stretch, factor, offset, **options):
    """Its predictions, back in the first units."""
    changed = f"x * {stretch} + {shift} AS x, (abs(x - 40) + 1) * {factor} + {offset} AS y"
    with db.connection.transaction(force_rollback=True):
        db.run(
            f"CREATE TABLE sized AS SELECT id, {changed} FROM ({ROWS}) t{db.distributed('BY (id)')}"
        )
        # Rows are shuffled by their content, which the changes alter.
        db.fit("sized_model", "sized", "y", epochs=3, shuffle=False, **options)
        db.run("SET LOCAL extra_float_digits = 3")
        rows = db.predict("sized_model", "sized", keep="id")
    return (np.array([row["prediction"] for row in rows]) - offset) / factor


@pytest.mark.parametrize("optimizer", allowed_compile.OPTIMIZERS)
def test_with_any_optimizer(db, optimizer):
    options = {"compile_params": f"optimizer={optimizer}", "hidden_units": [8]}
    plain = learned(db, 0, 1, 1, 0, **options)
    for change in CHANGES:
        np.testing.assert_allclose(learned(db, *change, **options), plain, atol=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"compile_params": "loss='mae'"},
        {"compile_params": "optimizer=SGD, loss='mape'"},
        {"compile_params": "optimizer=SGD, loss='poisson'"},
        {"architecture": sequential(None, dense(8, "relu"), dense(1)), "scale": "standard"},
    ],
)
def test_with_several_workers_and_other_losses(parallel, options):
    options = {**options, **parallel.several()}
    plain = learned(parallel, 0, 1, 1, 0, **options)
    for change in CHANGES[:2]:
        np.testing.assert_allclose(learned(parallel, *change, **options), plain, atol=0.1)


def test_what_was_constant_has_no_effect(db, table):
    rows = "i AS id, ARRAY[sin(i), {0}] AS v, '{0}'::text AS c, sin(i) AS y"
    table("steady", f"AS SELECT {rows.format(7)} FROM generate_series(1, 99) i")
    table("moved", f"AS SELECT {rows.format(900)} FROM generate_series(1, 99) i")
    db.fit("indifferent", "steady", "y", epochs=1)
    before, after = (
        [r["prediction"] for r in db.predict("indifferent", t)] for t in ("steady", "moved")
    )
    assert after == pytest.approx(before, abs=1e-6)
    db.run("UPDATE moved SET v[2] = id")
    db.fit("indifferent", "moved", "y", epochs=1, warm_start=True)
    assert db.said('"v" was constant when the model was first trained')


def test_ids_beside_numbers_in_one_input(db, table):
    import keras

    row = keras.Input((2,))
    embedded = keras.layers.Embedding(20, 2)(row[:, 0] - 1)
    joined = keras.layers.Concatenate()([embedded, row[:, 1:]])
    network = keras.Model(row, keras.layers.Dense(1, "sigmoid")(joined)).to_json()
    rows = "i AS id, i % 20 + 1 AS item, 1e6 + sin(i) AS x, i % 2 = 0 AS y"
    table("sliced", f"AS SELECT {rows} FROM generate_series(1, 600) i")
    options = {"architecture": network, "compile_params": "learning_rate=0.05", "scale": "standard"}
    assert db.fit("mixed", "sliced", "y", epochs=3, **options)["metrics"]["accuracy"] == 1
    db.run("UPDATE sliced SET item = 0 WHERE id = 1")
    assert [r["id"] for r in db.predict("mixed", "sliced") if r["prediction"] is None] == [1]
    assert db.said("the id 0, where the model takes whole numbers from 1 to 20")


@pytest.mark.parametrize("offset", [1e3, 1e12])
def test_an_export_agrees_or_says_why_not(db, table, offset):
    rows = f"i AS id, {offset} + sin(i) AS x, 5 AS same, 1e-6 * (3 + sin(i)) AS y"
    table("shifted", f"AS SELECT {rows} FROM generate_series(1, 99) i")
    db.fit("outbound", "shifted", "y", epochs=2)
    model = networks.from_file(db.export("outbound"))
    assert bool(db.said('cannot hold the digits in which column "x" varies')) == (offset > 1e6)
    if offset < 1e6:
        rows = db.predict("outbound", "shifted", keep="id, x")
        outputs = model.predict(np.array([[row["x"], 6] for row in rows]), verbose=0)
        np.testing.assert_allclose(outputs[:, 0], [row["prediction"] for row in rows], rtol=1e-4)


def test_a_transposed_array_is_noticed(db, table):
    table("wide", "AS SELECT array_fill(1, ARRAY[2, 3]) AS v, 1::real AS y")
    table("tall", "AS SELECT array_fill(1, ARRAY[3, 2]) AS v")
    network = sequential(None, layer("Flatten"), dense(1))
    db.fit("oriented", "wide", "y", architecture=network, epochs=1)
    db.predict("oriented", "tall")
    assert db.said("has the shape [3, 2], but in training it had [2, 3]")


def test_digits_that_float32_loses_are_noticed_without_scaling(db, table):
    table("late", "AS SELECT 1.76e9 + i AS x, 1e9 + i AS y FROM generate_series(1, 99) i")
    network = sequential(None, dense(1, kernel_initializer="zeros"))
    db.fit("blind", "late", "y", architecture=network, compile_params="learning_rate=0", epochs=1)
    assert len(db.said("varies only in digits that float32 does not hold")) == 2
