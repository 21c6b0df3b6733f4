import struct

import pytest
from tensorboardX.proto.event_pb2 import Event

from madgpu.cli.main import main


def scalars(run):
    """By tag: each step's value."""
    (file,), found = run.iterdir(), {}
    data = file.read_bytes()
    while data:
        # A record is a length and the event, each with a checksum.
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def test_a_fits_history_replaces_the_one_written_before(client, dsn, points_model, tmp_path):
    assert client.tensorboard(points_model, tmp_path) == [
        tmp_path / "train",
        tmp_path / "validation",
    ]
    main(["tensorboard", points_model, "--output", str(tmp_path), "--dsn", dsn])
    history = client.history(points_model)
    for run, prefix in (("train", ""), ("validation", "val_")):
        assert scalars(tmp_path / run) == {
            "epoch_loss": pytest.approx({r["epoch"]: r[f"{prefix}loss"] for r in history}),
            "epoch_accuracy": pytest.approx(
                {r["epoch"]: r[f"{prefix}metrics"]["accuracy"] for r in history}
            ),
        }


def test_each_trial_of_a_search_is_a_run(client, table, points_table, tmp_path):
    trials = client.tune(table, points_table, "Side", {"learning_rate": [0.1, 0.001]}, epochs=3)
    client.tensorboard(table, tmp_path)
    for trial in trials:
        losses = scalars(tmp_path / f"trial_{trial['trial']}" / "validation")["epoch_loss"]
        assert list(losses) == [1, 2, 3] and losses[3] == pytest.approx(trial["val_loss"])
