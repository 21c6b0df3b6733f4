"""Each fault gives a clear error, leaves nothing of the job, and spares everything else."""

import contextlib
import socket

import psycopg
import pytest

from tests.helpers import networks
from tests.helpers.database import Database, eventually

CLEAN_UP_SECONDS = 5
PHASES = ["queueing", "loading", "training"]
# Not directories: a demo keeps its server in one.
CACHE_FILES = """
entries = os.scandir(installation().cache_dir)
result = [entry.name for entry in entries if 'madgpu' in entry.name and entry.is_file()]
"""
# Wide rows fill the worker's buffer quickly, and the sleep makes the scan last.
SLOW_ROWS = (
    "SELECT array_fill(i::real, ARRAY[200000]) AS x, i::real AS y FROM counted"
    " WHERE pg_sleep(0.1 + 0 * i) IS NOT NULL"
)


@pytest.fixture(scope="module")
def precious(shared_db, iris):
    """The state of a model that each failing job tries to change."""
    eventually(shared_db.recovered)
    shared_db.run("CREATE TABLE counted AS SELECT generate_series(1, 30000) AS i")
    shared_db.run(f"CREATE VIEW slow_rows AS {SLOW_ROWS}")
    shared_db.fit("precious", iris, "species", epochs=1)
    return shared_db.state("precious")


class Victim:
    """A connection whose job, on one simulated GPU, is made to fail."""

    def __init__(self, db, connection, iris, precious, hold_gpus):
        self.db, self.own, self._iris, self._precious = db, connection, iris, precious
        self._hold_gpus, self._release = hold_gpus, None
        self.options = {"device": "gpu", "max_gpus": 1}
        self.backends = connection.backend_pids()

    def start(self, phase, **options):
        """Returns once the job is in that phase."""
        options = {**self.options, **options}
        if phase == "queueing":
            self._release = self._hold_gpus()
        if phase == "loading":
            self.job = self.own.later("fit", "precious", "slow_rows", "y", **options)
        else:
            options.update(epochs=10**6, warm_start=True)
            self.job = self.own.later("fit", "precious", self._iris, "species", **options)
        reached = {
            "queueing": lambda: self.own.said("waiting for GPU"),
            "loading": self._has_rows,
            "training": lambda: self.own.said("epoch"),
        }
        eventually(lambda: reached[phase]() or self.job.done())

    def _has_rows(self):
        for worker in self.workers():
            code = f"result = alive({worker['pid']}) and descriptors({worker['pid']})"
            links = self.db.probe(code)[worker["content"]] or []
            # The shard and the shared buffer, each in memory or on disk.
            return sum("(deleted)" in link and "log" not in link for link in links) >= 2

    def workers(self):
        return self.db.workers_of(self.backends)

    def worker(self):
        return next(worker for worker in self.workers() if worker["gpu_uuid"])

    def fails_with(self, error, match=""):
        with pytest.raises(error, match=match or None):
            self.job.result(60)

    def leaves_nothing(self):
        db = self.db
        if self._release:
            self._release()

        def clean():
            return not (
                self.workers()
                or db.rows("SELECT * FROM madgpu.jobs")
                or db.value("SELECT sum(load) FROM madgpu.gpus")
            )

        eventually(clean, CLEAN_UP_SECONDS)
        assert not any(db.probe(CACHE_FILES).values())
        assert db.state("precious") == self._precious

    def can_fit_again(self):
        """On the same connection if it lives, and with no wait for the GPU."""
        connection = self.db if self.own.connection.closed else self.own
        options = {**self.options, "wait_seconds": 0, "epochs": 1, "hidden_units": []}
        assert connection.fit("afterwards", self._iris, "species", **options)["gpu_workers"] == 1


@pytest.fixture
def victim(db, connect, configure, iris, precious, hold_gpus):
    configure(simulated_gpus=1)
    return Victim(db, connect(), iris, precious, hold_gpus)


@pytest.fixture
def bystander(connect):
    """Another connection, which a fault must not touch."""
    other = connect()
    backends = other.backend_pids()
    yield
    assert other.backend_pids() == backends


@pytest.mark.parametrize("phase", PHASES)
def test_cancel(victim, bystander, phase):
    victim.start(phase)
    victim.own.connection.cancel_safe()
    victim.fails_with(psycopg.errors.QueryCanceled, "user request")
    victim.leaves_nothing()
    victim.can_fit_again()


@pytest.mark.parametrize("phase", PHASES)
def test_statement_timeout(victim, bystander, phase):
    # A timeout cannot be aimed at a phase, so it is lengthened until it lands there.
    for seconds in (7, 20, 60) if phase == "training" else (2,):
        victim.own.run(f"SET statement_timeout = '{seconds}s'")
        victim.start(phase)
        victim.fails_with(psycopg.errors.QueryCanceled, "statement timeout")
        victim.leaves_nothing()
        if phase != "training" or victim.own.said("epoch"):
            break
    assert phase != "training" or victim.own.said("epoch")
    victim.own.run("RESET statement_timeout")
    victim.can_fit_again()


@pytest.mark.parametrize("phase", PHASES)
def test_terminate(victim, bystander, phase):
    victim.start(phase)
    victim.db.run("SELECT pg_terminate_backend(%s)", victim.own.pid)
    victim.fails_with(psycopg.OperationalError)
    victim.leaves_nothing()
    victim.can_fit_again()


