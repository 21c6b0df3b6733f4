import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from madgpu import MadgpuError


def epochs(client, model):
    return [row["epoch"] for row in client.history(model)]


def losses(client, model):
    return [row["loss"] for row in client.history(model)]


@contextmanager
def interrupted_at(db, epoch):
    """Cancel the statement that reports this epoch. The stages before it are committed."""

    def cancel(notice):
        if notice.message_primary.startswith(f"epoch {epoch}/"):
            db.connection.cancel_safe()

    db.connection.add_notice_handler(cancel)
    try:
        with pytest.raises(MadgpuError) as caught:
            yield
    finally:
        db.connection.remove_notice_handler(cancel)
    assert caught.value.sqlstate == "57014"


def test_a_killed_fit_resumes_and_ends_with_the_full_history(
    client, dsn, points_table, table, capsys
):
    command = [sys.executable, "-m", "madgpu", "fit", table, points_table, "--label", "Side"]
    command += ["--epochs", "30", "--checkpoint-every", "4", "--replace", "--dsn", dsn]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        reached = any(line.startswith("epoch 5/30") for line in process.stderr)
        process.kill()
    assert reached
    before = losses(client, table)
    assert len(before) in range(4, 30, 4)

    result = client.fit(table, points_table, "Side", epochs=30, checkpoint_every=10, replace=True)
    assert result["epochs"] == 30
    assert epochs(client, table) == list(range(1, 31))
    assert losses(client, table)[: len(before)] == before
    assert f"resuming {table} after epoch" in capsys.readouterr().err


def test_stages_train_the_same_model_as_one_fit(client, points_table, table):
    call = {"epochs": 4, "seed": 3, "hidden_units": [4], "validation_split": 0.2, "replace": True}
    client.fit(table, points_table, "Side", **call)
    at_once = losses(client, table)
    client.fit(table, points_table, "Side", checkpoint_every=3, **call)
    assert losses(client, table) == pytest.approx(at_once, rel=1e-4)


def test_only_the_same_call_resumes(client, db, points, table, capsys):
    def fit(data=points, layer="dense", **changes):
        dense = {
            "class_name": "Dense",
            "config": {"name": layer, "units": 2, "activation": "softmax"},
        }
        architecture = json.dumps({"class_name": "Sequential", "config": {"layers": [dense]}})
        call = {"epochs": 12, "batch_size": 1, "checkpoint_every": 6, "tag": "mine", **changes}
        return client.fit(table, data, "Side", architecture=architecture, **call)

    with interrupted_at(db, 7):
        fit()
    for other_call in ({"data": points[1:]}, {"batch_size": 2}, {"epochs": 13}, {"seed": 9}):
        with pytest.raises(MadgpuError, match="unfinished fit of a call with other data"):
            fit(**other_call)
    capsys.readouterr()

    # Building a Keras model again gives its layers new names.
    assert fit(layer="dense_1", device="cpu")["epochs"] == 12
    assert "after epoch 6 of 12" in capsys.readouterr().err
    assert [m["tag"] for m in client.models() if m["model"].endswith(table)] == ["mine"]

    with pytest.raises(MadgpuError, match="already exists"):
        fit()


def test_a_direct_connection_reads_a_file_once_for_all_stages(client, db, points, table, tmp_path):
    path = tmp_path / "points.csv"
    points.to_csv(path, index=False)

    def remove(notice):
        if notice.message_primary.startswith("epoch 1/"):
            path.unlink()

    db.connection.add_notice_handler(remove)
    try:
        client.fit(table, path, "Side", epochs=2, checkpoint_every=1)
    finally:
        db.connection.remove_notice_handler(remove)
    assert not path.exists()
    assert epochs(client, table) == [1, 2]


def test_a_resumed_warm_start_keeps_its_goal(client, db, points_table, table):
    client.fit(table, points_table, "Side", epochs=1)
    call = {"epochs": 12, "batch_size": 1, "checkpoint_every": 6, "warm_start": True}
    with interrupted_at(db, 8):
        client.fit(table, points_table, "Side", **call)
    client.fit(table, points_table, "Side", **call)
    assert epochs(client, table) == list(range(1, 14))


def test_a_warm_start_of_a_damaged_model_is_an_error(client, db, points_table, table):
    client.fit(table, points_table, "Side", epochs=1)
    db.run(f"DELETE FROM {table} WHERE piece = 0")
    with pytest.raises(MadgpuError, match=table):
        client.fit(table, points_table, "Side", checkpoint_every=1, warm_start=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"checkpoint_every": 0}, "at least 1"),
        ({"checkpoint_every": 2, "patience": 3}, "patience or checkpoint_every"),
    ],
)
def test_stages_that_cannot_work_are_refused(client, points_table, table, call, message):
    with pytest.raises(MadgpuError, match=message):
        client.fit(table, points_table, "Side", **call)
