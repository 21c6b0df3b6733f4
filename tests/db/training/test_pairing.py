"""Every loss, last activation and kind of label: sensible predictions, or a refusal up front."""

import numpy as np
import psycopg
import pytest

from madgpu.model.compile import allowed_compile
from tests.helpers.networks import dense, layer, sequential

LOSSES = [
    *allowed_compile.LOSSES,
    *(f"{name}(from_logits=True)" for name in allowed_compile.LOSSES if "entropy" in name),
]
ACTIVATIONS = ["linear", "sigmoid", "softmax", "relu", "tanh"]
# A cell that gets one of these notices is legal, but need not learn.
DOUBTS = ["will outweigh", "needs predictions above 0", "may get stuck"]
# Each column with the units of an output for it. All follow from x.
LABELS = {
    "flag": ("x > 0", [1, 2]),
    "kind": ("CASE WHEN x < -0.5 THEN 'low' WHEN x < 0.5 THEN 'mid' ELSE 'top' END", [3]),
    "amount": ("(5 + 3 * x)::float8", [1]),
    "one_hot": ("ARRAY[x > 0, x <= 0]::int[]", [2]),
    "tags": ("ARRAY[x > 0, x > 0.5, x > -0.5]", [3]),
}


@pytest.fixture(scope="module")
def grid(shared_db):
    labels = ", ".join(f"{value} AS {name}" for name, (value, _) in LABELS.items())
    rows = "SELECT i AS id, sin(i)::real AS x FROM generate_series(1, 240) i"
    shared_db.run(f"CREATE TABLE grid AS SELECT *, {labels} FROM ({rows}) t")
    return "grid"


def is_refused(db, label, **arguments):
    db.notices.clear()
    try:
        db.fit("cell", "grid", label, features="x", epochs=8, batch_size=8, **arguments)
    except psycopg.DataError as error:
        assert not db.said("epoch") and "; " in str(error), error
        return True
    return False


def assert_sensible(db, label, loss):
    rows = db.predict("cell", "grid", keep=label)
    truth, found = (np.array([row[key] for row in rows]) for key in (label, "prediction"))
    if "probabilities" in rows[0]:
        probabilities = np.array([row["probabilities"] for row in rows])
        assert 0 <= probabilities.min() <= probabilities.max() <= 1
        assert np.mean(truth == found) > 0.8
    elif loss == "CosineSimilarity":
        assert (
            np.mean(np.take_along_axis(truth, found.argmax(1)[:, None], 1) == truth.max(1)[:, None])
            > 0.8
        )
    else:
        truth = truth.astype(float)
        assert np.abs(found - truth).mean() < 0.7 * np.abs(truth - truth.mean(axis=0)).mean()


@pytest.mark.parametrize("loss", LOSSES)
def test_the_default_network_suits_every_loss(db, grid, loss):
    params = f"optimizer=Adam(0.01), loss={loss}"
    trained = []
    for label in LABELS:
        if not is_refused(db, label, compile_params=params, hidden_units=[16]):
            trained.append(label)
            if not db.said("will outweigh"):
                assert_sensible(db, label, loss)
    regression = loss in allowed_compile.LOSS_FAMILIES["regression"]
    usual = (
        ["one_hot"]
        if loss == "CosineSimilarity"
        else ["amount"]
        if regression
        else ["flag", "kind"]
    )
    assert set(usual) <= set(trained)


@pytest.mark.long
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("loss", LOSSES)
def test_each_cell_is_sensible_or_refused(db, grid, loss, activation):
    params = f"optimizer=Adam(0.01), loss={loss}"
    for label, (_, widths) in LABELS.items():
        for units in widths:
            # A relu that starts below 0 never learns, whatever the loss.
            start = {"bias_initializer": "ones"} if activation == "relu" else {}
            network = sequential([1], dense(16, "tanh"), dense(units, activation, **start))
            if is_refused(db, label, architecture=network, compile_params=params):
                continue
            if not any(map(db.said, DOUBTS)):
                assert_sensible(db, label, loss)


@pytest.mark.parametrize(
    ("label", "units", "activation", "params", "message"),
    [
        ("flag", 1, "softmax", "loss='bce'", "over one unit"),
        ("flag", 1, "relu", "loss='bce'", "takes probabilities"),
        ("flag", 1, "sigmoid", "loss='hinge'", "takes scores"),
        ("kind", 3, "softmax", "loss=CategoricalCrossentropy(from_logits=True)", "takes scores"),
        ("kind", 3, "sigmoid", "loss='kld'", "give it softmax"),
        ("amount", 1, "sigmoid", "loss='mse'", "stays within 0 to 1"),
        ("amount", 1, "linear", "loss='cosine'", "compares vectors"),
        ("tags", 3, "softmax", "loss='categorical_crossentropy'", "one class a row"),
        ("x", 1, "softplus", "loss='poisson'", "takes 0 to inf"),
    ],
)
def test_a_contradiction_is_named(db, grid, label, units, activation, params, message):
    network = sequential([1], dense(units, activation))
    with pytest.raises(psycopg.DataError, match=message):
        db.fit("cell", grid, label, features="id", architecture=network, compile_params=params)
    assert not db.said("epoch")


def test_an_output_whose_range_the_json_hides_is_checked_as_it_runs(db, grid):
    network = sequential([1], dense(1), layer("BatchNormalization"))
    with pytest.raises(psycopg.DataError, match="takes probabilities"):
        db.fit("cell", grid, "flag", features="x", architecture=network)


def test_task_may_not_contradict_the_loss(db, grid):
    with pytest.raises(psycopg.DataError, match='task is "classification", but the loss'):
        db.fit("cell", grid, "amount", task="classification", compile_params="loss='mse'")
