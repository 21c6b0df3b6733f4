"""The fast training loop takes whatever the checks let through."""

import pytest

from madgpu.model.compile.allowed_compile import OPTIMIZERS
from tests.helpers.networks import dense, layer, sequential

SCHEDULE = "Adam(learning_rate=CosineDecay(initial_learning_rate=0.01, decay_steps=50), clipnorm=1)"


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, SCHEDULE])
def test_an_optimizer_restarts_and_resumes_exactly(db, table, iris, optimizer):
    table("together", f"AS SELECT 0 AS place, * FROM {iris}{db.distributed('BY (place)')}")
    common = {"compile_params": f'optimizer="{optimizer}"', "features": "pl", "hidden_units": [4]}
    db.fit("varied", "together", "species", epochs=2, **common)
    at_once = db.state("varied")
    db.fit("varied", "together", "species", epochs=1, **common)
    assert db.state("varied") != at_once
    db.fit("varied", "together", "species", epochs=1, warm_start=True)
    assert db.state("varied") == at_once


@pytest.mark.parametrize(
    "layers",
    [
        [layer("Embedding", input_dim=10, output_dim=8, mask_zero=True), layer("LSTM", units=8)],
        [layer("Normalization", mean=4, variance=8), dense(8, "relu", dtype="mixed_float16")],
    ],
    ids=["recurrent", "mixed precision"],
)
def test_other_kinds_of_layer(db, table, layers):
    rows = "SELECT i AS id, ARRAY[1 + mod(i, 7), 1 + mod(i, 9), 0] AS tokens, mod(i, 9) > 4 AS late"
    table("tokens", f"AS {rows} FROM generate_series(1, 630) i")
    network = sequential([3], *layers, dense(1, "sigmoid"))
    db.fit("varied", "tokens", "late", architecture=network, compile_params="learning_rate=0.05")
    assert db.evaluate("varied", "tokens")["metrics"]["accuracy"] > 0.9


def test_metrics_that_build_their_counters_late(db, iris):
    db.fit("varied", iris, "species", compile_params="metrics=['f1_score']", epochs=2)
    pairs = [(row["species"], row["prediction"]) for row in db.predict("varied", iris)]
    by_class = [
        2 * pairs.count((name, name)) / sum(pair.count(name) for pair in pairs)
        for name in {species for species, _ in pairs}
    ]
    assert db.evaluate("varied", iris)["metrics"]["f1_score"] == pytest.approx(sum(by_class) / 3)

    db.fit("varied", iris, "pw", compile_params="metrics=['r2', 'rmse']")
    scores = db.evaluate("varied", iris)["metrics"]
    variance = db.value(f"SELECT var_pop(pw) FROM {iris}")
    assert scores["r2"] == pytest.approx(1 - scores["rmse"] ** 2 / variance, abs=1e-4)


def test_several_tags_a_row(db, table, iris):
    table("tagged", f"AS SELECT id, pl, sw, ARRAY[pl > 3, sw > 3] AS tags FROM {iris}")
    db.fit("varied", "tagged", "tags", compile_params="loss='binary_crossentropy'", epochs=40)
    rows = db.predict("varied", "tagged")
    assert sum([p > 0.5 for p in row["prediction"]] == row["tags"] for row in rows) > 130


def test_a_fits_result_can_be_stored(db, table, iris):
    call = f"madgpu.fit('logged_model', '{iris}', 'species', epochs := 1)"
    table("logged", f"AS SELECT * FROM {call}")
    assert db.value("SELECT rows FROM logged") == db.evaluate("logged_model", iris)["rows"] == 150
