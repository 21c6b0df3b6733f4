"""`make soak`: 300 mixed jobs, half of them submitted, with random cancels and kills."""

import contextlib
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import psycopg

from tests.helpers.background import Submitted, statement
from tests.helpers.database import Database, eventually
from tests.helpers.reservations import random_reservation

CONNECTIONS, JOBS_EACH = 3, 50
SERVER_STATE = """
place = installation()
import glob
from madgpu.devices.host import ledger
siblings = [p for p in os.listdir('/proc') if f'PPid:\\t{os.getppid()}\\n' in read(p, 'status')]
result = {
    'checkpointer': [p for p in siblings if 'checkpointer' in read(p, 'cmdline')],
    'files': sorted({*os.listdir(ledger.run_directory(place))} - {'job.counter', 'job.totals'})
    + glob.glob(place.cache_dir + '/madgpu-*/checkpoints/*')
    + [e.name for e in os.scandir(place.cache_dir) if 'madgpu' in e.name and e.is_file()],
    'children': [p for p in os.listdir('/proc') if '3600.5' in read(p, 'cmdline')],
    'watchers': [p for p in os.listdir('/proc') if 'devices/host/watcher.py' in read(p, 'cmdline')],
}
"""
# Each worker leaves a child behind, which has a copy of its lease.
FUNCTION = """
CREATE FUNCTION soak_function(batches madgpu.batches, seconds real) RETURNS TABLE (id int)
LANGUAGE plpython3u AS $$
    import subprocess, time
    if not SD:
        SD["child"] = subprocess.Popen(["sleep", "3600.5"], close_fds=False)
    time.sleep(seconds)
    return batches.to_arrow().select(["id"])
$$
"""
# The server keeps its tables' files open, and Greenplum its connections between segments.
OWN_DESCRIPTORS = """
with open('/proc/net/unix') as table:
    local = {f'socket:[{line.split()[6]}]' for line in table}
result = [
    link for link in descriptors(os.getpid())
    if not link.startswith((os.getcwd() + '/base/', os.getcwd() + '/global/', os.getcwd() + '/pg_'))
    and (link in local or not link.startswith('socket:'))
]
"""


def random_job(db, generator, model):
    placement = generator.choice(
        [
            {"device": "cpu"},
            {"device": "gpu", "max_gpus": 1},
            {"gpu_fraction": 0.5, **db.several(2)},
        ]
    )
    kind = generator.choice(["fit", "fit", "predict", "evaluate", "tune", "apply", "apply"])
    if kind == "apply":
        how = generator.choice([{}, {"distributed": True}, {"group_by": "y"}, {"group_by": "id"}])
        group_by, options = how.pop("group_by", None), {"replace": True, **how, **placement}
        arguments = {"seconds": 0.004 if group_by == "id" else generator.choice([0, 3])}
        call = "apply", "soak_function", "soaked", f"{model}_applied", arguments, group_by, options
        return db.later("call", *call)
    if kind == "fit":
        return db.later("fit", model, "soaked", "y", epochs=generator.choice([2, 40]), **placement)
    if kind == "tune":
        space = {"learning_rate": [0.1, 0.01]}
        return db.later("tune", model, "soaked", "y", space, epochs=2, **placement)
    if kind == "evaluate":
        return db.later("evaluate", "soak_base", "soaked", **placement)
    options = {"replace": True, **placement}
    return db.later("call", "predict", "soak_base", "soaked", f"{model}_out", None, options)


def one_connection(dsn, number):
    generator, outcomes = random.Random(number), Counter()
    with Database(dsn) as db, Database(dsn) as saboteur:
        before = db.probe(OWN_DESCRIPTORS)
        for _ in range(JOBS_EACH):
            if generator.random() < 0.15:
                random_reservation(dsn, generator)
                outcomes["reservation"] += 1
                continue
            backends = db.backend_pids()
            job = random_job(db, generator, f"soak_{number}")
            fault = generator.choice([None, None, "cancel", "kill"])
            time.sleep(generator.uniform(0, 6) if fault else 0)
            if fault == "cancel" and not job.done():
                db.connection.cancel_safe()
            if fault == "kill" and not job.done():
                for worker in saboteur.workers_of(backends)[:1]:
                    with contextlib.suppress(psycopg.Error):
                        saboteur.signal(worker["content"], worker["pid"], "SIGKILL")
            error = job.exception(600)
            expected = {"cancel": psycopg.errors.QueryCanceled, "kill": psycopg.errors.SystemError}
            assert error is None or (fault and isinstance(error, expected[fault])), error
            outcomes[fault if error else "done"] += 1
            assert not [w for w in saboteur.workers_of(backends) if w["gpu_uuid"]]
        # An idle worker has a log and a socket open, and each backend keeps at most three.
        after = db.probe(OWN_DESCRIPTORS)
        for content, links in after.items():
            logs = [link for link in links if "madgpu-log" in link]
            assert len(logs) <= 3 and len(links) - 2 * len(logs) <= len(before[content]), links
        return outcomes, db.backend_pids()


