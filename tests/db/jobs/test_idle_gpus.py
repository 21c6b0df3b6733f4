"""No job keeps a GPU idle that another job waits for."""

import pytest

from tests.helpers.background import BRIEF, job_of
from tests.helpers.messy import hashed

ONE_GPU = {"device": "gpu", "max_gpus": 1}


@pytest.fixture
def three_gpus(db, configure):
    """Every GPU of the cluster is one that a job of all segments takes."""
    for row in db.call("device_map", db.several()):
        configure(row["hostname"], simulated_gpus=row["segments_on_host"])


def test_autofit_takes_one_gpu_for_a_table_that_one_handles_best(db, table, three_gpus):
    table("few", hashed("AS SELECT r(1) AS x, r(1) > 500 AS y FROM generate_series(1, 2000) i"))
    fitted = db.autofit("on_one", "few", "y", max_seconds=0.01, **db.several())
    assert (fitted["gpu_workers"], fitted["cpu_workers"], fitted["rows"]) == (1, 0, 2000)


def test_a_hopping_model_frees_gpus_and_learns_the_same(db, iris, three_gpus, new_role):
    own = new_role()
    options = {"strategy": "hop", "epochs": 40, "validation_split": 0.2, "patience": 99}
    options.update(device="gpu", compile_params="optimizer=Adam(0.1)", **db.several())
    hopping = own.later("fit", "moved", iris, "species", **options)
    job_of(db, own, "running")
    db.fit("waiting", iris, "species", **ONE_GPU, **BRIEF)
    moved = hopping.result(120)
    assert own.said("2 of its workers hand their rows to the others")
    own.notices.clear()
    alone = own.fit("alone", iris, "species", **options)
    assert not own.said("hand their rows") and own.state("moved") == own.state("alone")
    assert (moved["rows"], moved["val_loss"]) == (120, pytest.approx(alone["val_loss"]))
    rows = [each["rows"] for each in own.call("devices_used", "moved")]
    assert sorted(rows) == [0, 0, 120]


def test_the_tail_of_a_search_frees_gpus(greenplum, iris, three_gpus, new_role):
    db, own = greenplum, new_role()
    space = {"learning_rate": [0.01]}
    search = own.later("tune", "tail", iris, "species", space, epochs=30, device="gpu")
    job_of(db, own, "running")
    db.fit("waiting", iris, "species", **ONE_GPU, **BRIEF)
    (trial,) = search.result(120)
    assert own.said("hand their rows to the others") and trial["val_metrics"]["accuracy"] > 0.8
    rows = [each["rows"] for each in own.call("devices_used", "tail")]
    assert max(rows) == sum(rows) == 120
