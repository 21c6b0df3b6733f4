from collections import Counter

import numpy as np
import psycopg
import pytest

from tests.db.training.test_parallel import COUNTER, NUMBERED, ROWS
from tests.helpers import networks
from tests.helpers.database import eventually
from tests.helpers.networks import dense, sequential

RATES = {"learning_rate": {"low": 1e-4, "high": 0.1, "log": True}}


@pytest.fixture
def search(parallel, iris):
    def search(space, **arguments):
        arguments = {"epochs": 2, **parallel.several(), **arguments}
        return parallel.tune("tuned", iris, "species", space, **arguments)

    return search


def test_the_best_of_a_grid_becomes_the_model(parallel, search, iris):
    space = {"learning_rate": [1e-5, 0.01], "hidden_units": [[4], [16, 8]], "batch_size": [8]}
    trials = search(space, validation=iris, objective="accuracy", epochs=4)
    assert parallel.said("4 trials, 3 at a time") or parallel.greenplum
    assert len({str(trial["params"]) for trial in trials}) == 4
    assert {(trial["state"], trial["epochs"]) for trial in trials} == {("complete", 4)}
    (best,) = (trial for trial in trials if trial["best"])
    assert best["val_metrics"]["accuracy"] == max(t["val_metrics"]["accuracy"] for t in trials)
    assert best["params"]["learning_rate"] == 0.01
    result = parallel.evaluate("tuned", iris, **parallel.several())
    assert result["loss"] == pytest.approx(best["val_loss"], rel=1e-5)
    assert parallel.call("trials", "tuned") == trials
    assert len(parallel.call("history", "tuned")) == 4


def test_a_seed_reproduces_random_search(parallel, search):
    runs = [search(RATES, trials=4, seed=seed, epochs=1) for seed in (0, 0, 1)]
    points = [[trial["params"] for trial in run] for run in runs]
    assert points[0] == points[1] != points[2]
    assert parallel.said("20% of the rows are held out")


def test_tpe_and_hyperband(search):
    assert Counter(t["state"] for t in search(RATES, method="tpe", trials=6)) == {"complete": 6}
    trials = search(RATES, method="hyperband", trials=15, epochs=9)
    pruned = [trial for trial in trials if trial["state"] == "pruned"]
    assert pruned and all(trial["epochs"] < 9 and not trial["best"] for trial in pruned)


def test_failed_trials_are_recorded_and_the_rest_go_on(parallel, search, iris):
    networks_tried = [networks.too_hungry(4, 3), sequential([4], dense(3, "softmax"))]
    trials = search({"architecture": networks_tried}, batch_size=150)
    assert [trial["state"] for trial in trials] == ["failed", "complete"]
    assert "out of memory" in trials[0]["error"]

    common = {
        "compile_params": "optimizer='sgd'",
        "epochs": 4,
        "batch_size": 8,
        **parallel.several(),
    }
    trials = parallel.tune("tuned", iris, "sl", {"learning_rate": [1e6, 0.01]}, **common)
    assert "diverged" in trials[0]["error"] and trials[1]["best"]
    with pytest.raises(psycopg.DataError, match=r"all 2 trials failed.*diverged"):
        parallel.tune("tuned", iris, "sl", {"learning_rate": [1e6, 1e7]}, **common)
    assert parallel.call("trials", "tuned") == trials


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, '"space" must be'),
        ({"learning_rat": [0.1]}, {}, 'did you mean "learning_rate"'),
        ({"learning_rate": []}, {}, "one or more choices"),
        ({"learning_rate": [0.1, "fast"]}, {}, "learning_rate"),
        ({"learning_rate": {"low": 0, "high": 1, "log": True}}, {}, "above 0"),
        ({"batch_size": [8, 0]}, {}, '"batch_size" must be'),
        ({"loss": ["mse"]}, {}, "between regression and classification"),
        ({"architecture": [sequential([9], dense(3))]}, {}, "give 4 values"),
        (RATES, {"method": "grid"}, "a grid needs lists"),
        (RATES, {"objective": "val_acuracy"}, 'did you mean "val_accuracy"'),
    ],
)
def test_a_bad_space_is_refused_before_any_training(parallel, search, space, options, message):
    with pytest.raises(psycopg.Error, match=message):
        search(space, **options)
    assert not parallel.said("at a time")