def one_submitter(dsn, number):
    """Each statement stores a model and a mark, so a mark shows that it has committed."""
    generator, outcomes = random.Random(-1 - number), Counter()
    with Database(dsn) as db:
        for mark in range(number * JOBS_EACH, (number + 1) * JOBS_EACH):
            options = {"epochs": generator.choice([2, 40]), "device": "gpu", "max_gpus": 1}
            call = "fit", f"submitted_{number}", "soaked", "y"
            if generator.random() < 0.25:
                call, options["epochs"] = ("tune", *call[1:], {"learning_rate": [0.1, 0.01]}), 4
            trains = statement(*call, **options)
            if generator.random() < 0.25:
                trains = (
                    f"SELECT madgpu.apply('soak_function', 'soaked', 'applied_{number}',"
                    """ '{"seconds": 2}', 'y', '{"replace": true, "gpu_fraction": 0.5}')"""
                )
            text = f"INSERT INTO soak_marks SELECT {mark} FROM ({trains}) f LIMIT 1"
            job = Submitted(db, text, priority=generator.choice([0, -1]), retries=3)
            fault = generator.choice([None, "cancel", "kill_a_worker", "terminate"])
            time.sleep(generator.uniform(0, 8) if fault else 0)
            # It may not have begun, or be over.
            with contextlib.suppress(StopIteration, AssertionError, psycopg.Error):
                cancelled = False
                cancelled = fault and getattr(job, fault)()
            state = job.wait()
            assert state == ("cancelled" if cancelled else "done"), job["error"]
            marks = db.value("SELECT count(*) FROM soak_marks WHERE mark = %s", mark)
            assert marks == (state == "done")
            outcomes[f"submission {state}"] += 1
            outcomes["retries"] += max(0, job["attempts"] - 1)
    return outcomes


def test_soak(db, dsn, configure, start_runner):
    configure(simulated_gpus=2)
    db.run(
        "CREATE TABLE soaked AS SELECT i AS id, sin(i) AS x, sin(i) > 0 AS y"
        " FROM generate_series(1, 600) i"
    )
    db.run(FUNCTION)
    db.fit("soak_base", "soaked", "y", epochs=1)
    before = db.probe(SERVER_STATE)
    for state in before.values():
        assert state["checkpointer"] and not state["files"], "the soak needs clean hosts"
    db.run("CREATE TABLE soak_marks (mark int)")
    runners, kills = [start_runner(), start_runner()], 0
    with ThreadPoolExecutor(2 * CONNECTIONS) as threads:
        direct, submitting = (
            [threads.submit(work, dsn, number) for number in range(CONNECTIONS)]
            for work in (one_connection, one_submitter)
        )
        while wait(submitting, timeout=60).not_done:
            runners.pop(0).end(signal.SIGKILL)
            runners.append(start_runner())
            kills += 1
    results = [each.result() for each in direct]
    outcomes = sum((outcomes for outcomes, _ in results), Counter())
    submitted = sum((each.result() for each in submitting), Counter())
    print(dict(outcomes), dict(submitted), f"{kills} runners killed")
    assert (
        set(outcomes) == {"done", "cancel", "kill", "reservation"}
        and len(+submitted) == 3
        and kills
    )
    eventually(lambda: not db.rows("SELECT * FROM madgpu.jobs"), 10)
    eventually(lambda: not any(db.workers_of(backends) for _, backends in results), 5)
    assert db.value("SELECT sum(load) FROM madgpu.gpus") == 0
    # A restart after a crash would have replaced the checkpointer.
    eventually(lambda: db.probe(SERVER_STATE) == before, 10)
