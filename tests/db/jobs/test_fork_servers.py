"""Workers start from a process that has the framework imported, and lose nothing by it."""

import psycopg
import pytest

from tests.helpers.database import eventually

ENDLESS = {"epochs": 10**6, "hidden_units": []}


def status(db, worker, key):
    code = f"result = read({worker['pid']}, 'status')"
    lines = db.probe(code)[worker["content"]].splitlines()
    return dict(line.split(":\t", 1) for line in lines)[key]


@pytest.fixture
def running(db, connect, iris):
    """Starts an endless fit in a new connection. Gives that, the job and its first worker."""

    def start(model, prepare=lambda other: None, **options):
        other = connect()
        prepare(other)
        backends = other.backend_pids()
        job = other.later("fit", model, iris, "species", **ENDLESS, **options)
        eventually(lambda: other.said("epoch") or (job.done() and job.result()))
        return other, job, db.workers_of(backends)[0]

    return start


def test_other_connections_and_roles_get_their_own_fork_of_one_import(db, running, iris):
    db.run("DROP ROLE IF EXISTS forked; CREATE ROLE forked IN ROLE madgpu_user")
    db.run(f"GRANT SELECT ON {iris} TO forked")
    try:
        _, _, first = running("forked_1")
        other, job, second = running("pg_temp.forked_2", lambda own: own.run("SET ROLE forked"))
        assert first["pid"] != second["pid"]
        assert status(db, first, "PPid") == status(db, second, "PPid")
        other.connection.cancel_safe()
        assert job.exception(60).sqlstate == "57014"
    finally:
        db.run("DROP OWNED BY forked; DROP ROLE forked")


def test_a_worker_has_the_limits_of_its_own_backend(db, running):
    """A cgroup is inherited in the same way, but a test has no right to make one."""
    lower = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (777, 777))"
    _, _, usual = running("unlimited")
    _, _, limited = running("limited", lambda other: other.probe(lower))
    for worker, is_limited in ((usual, False), (limited, True)):
        limits = db.probe(f"result = read({worker['pid']}, 'limits')")[worker["content"]]
        assert (" 777 " in limits) == is_limited


def test_a_process_that_has_only_loaded_cuda_is_copied(db, running):
    # PyTorch for CUDA 13 loads the driver when it is imported. Any library will do under that name.
    preload = (
        "import shutil, tempfile, _ctypes\n"
        "maps = read('self', 'maps').split()\n"
        "library = next(word for word in maps if 'libffi' in word)\n"
        "result = shutil.copy(library, tempfile.mkdtemp() + '/libcuda.so.1')\n"
        "os.environ['LD_PRELOAD'] = result"
    )
    copies = {}
    _, _, worker = running("copied_with_cuda", lambda other: copies.update(other.probe(preload)))
    for content, path in copies.items():
        db.run_on(content, f"os.unlink({path!r}); os.rmdir(os.path.dirname({path!r}))")
    # Only a new program gets its own random stack address.
    stacks = "result = [read(p, 'stat').rpartition(')')[2].split()[25:26] for p in {}]"
    own, parents = db.probe(stacks.format([worker["pid"], status(db, worker, "PPid")]))[
        worker["content"]
    ]
    assert own == parents


def test_a_killed_fork_server_costs_no_job_and_is_replaced(db, running, configure, iris):
    configure(simulated_gpus=1)
    other, job, worker = running("orphaned", device="gpu", max_gpus=1)
    db.signal(worker["content"], int(status(db, worker, "PPid")), "SIGKILL")
    assert other.said("epoch") and not job.done()
    other.connection.cancel_safe()
    with pytest.raises(psycopg.errors.QueryCanceled):
        job.result(60)
    eventually(lambda: db.value("SELECT sum(load) FROM madgpu.gpus") == 0, 5)
    assert other.fit("orphaned", iris, "species", epochs=1, device="gpu", wait_seconds=0)["rows"]


def test_no_gpu_is_held_while_the_framework_is_imported(db, connect, configure, iris):
    configure(simulated_gpus=1)
    other = connect()
    # Another limit needs another fork server, which is stopped as soon as it appears.
    other.probe("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (778, 778))")
    find = (
        "result = [int(p) for p in os.listdir('/proc') if 'fork_server' in read(p, 'cmdline')"
        " and ' 778 ' in read(p, 'limits')]"
    )
    job = other.later("fit", "imported", iris, "species", epochs=1, device="gpu")
    content, (pid, *_) = eventually(lambda: next((e for e in db.probe(find).items() if e[1]), None))
    db.signal(content, pid, "SIGSTOP")
    try:
        eventually(lambda: db.rows("SELECT 1 FROM madgpu.jobs WHERE pid = %s", other.pid))
        assert all(db.value("SELECT sum(load) FROM madgpu.gpus") == 0 for _ in range(20))
        assert not job.done()
    finally:
        db.signal(content, pid, "SIGCONT")
    assert job.result(120)["gpu_workers"]


@pytest.mark.long
def test_compiled_code_is_kept_under_the_cache_directory(db, configure):
    configure(simulated_gpus=1)
    code = (
        "import glob\n"
        "result = glob.glob(installation().cache_dir + '/madgpu-compiled-*/frameworks/*/*')"
    )

    def files_after_compiling():
        assert all(row["ok"] for row in db.call("doctor"))
        return {path for paths in db.probe(code).values() for path in paths}

    first = files_after_compiling()
    assert first and files_after_compiling() == first