@pytest.mark.parametrize("phase", PHASES)
def test_lost_client(victim, bystander, phase):
    victim.start(phase)
    line = socket.socket(fileno=victim.own.connection.pgconn.socket)
    line.shutdown(socket.SHUT_RDWR)
    line.detach()
    victim.fails_with(psycopg.OperationalError)
    victim.leaves_nothing()
    victim.can_fit_again()


@pytest.mark.parametrize("phase", ["loading", "training"])
@pytest.mark.parametrize(
    ("name", "cause"), [("SIGKILL", "was killed .* out of memory"), ("SIGABRT", "crashed .Aborted")]
)
def test_a_dead_worker(victim, bystander, phase, name, cause):
    victim.start(phase)
    worker = victim.worker()
    victim.db.signal(worker["content"], worker["pid"], name)
    victim.fails_with(psycopg.errors.SystemError, rf"segment 0 on host \S+: the worker {cause}")
    victim.leaves_nothing()
    victim.can_fit_again()


@pytest.mark.long
def test_out_of_memory(victim, bystander, iris):
    hungry = {**victim.options, "architecture": networks.too_hungry(4, 3)}
    with pytest.raises(psycopg.errors.OutOfMemory, match=r"segment 0 on host \S+: .*batch_size"):
        victim.own.fit("precious", iris, "species", batch_size=150, **hungry)
    victim.leaves_nothing()
    victim.can_fit_again()


def test_a_loss_that_becomes_nan(victim, bystander, iris):
    wild = {"compile_params": "optimizer=SGD(lr=1e6), loss='mse'", **victim.options}
    with pytest.raises(psycopg.DataError, match=r"segment 0 on host \S+: training diverged"):
        victim.own.fit("precious", iris, "sl", **wild)
    victim.leaves_nothing()
    victim.can_fit_again()


def test_a_full_cache_disk(victim, bystander, configure):
    configure(simulated_gpus=1, cache_mb=0)
    victim.start("loading")
    worker = victim.worker()
    # A limit on file size fails writes as a full disk does, and needs no privileges.
    limit = (
        f"import resource; resource.prlimit({worker['pid']}, resource.RLIMIT_FSIZE, (2**23,) * 2)"
    )
    victim.db.run_on(worker["content"], limit)
    victim.fails_with(psycopg.errors.DiskFull, r"segment 0 on host \S+: .*cache disk is full")
    victim.leaves_nothing()
    victim.can_fit_again()


def test_a_dead_worker_ends_the_others(db, connect, iris):
    other = connect()
    backends = other.backend_pids()
    job = other.later("fit", "doomed", iris, "species", epochs=10**6, **db.several())
    eventually(lambda: other.said("epoch") or job.done())
    worker = max(db.workers_of(backends), key=lambda each: (bool(each["backend"]), each["pid"]))
    db.signal(worker["content"], worker["pid"], "SIGKILL")
    with pytest.raises(psycopg.errors.SystemError, match=r"segment \d on host"):
        job.result(60)
    eventually(lambda: not db.workers_of(backends), CLEAN_UP_SECONDS)


def test_two_fits_to_one_name_take_turns(db, connect, iris):
    db.fit("contested", iris, "species", epochs=1)
    other = connect()
    with db.connection.transaction():
        db.fit("contested", iris, "species", epochs=1, warm_start=True)
        second = other.later("fit", "contested", iris, "species", epochs=1, warm_start=True)
        eventually(lambda: other.said("waiting for another transaction"))
    assert second.result()["epochs"] == 3
    assert db.evaluate("contested", iris)["rows"] == 150


def skip_if_mirrored(db):
    if db.greenplum and db.rows("SELECT 1 FROM gp_segment_configuration WHERE role = 'm'"):
        pytest.skip("would make the cluster fail over")


def after_recovery(victim):
    eventually(victim.db.recovered)
    victim.leaves_nothing()
    victim.can_fit_again()
    leftovers = (
        "place = installation()\n"
        "from madgpu.devices.host import ledger\n"
        "result = [*{*os.listdir(ledger.run_directory(place))} - {'job.counter', 'job.totals'}]"
    )
    assert not any(victim.db.probe(leftovers).values())


@pytest.mark.parametrize("phase", PHASES)
def test_a_stopped_segment(greenplum, victim, phase):
    skip_if_mirrored(greenplum)
    victim.start(phase)
    restart = (
        "import subprocess\n"
        "pg_ctl = os.path.join(os.path.dirname(os.readlink('/proc/self/exe')), 'pg_ctl')\n"
        "subprocess.Popen([pg_ctl, 'restart', '-m', 'immediate', '-D', os.getcwd(), '-l',"
        " 'restart.log'], start_new_session=True, stdout=subprocess.DEVNULL)"
    )
    with contextlib.suppress(psycopg.Error):
        victim.db.run_on(1, restart)
    # If a query was under way, Greenplum discards its error for one about the rollback.
    victim.fails_with(psycopg.Error, r"seg1 \S+:\d+|dispatch failed")
    after_recovery(victim)


def test_workers_follow_a_killed_backend(victim, dsn):
    """The server then restarts, as it does after any SIGKILL."""
    skip_if_mirrored(victim.db)
    victim.start("training")
    worker = victim.worker()
    with Database(dsn) as killer, contextlib.suppress(psycopg.Error):
        killer.signal(worker["content"], worker["parent"], "SIGKILL")
    victim.fails_with(psycopg.Error)
    victim.own.connection.close()
    after_recovery(victim)
