"""On a cold host, readers take the rows in while the framework is imported."""

import pytest

from tests.helpers.database import eventually

SETTINGS = {"epochs": 1, "batch_size": 4096, "hidden_units": [], "validation_split": 0.2}
ROWS = 20_000
# Another limit needs fork servers of its own, so the host is cold for this connection.
COLD = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (779, 779))"
FORK_SERVERS = (
    "result = [int(p) for p in os.listdir('/proc') if 'fork_server' in read(p, 'cmdline')"
    " and 'tensorflow' in read(p, 'cmdline') and ' 779 ' in read(p, 'limits')]"
)


@pytest.fixture
def readings(table):
    rows = (
        "SELECT sin(i) AS a, (i % 7)::text AS b, CASE WHEN i > 3 THEN sin(i) > 0 END AS y"
        f" FROM generate_series(1, {ROWS}) i"
    )
    return table("readings", f"AS {rows}", "VIEW")


def test_rows_are_read_before_the_import_ends_and_without_a_gpu(db, connect, configure, readings):
    configure(simulated_gpus=1, cache_mb=0)
    settings = {**SETTINGS, "nulls": "skip", "device": "gpu"}
    other = connect()
    other.probe(COLD)
    backends = other.backend_pids()
    job = other.later("fit", "read_ahead", readings, "y", **settings)
    content, (pid, *_) = eventually(
        lambda: next((each for each in db.probe(FORK_SERVERS).items() if each[1]), None)
    )
    db.signal(content, pid, "SIGSTOP")
    try:
        # This notice follows the end of the scan.
        eventually(lambda: other.said("skipped 3 rows") or (job.done() and job.result()))
        assert db.value("SELECT sum(load) FROM madgpu.gpus") == 0
        assert {worker["backend"] for worker in db.workers_of(backends)} == {"none"}
    finally:
        db.signal(content, pid, "SIGCONT")
    assert job.result(120)["gpu_workers"]
    assert len(other.said("skipped 3 rows")) == 1
    assert not db.workers_of(backends)

    other.fit("read_as_usual", readings, "y", **settings)
    assert db.state("read_ahead") == db.state("read_as_usual")


def test_a_job_that_is_placed_elsewhere_reads_its_rows_again(connect, readings):
    other = connect()
    other.probe_coordinator(
        "installation()\n"
        "from madgpu.db.api import fit\n"
        "from madgpu.db.coordinator.jobs.worker_group import WorkerGroup\n"
        "async def cold(*_): return True\n"
        "fit.preload_early, start = cold, WorkerGroup.start_readers\n"
        "WorkerGroup.start_readers = lambda own, program, _, start=start: start(own, program, [0])"
    )
    settings = {**SETTINGS, "nulls": "skip", "validation_split": 0, **other.several(2)}
    assert other.fit("read_again", readings, "y", **settings)["rows"] == ROWS - 3
    assert len(other.said("skipped 3 rows")) == 2
    assert "none" not in {worker["backend"] for worker in other.workers_of(other.backend_pids())}