def test_each_trial_sees_every_row_once_an_epoch(parallel, table):
    table("numbered", f"AS {NUMBERED}")
    options = {**COUNTER, "validation": "numbered", **parallel.several()}
    trials = parallel.tune("visits", "numbered", "y", {"learning_rate": [1, 2, 3, 4, 5]}, **options)
    # After two epochs each row's weight is twice the rate, if and only if it was visited twice.
    assert [trial["val_loss"] for trial in trials] == [998, 996, 994, 992, 990]
    assert np.frombuffer(parallel.state("visits"), "float32", ROWS).tolist() == [10] * ROWS


def test_a_trial_keeps_its_optimizer_between_workers(postgresql, parallel, search, iris):
    search({"learning_rate": [1e-6, 1e-6, 0.01, 1e-6]}, validation=iris, epochs=3)
    postgresql.fit("alone", iris, "species", compile_params="learning_rate=0.01", epochs=3)
    tuned, alone = (np.frombuffer(parallel.state(m), "float32") for m in ("tuned", "alone"))
    np.testing.assert_allclose(tuned, alone, atol=1e-4)


def test_local_workers_share_one_copy_of_the_rows(postgresql, parallel, iris):
    backends = parallel.backend_pids()
    job = parallel.later("tune", "long", iris, "species", RATES, epochs=10**5, workers=3)
    eventually(lambda: postgresql.rows("SELECT 1 FROM madgpu.jobs WHERE epoch > 0") or job.done())
    pids = [worker["pid"] for worker in postgresql.workers_of(backends) if worker["backend"]]
    mapped = "[l.split()[4] for l in read(pid, 'maps').splitlines() if 'madgpu-rows' in l]"
    inodes = postgresql.probe_coordinator(f"result = [{mapped} for pid in {pids}]")
    parallel.connection.cancel_safe()
    assert isinstance(job.exception(), psycopg.errors.QueryCanceled)
    assert len(inodes) == 3 and len({inode for each in inodes for inode in each}) == 1


def test_ten_trials_on_two_halved_gpus(postgresql, connect, configure, iris):
    configure(simulated_gpus=2)
    db = connect()
    trials = db.tune("on_halves", iris, "species", RATES, trials=10, gpu_fraction=0.5, epochs=30)
    assert db.said("10 trials, 4 at a time: 2 GPUs, 0.5 each")
    stays = [stay for trial in trials for stay in trial["placements"]]
    most = Counter()
    for moment in (stay["start"] + 1e-4 for stay in stays):
        now = Counter(stay["device"] for stay in stays if stay["start"] <= moment < stay["end"])
        most |= now + Counter(all=sum(now.values()))
    assert sorted(most.values()) == [2, 2, 4]
    assert all(trial["state"] == "complete" and trial["gpu_uuids"] for trial in trials)
    # A trial moves only between epochs, so the last two are looked at in their final one.
    ends = sorted((trial["placements"][-1] for trial in trials), key=lambda stay: stay["end"])
    epoch = max(row["seconds"] for row in db.call("history", "on_halves")[1:])
    if ends[-2]["end"] - ends[-3]["end"] > 5 * epoch:
        beside = [s for s in stays if s["start"] <= ends[-2]["end"] - 1e-4 < s["end"]]
        assert len({stay["device"] for stay in beside}) == len(beside)


def test_no_shard_of_a_trial_ends_with_a_tiny_batch(greenplum, table):
    table("numbered", f"AS {NUMBERED} DISTRIBUTED BY (id)")
    shards = greenplum.column("SELECT count(*) FROM numbered GROUP BY gp_segment_id")
    options = {**COUNTER, "batch_size": max(shards) - 1, "epochs": 1, "validation": "numbered"}
    greenplum.tune("visits", "numbered", "y", {"learning_rate": [1]}, **options)
    # Each row's weight grows by one over the size of its batch.
    assert np.frombuffer(greenplum.state("visits"), "float32", ROWS).max() < 1
