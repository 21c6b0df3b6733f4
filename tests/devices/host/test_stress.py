import contextlib
import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter

from madgpu.devices.host.jobs import Jobs
from madgpu.devices.host.leases import Leases
from tests.helpers import paths
from tests.helpers.waiting import until

JOBS = 200
BACKENDS = 8
ENDINGS = ["clean", "clean", "workers killed", "backend killed", "killed at any point"]


def random_orders():
    generator = random.Random(7)
    return [
        {
            "job": number,
            "hostnames": generator.choices("ab", k=generator.randint(1, 3)),
            "fraction": generator.choice([0.1, 0.25, 1 / 3, 0.5, 0.7, 1]),
            "seconds": generator.uniform(0.005, 0.03),
            "ending": generator.choice(ENDINGS),
            "kill_after": generator.uniform(0, 0.15),
        }
        for number in range(JOBS)
    ]


def stop_with_its_jobs(backend):
    if backend.poll() is None:
        os.killpg(backend.pid, signal.SIGKILL)
        backend.wait()


def peak_load(runs):
    changes = sorted(
        change
        for run in runs
        for uuid, fraction in run["shares"]
        for change in [(run["began"], fraction, uuid), (run["ended"], -fraction, uuid)]
    )
    loads, peak = Counter(), 0
    for _, fraction, uuid in changes:
        loads[uuid] += fraction
        peak = max(peak, loads[uuid])
    return peak


def test_jobs_with_random_fractions_and_kills(tmp_path):
    run_dir, log_path = tmp_path / "run", tmp_path / "log"
    run_dir.mkdir()
    orders = random_orders()
    command = [sys.executable, "-I", paths.ROOT / "tests/helpers/stress_backend.py", run_dir]
    with contextlib.ExitStack() as stack, log_path.open("ab") as log:
        backends = []
        for number in range(BACKENDS):
            backend = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, text=True, start_new_session=True
            )
            stack.callback(stop_with_its_jobs, backend)
            backends.append(backend)
            with backend.stdin:
                backend.stdin.writelines(json.dumps(o) + "\n" for o in orders[number::BACKENDS])
        assert [backend.wait(120) for backend in backends] == [0] * BACKENDS

    events = [json.loads(line) for line in log_path.read_text().splitlines()]
    runs = [event for event in events if "job" in event]
    assert [event["error"] for event in events if "error" in event] == []
    must_run = {order["job"] for order in orders if order["ending"] != "killed at any point"}
    assert must_run <= {run["job"] for run in runs}
    assert any("notice" in event for event in events), "the jobs never met"
    assert peak_load(runs) <= 1 + 1e-6
    until(lambda: not Leases(str(run_dir)).loads())
    assert Jobs(str(run_dir)).live() == []
    assert sorted(os.listdir(run_dir)) == ["job.counter", "job.totals"]
