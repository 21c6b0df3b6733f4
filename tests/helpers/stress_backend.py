"""Plays a database backend in the stress test: runs jobs, read as JSON lines, one after another.

Each job runs in a fork, so that it can be killed at any point. Its workers are `cat` processes,
which hold the leases and exit when the job does. The evidence is a log of intervals that lie
strictly within the life of a lease, by the clock that all processes share.
"""

import json
import os
import runpy
import select
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

from madgpu.devices.host import queue
from madgpu.devices.host.jobs import Jobs
from madgpu.devices.host.leases import Leases
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.options import Placement

# It runs as a script in isolated mode, which leaves the tests off the path.
blocking = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("blocking_queue.py"))))


HOSTS = {
    name: Host(8, tuple(Gpu(index, f"{name}{index}", "T4", 16000) for index in range(2)))
    for name in "ab"
}


def log(**event):
    os.write(1, json.dumps(event).encode() + b"\n")


def run_job(run_dir, order):
    jobs, leases = Jobs(run_dir), Leases(run_dir)
    workers = []

    def hosts_now():
        loads = leases.loads()
        return {name: host.with_loads(loads) for name, host in HOSTS.items()}

    def start(plan):
        taken = [leases.take(a.gpu.uuid, a.gpu_fraction, job.job_id) for a in plan if a.gpu]
        for lease in filter(None, taken):
            if all(taken):
                descriptors = [lease.fileno()]
                workers.append(subprocess.Popen("cat", stdin=subprocess.PIPE, pass_fds=descriptors))
            lease.close()
        return all(taken)

    segments = [Segment(content, name) for content, name in enumerate(order["hostnames"])]
    placement = Placement(gpu_fraction=order["fraction"])
    with jobs.register("server", os.getpid(), "user", "db", None, None) as job:
        callbacks = (hosts_now, start, lambda: None, lambda notice: log(notice=notice))
        plan = blocking.admit(job, segments, placement, (), *callbacks)
        began = time.monotonic()
        time.sleep(order["seconds"])
        shares = [(a.gpu.uuid, a.gpu_fraction) for a in plan if a.gpu]
        log(job=order["job"], shares=shares, began=began, ended=time.monotonic())
        if order["ending"] == "backend killed":
            os.kill(os.getpid(), signal.SIGKILL)
        for worker in workers:
            if order["ending"] == "workers killed":
                worker.kill()
            worker.communicate()


def main(run_dir):
    queue.POLL_SECONDS = 0.01
    for line in sys.stdin:
        order = json.loads(line)
        exited, alive = os.pipe()
        pid = os.fork()
        if not pid:
            try:
                run_job(run_dir, order)
            except BaseException:
                log(error=traceback.format_exc())
            os._exit(0)
        os.close(alive)
        if order["ending"] == "killed at any point":
            select.select([exited], [], [], order["kill_after"])
            os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(exited)


if __name__ == "__main__":
    main(sys.argv[1])
