import subprocess
import sys

import numpy as np
import psycopg
import pytest

import madgpu
from madgpu import MadgpuError


def temporary_tables(db):
    return db.value("SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema()")


def test_predictions_for_a_dataframe_have_its_order_and_index(db, points, points_model):
    before = temporary_tables(db)
    shuffled = points.sample(frac=1, random_state=0)
    guesses = madgpu.connect(db.connection).predict(points_model, shuffled.drop(columns="Side"))
    assert list(guesses.columns) == ["prediction", "confidence", "probabilities"]
    assert guesses["prediction"].equals(shuffled["Side"].rename("prediction"))
    assert temporary_tables(db) == before


@pytest.mark.parametrize("stages", [{}, {"checkpoint_every": 1}])
def test_a_fit_leaves_no_temporary_table(client, db, points, table, stages):
    before = temporary_tables(db)
    client.fit(table, points, "Side", epochs=2, validation=points[:50], **stages)
    with pytest.raises(MadgpuError, match="no column"):
        client.fit(table, points, "absent", replace=True, **stages)
    assert temporary_tables(db) == before


def test_a_plain_array_has_one_column_for_each_feature(client, points_model):
    across_and_up = np.array([[5.0, 0], [-5, 0]])
    guesses = client.predict(points_model, across_and_up)
    assert [row["prediction"] for row in guesses] == ["right", "left"]
    assert client.predict(points_model, across_and_up.tolist()) == guesses
    labels = np.array(["right", "right"])
    assert client.evaluate(points_model, (across_and_up, labels))["metrics"] == {"accuracy": 0.5}
    with pytest.raises(MadgpuError, match="each row needs 2 values"):
        client.predict(points_model, np.ones((1, 3)))


def test_predictions_for_a_table_are_returned_or_stored(client, points_model, points_table, table):
    guesses = client.predict(points_model, points_table, keep=["id", "Side"])
    assert len(guesses) == 300
    assert all(row["prediction"] == row["Side"] for row in guesses)
    assert client.predict(points_model, points_table, table) == 300
    assert client.query(f"SELECT count(*) FROM {table}") == [{"count": 300}]


def test_a_pair_may_name_its_label_and_numbers_may_be_numpys(client, points, table):
    features = points[["up"]].rename(columns={"up": "y"}).rename_axis("id")
    client.fit(table, (features, points["Side"]), "kind", epochs=np.int64(1), seed=np.int64(1))
    [model] = [model for model in client.models() if model["model"].endswith(table)]
    assert (model["features"], model["label"], model["epochs"]) == (["y"], "kind", 1)


def test_errors_speak_of_the_data_rather_than_its_temporary_table(client, points, points_model):
    with pytest.raises(MadgpuError, match=r'^the data has no column "up"'):
        client.predict(points_model, points.drop(columns="up"))


def test_a_model_can_be_inspected(db, points_model):
    client = madgpu.connect(db.connection)
    history = client.history(points_model)
    assert list(history["epoch"]) == list(range(1, 9))
    assert history["val_loss"].notna().all()
    assert client.devices_used(points_model)["rows"].sum() == 300
    assert f"public.{points_model}" in list(client.models()["model"])
    assert client.trials(points_model).empty
    assert "params" in client.trials(points_model).columns
    assert set(client.device_map(device="cpu")["device"]) == {"cpu"}


def test_keras_models_go_in_and_come_back(client, table):
    import keras

    images = np.random.default_rng(0).integers(0, 256, (60, 4, 4), dtype=np.uint8)
    labels = np.arange(60) % 3
    layers = [keras.Input((4, 4)), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    network = keras.Sequential(layers)
    top_two = keras.metrics.SparseTopKCategoricalAccuracy(2, name="top_two")
    network.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=[top_two])
    result = client.fit(table, (images, labels), architecture=network, epochs=1, scale=255)
    assert "top_two" in result["metrics"]

    def probabilities():
        return [row["probabilities"] for row in client.predict(table, images)]

    trained = client.keras_model(table)
    np.testing.assert_allclose(trained(images.astype("f4")), probabilities(), atol=1e-5)

    client.import_model(table, network, "x", "y", classes=[0, 1, 2], replace=True)
    np.testing.assert_allclose(network(images.astype("f4")), probabilities(), atol=1e-3)


def test_tune_takes_numpy_choices_and_reports_each_trial(client, points, table, capsys):
    space = {"learning_rate": np.array([1e-6, 0.05])}
    trials = client.tune(table, points, "Side", space, epochs=2, validation_split=0.2, seed=0)
    assert [trial["params"]["learning_rate"] for trial in trials if trial["best"]] == [0.05]
    assert "(2/2 done)" in capsys.readouterr().err


def test_progress_is_a_bar_in_a_terminal_and_lines_elsewhere(
    db, points_table, table, capsys, monkeypatch
):
    def shown(**settings):
        client = madgpu.connect(db.connection, **settings)
        client.fit(table, points_table, "Side", epochs=2, replace=True)
        return capsys.readouterr().err

    assert "epoch 2/2: loss" in shown()
    assert "epoch" not in shown(progress=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    bar = shown()
    assert "━" in bar
    assert "2/2" in bar
    assert "epoch 1/2: loss" not in bar


def test_warnings_are_shown_as_plain_text(db, capsys):
    client = madgpu.connect(db.connection, progress=False)
    client.query(r"DO $$BEGIN RAISE WARNING E'[red]mind\x1b[2J' USING HINT = 'the gap'; END$$")
    assert capsys.readouterr().err == "warning: [red]mind\\x1b[2J\nthe gap\n"


def test_a_server_error_has_its_message_and_code(client, points_table, table):
    with pytest.raises(MadgpuError, match=r'^unknown option "sead"; did you mean "seed"') as caught:
        client.fit(table, points_table, "Side", sead=1)
    assert caught.value.sqlstate == "22023"


def test_the_callers_transaction_is_neither_committed_nor_broken(dsn, db, table):
    exists = f"SELECT count(*) FROM pg_class WHERE relname = '{table}'"
    with psycopg.connect(dsn) as connection:
        with madgpu.connect(connection, dataframes=False) as client:
            client.load({"a": [1]}, table)
            with pytest.raises(MadgpuError):
                client.load({"a": [1, 1]}, table, replace=True, key="a")
            with pytest.raises(MadgpuError):
                client.history("no_such_model")
            with pytest.raises(MadgpuError, match="would end your transaction"):
                client.fit("client_never", table, "a", checkpoint_every=1)
        assert connection.execute(f"SELECT a FROM {table}").fetchall() == [(1,)]
        assert db.value(exists) == 0
        connection.rollback()
    assert db.value(exists) == 0


def test_a_connection_that_the_client_opened_is_closed(dsn, monkeypatch):
    monkeypatch.setenv("MADGPU_DSN", dsn)
    with madgpu.connect() as client:
        assert len(client.hosts()) >= 1
    assert client.connection.closed


WITHOUT_PANDAS = """
import sys
class NoPandas:
    def find_spec(self, name, path, target=None):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
import numpy, madgpu
with madgpu.connect(sys.argv[1]) as db:
    db.fit("pg_temp.model", (numpy.eye(4), numpy.arange(4) % 2), epochs=1)
    guesses = db.predict("pg_temp.model", numpy.eye(4))
    db.export_model("pg_temp.model")
print(type(guesses).__name__, len(guesses), {"keras", "tensorflow"} & set(sys.modules))
"""


def test_the_client_needs_neither_pandas_nor_a_framework(dsn):
    command = [sys.executable, "-c", WITHOUT_PANDAS, dsn]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.stdout == "list 4 set()\n", finished.stderr
