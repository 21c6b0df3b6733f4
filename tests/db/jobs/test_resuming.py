"""A background job goes on from its checkpoint."""

import signal

import pytest

from tests.helpers.background import Submitted, statement
from tests.helpers.checkpoints import has_saved, on_checkpoints, resumed_after, saved
from tests.helpers.database import eventually

ONE_GPU = {"device": "gpu", "max_gpus": 1}


@pytest.fixture(scope="module")
def waves(shared_db):
    shared_db.run(
        "CREATE TABLE waves AS SELECT sin(i) AS a, cos(3 * i) AS b, 'k' || i % 5 AS kind,"
        " sin(i) + cos(3 * i) + sin(7 * i) > 0 AS up FROM generate_series(1, 1200) i"
    )
    return "waves"


@pytest.fixture(autouse=True)
def gpus(configure):
    configure(simulated_gpus=2)


def figures(db, model):
    return [(row["epoch"], row["loss"], row["val_loss"]) for row in db.call("history", model)]


def test_a_fit_has_the_same_weights_after_each_kind_of_fault(db, waves, start_runner):
    options = {"epochs": 100, "batch_size": 8, "validation_split": 0.2, "patience": 100}
    text = statement("fit", "resumed", waves, "up", **options, **ONE_GPU)
    runner, job, done = start_runner(), Submitted(db, text, retries=3), 0
    for fault in (job.kill_a_worker, job.terminate, lambda: runner.end(signal.SIGKILL)):
        has_saved(db, job, done + 1)
        fault()
        eventually(lambda: not db.rows("SELECT * FROM madgpu.jobs WHERE state = 'running'"))
        done = len(saved(db, job)["loop"]["history"])
    start_runner()
    job.finishes()
    assert job["attempts"] == 4 and resumed_after(job) == done
    db.fit("unbroken", waves, "up", **options, **ONE_GPU)
    assert figures(db, "resumed") == figures(db, "unbroken")
    assert db.state("resumed") == db.state("unbroken")
    eventually(lambda: not saved(db, job))
    states = db.column("SELECT state FROM madgpu.usage WHERE model = 'public.resumed'")
    assert states[-4:] == ["failed", "failed", "cancelled", "done"]


@pytest.mark.long
def test_autofit_keeps_what_it_chose(db, waves, runner):
    job = Submitted(db, statement("autofit", "auto_resumed", waves, "up", **ONE_GPU))
    has_saved(db, job, 1)
    job.kill_a_worker()
    job.finishes()
    db.autofit("auto_unbroken", waves, "up", **ONE_GPU)
    assert resumed_after(job) >= 1
    assert db.state("auto_resumed") == db.state("auto_unbroken")


@pytest.mark.parametrize("strategy", ["average", "hop"])
def test_several_workers_resume_with_the_rows_that_have_come(db, waves, table, runner, strategy):
    table("growing", f"AS SELECT * FROM {waves}")
    options = {"strategy": strategy, "syncs_per_epoch": 3, "patience": 40, **db.several(2)}
    text = statement(
        "fit", "grown", "growing", "up", epochs=40, batch_size=16, seed=None, **options
    )
    job = Submitted(db, text)
    has_saved(db, job, 1)
    before = saved(db, job)["loop"]["history"]
    db.run("INSERT INTO growing VALUES (9, 9, 'a new kind', true)")
    job.terminate()
    (result,) = job.finishes()
    history = db.call("history", "grown")
    assert resumed_after(job) >= len(before) and result["rows"] == 1201
    assert [row["epoch"] for row in history] == list(range(1, 41))
    assert [row["loss"] for row in history[: len(before)]] == [row["loss"] for row in before]
    assert history[resumed_after(job) + 1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize("cause", ["damaged", "classes have changed"])
def test_a_checkpoint_that_cannot_be_used_is_not(db, waves, table, start_runner, cause):
    table("drifting", f"AS SELECT a, kind FROM {waves}")
    runner = start_runner()
    job = Submitted(db, statement("fit", "afresh", "drifting", "kind", epochs=10**6, **ONE_GPU))
    has_saved(db, job, 1)
    runner.end()
    if cause == "damaged":
        flip = (
            "(file, _), *_ = json.load(open(found[0]))['parts'].values()\n"
            "with open(os.path.dirname(found[0]) + '/' + file, 'r+') as part: part.write('?')"
        )
        on_checkpoints(db, job, flip)
    else:
        db.run("INSERT INTO drifting VALUES (0, 'another')")
    start_runner()
    assert cause in eventually(lambda: job.said("starts afresh"))[0]
    job.reaches(job["epoch"] + 1)
    assert not job.said("resuming")


def test_a_search_keeps_its_trials(db, waves, runner):
    space = {"learning_rate": {"low": 0.001, "high": 0.1, "log": True}}
    options = {"method": "hyperband", "trials": 8, "epochs": 12, "patience": 12}
    options.update(max_concurrent_trials=1, **ONE_GPU)
    job = Submitted(db, statement("tune", "search_resumed", waves, "up", space, **options))
    eventually(lambda: (progress := saved(db, job)) and len(progress["trials"]) > 2)
    job.kill_a_worker()
    resumed = job.finishes()
    assert resumed_after(job) >= 2 and (job["epoch"], job["epochs"]) == (96, 96)
    unbroken = db.tune("search_unbroken", waves, "up", space, **options)
    for column in ("params", "state", "epochs", "val_loss", "best"):
        assert [row[column] for row in resumed] == [row[column] for row in unbroken]
    assert db.state("search_resumed") == db.state("search_unbroken")


@pytest.mark.long
def test_autofit_resumes_in_its_second_pass(db, waves, table, runner):
    day = "date '2024-01-01' + (row_number() OVER (ORDER BY a))::int AS day"
    table("dated_waves", f"AS SELECT {day}, b, kind, a + b AS y FROM {waves}")
    job = Submitted(db, statement("autofit", "twice_resumed", "dated_waves", "y", **ONE_GPU))
    # Its epochs have no validation.
    eventually(lambda: (p := saved(db, job)) and p["loop"]["kept"].get("val_loss", 0) is None, 180)
    job.kill_a_worker()
    job.finishes()
    db.autofit("twice_unbroken", "dated_waves", "y", **ONE_GPU)
    assert resumed_after(job) >= 1
    assert figures(db, "twice_resumed") == figures(db, "twice_unbroken")
    assert db.state("twice_resumed") == db.state("twice_unbroken")
