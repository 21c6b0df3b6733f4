"""The Keras objects of a package that the installation allows, and of one that it does not."""

import keras
import numpy as np
import psycopg
import pytest

import madgpu
from tests.helpers import madgpu_test_objects as sample
from tests.helpers.expressions import assert_as_predict
from tests.helpers.networks import PACKAGE, dense, from_file, layer, sequential

GATED = sequential([1], layer("Gated", units=4), dense(1))


@pytest.fixture(scope="module")
def delays(shared_db):
    if PACKAGE not in shared_db.probe_coordinator("result = list(installation().packages)"):
        pytest.fail(f"install madgpu with --allow-package {PACKAGE}: see CONTRIBUTING.md")
    shared_db.run(
        "CREATE TABLE delays AS SELECT i AS id, (i % 20 / 10.0)::real AS x,"
        " (500 + i % 20 * 10 + i * 37 % 101)::real AS y FROM generate_series(1, 600) i"
    )
    return "delays"


@pytest.fixture(scope="module")
def upper_bound(shared_db, delays):
    given = "optimizer=Adam(0.03), loss=Pinball(quantile=0.9), metrics=[Covered()]"
    shared_db.fit(
        "upper_bound",
        delays,
        "y",
        architecture=GATED,
        compile_params=given,
        scale="standard",
        epochs=20,
    )
    return "upper_bound"


def test_a_custom_layer_and_loss_train_predict_score_and_export(parallel, delays, upper_bound):
    db = parallel
    assert_as_predict(db, upper_bound, delays)
    x, y, found = np.array(
        db.run(f"SELECT x, s.y, prediction FROM predicted JOIN {delays} s USING (id)").fetchall()
    ).T
    assert 0.8 < (y <= found).mean() < 0.97
    scores = db.evaluate(upper_bound, delays, **db.several())
    assert scores["loss"] == pytest.approx(
        np.maximum(0.9 * (y - found), 0.1 * (found - y)).mean(), rel=1e-3
    )
    assert scores["metrics"] == {"Covered": pytest.approx((y <= found).mean(), abs=0.002)}
    file = db.export(upper_bound)
    np.testing.assert_allclose(from_file(file)(x[:, None])[:, 0], found, rtol=1e-5)
    db.call("import_model", "bound_again", file, "x", "y")
    assert db.evaluate("bound_again", delays)["rows"] == 600
    listed = "SELECT packages FROM madgpu.models WHERE model = 'public.bound_again'"
    assert db.value(listed) == [PACKAGE]


@pytest.mark.parametrize("loss", ["brier", "sample>by_number"])
def test_a_loss_gets_classes_in_the_form_that_it_takes(db, iris, delays, loss):
    given = {"optimizer": "Adam(0.03)", "loss": loss, "metrics": ["accuracy", loss]}
    db.fit("by_package", iris, "species", compile_params=given, hidden_units=[8], strategy="hop")
    scores, rows = db.evaluate("by_package", iris), db.predict("by_package", iris, "id")
    found, actual = np.array([row["probabilities"] for row in rows]), np.eye(3).repeat(50, axis=0)
    errors = (
        np.square(found - actual).sum(axis=1) if loss == "brier" else -np.log(found[actual == 1])
    )
    assert scores["loss"] == pytest.approx(errors.mean(), rel=1e-3)
    assert scores["metrics"].pop("accuracy") > 0.9
    assert list(scores["metrics"].values()) == [pytest.approx(errors.mean(), rel=1e-3)]


def test_the_client_passes_objects_and_a_schedule(db, delays):
    inner = keras.layers.Activation("tanh")
    gated = sample.Gated(2, inner, keras.initializers.HeNormal())
    model = keras.Sequential([keras.Input([1]), gated, keras.layers.Dense(1)])
    model.compile(
        keras.optimizers.SGD(sample.Stopping(0.1, 1)), sample.Pinball(0.2), metrics=[sample.brier]
    )
    client = madgpu.connect(db.connection, progress=False)
    client.fit(
        "by_package", delays, "y", architecture=model, epochs=3, batch_size=600, replace=True
    )
    first, second, third = (row["loss"] for row in db.call("history", "by_package"))
    assert first != pytest.approx(second) and second == pytest.approx(third)


LAMBDA = layer("Lambda", function="print")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"compile_params": "metrics=[WorstError()]"}, "cannot be added up over segments"),
        ({"compile_params": "loss=Pinball(reduction='sum')"}, "can only join means"),
        ({"compile_params": "loss=Pinball(size=1)"}, "cannot make the loss.*size"),
        ({"compile_params": "loss='other>Pinball'"}, "--allow-package"),
        (
            {"architecture": sequential([1], layer("Gated", units=1, inner=LAMBDA))},
            '"Lambda" is not allowed',
        ),
        (
            {"architecture": sequential([1], {**layer("x>y"), "package": "json"})},
            'not allowed the Python package "json"',
        ),
        ({"architecture": sequential([1], {**layer("x>y"), "package": PACKAGE})}, 'had no "x>y"'),
        (
            {"architecture": sequential([1], {**layer("Gated"), "module": "json"})},
            "--allow-package",
        ),
    ],
)
def test_what_is_refused(db, delays, given, message):
    with pytest.raises(psycopg.Error, match=message):
        db.fit("by_package", delays, "y", **given)


@pytest.fixture
def not_allowed(connect, delays):
    """A connection to the server as it is without --allow-package."""
    own = connect()
    own.probe(
        "from dataclasses import replace\n"
        "GD['madgpu']._installation = replace(installation(), packages={})\n"
        "from madgpu.model.allow_lists import packages\n"
        "packages.allow({})"
    )
    return own


def test_a_host_that_lacks_the_package_says_so(db, not_allowed, delays, upper_bound):
    with pytest.raises(psycopg.Error, match='"Gated" is not allowed'):
        not_allowed.fit("by_package", delays, "y", architecture=GATED)
    for call in (
        f"evaluate('{upper_bound}', '{delays}')",
        f"predict_value('{upper_bound}', '{{\"x\": 1}}'::json)",
        f"export_model('{upper_bound}')",
    ):
        with pytest.raises(
            psycopg.Error, match=f'host .* not allowed the Python package "{PACKAGE}"'
        ):
            not_allowed.run(f"SELECT madgpu.{call}")
    assert not_allowed.call("history", upper_bound)
    for connection, ok in ((not_allowed, False), (db, True)):
        checks = [c for c in connection.call("doctor") if c["check_name"] == f"package {PACKAGE}"]
        assert checks and all(check["ok"] is ok for check in checks)


def test_no_option_or_setting_allows_a_package(db, new_role, delays):
    role = new_role()
    with pytest.raises(psycopg.Error, match="unknown option"):
        role.fit("own_model", delays, "y", allow_package="json")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        role.call("configure_host", "*", {"packages": ["json"]})
    # The worker checks for itself, so an edited model gets no further than a new one.
    role.fit("own_model", delays, "y", architecture=GATED, epochs=1)
    role.run(f"UPDATE own_model SET info = replace(info::text, '{PACKAGE}', 'json')::json")
    with pytest.raises(psycopg.Error, match='not allowed the Python package "json"'):
        role.export("own_model")
