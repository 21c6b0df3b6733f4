import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from madgpu.common.errors import LOCK_NOT_AVAILABLE, MadgpuError
from madgpu.devices.host import queue
from madgpu.devices.host.jobs import Jobs
from madgpu.devices.host.leases import Leases
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.options import Placement
from tests.helpers import blocking_queue
from tests.helpers.waiting import until

# A GPU's UUID is its host's name and its index.
GPU_COUNTS = {"a": 1, "b": 1, "pair": 2, "four": 4, "bare": 0}
HOSTS = {
    name: Host(8, tuple(Gpu(index, f"{name}{index}", "T4", 16000) for index in range(count)))
    for name, count in GPU_COUNTS.items()
}


class Cancelled(BaseException):
    pass


class Client:
    """One job, admitted on a thread. Clearing a gate makes the job wait at that step."""

    def __init__(self, run_dir, pool, hostnames, hold_at=None, lost_races=0, **options):
        self.jobs, self.leases = Jobs(run_dir), Leases(run_dir)
        self.job = self.jobs.register("server", 4242, "ann", "db", "secret_model", 1)
        self.name = f"job {self.job.job_id} (pid 4242, user ann)"
        self.held, self.notices = [], []
        self.polls, self.cancelled = 0, False
        self.hold_at, self.lost_races = hold_at, lost_races
        self.at_gate, self.gate = threading.Event(), threading.Event()
        segments = [Segment(content, name) for content, name in enumerate(hostnames)]
        callbacks = (self.hosts_now, self.start, self.pause, self.notices.append)
        self.admission = pool.submit(
            blocking_queue.admit, self.job, segments, Placement(**options), (), *callbacks
        )

    def step(self, name):
        if name == self.hold_at:
            self.at_gate.set()
            self.gate.wait()

    def hosts_now(self):
        self.step("deciding")
        loads = self.leases.loads()
        return {name: host.with_loads(loads) for name, host in HOSTS.items()}

    def start(self, plan):
        self.step("starting")
        self.lost_races -= 1
        if self.lost_races >= 0:
            return False
        self.held = [self.leases.take(a.gpu.uuid, a.gpu_fraction, 0) for a in plan if a.gpu]
        if all(self.held):
            return True
        self.release()
        return False

    def pause(self):
        self.polls += 1
        if self.cancelled:
            raise Cancelled

    def release(self):
        for lease in filter(None, self.held):
            lease.close()

    def finish(self):
        self.release()
        self.job.close()

    def gpus(self):
        return [a.gpu.uuid for a in self.admission.result(20) if a.gpu]

    def still_waits(self):
        enough = self.polls + 5
        until(lambda: self.polls >= enough or self.admission.done())
        return not self.admission.done()

    def record(self):
        return next(job for job in self.jobs.live() if job["job_id"] == self.job.job_id)


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Starts a job, and returns once it has taken its place in the queue."""
    monkeypatch.setattr(queue, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(queue, "DECIDING_SECONDS", 60)
    clients = []
    with ThreadPoolExecutor(16) as pool:

        def submit(*hostnames, **options):
            client = Client(str(tmp_path), pool, hostnames, **options)
            clients.append(client)
            until(lambda: client.polls or client.at_gate.is_set() or client.admission.done())
            return client

        yield submit
        for client in clients:
            client.cancelled = True
            client.gate.set()
    for client in clients:
        client.finish()


def test_a_waiting_job_says_why_once_and_then_runs(submit):
    first = submit("pair", "pair")
    second = submit("pair", "pair")
    assert second.still_waits()
    reason = f"waiting for GPU 0 on pair (pair0), GPU 1 on pair (pair1): held by {first.name}"
    assert second.notices == [reason]
    assert (second.record()["state"], second.record()["reason"]) == ("waiting", reason)
    first.finish()
    assert second.gpus() == ["pair0", "pair1"]
    record = second.record()
    assert (record["state"], record["reason"]) == ("running", None)
    assert record["gpu_uuids"] == ["pair0", "pair1"]
    assert first.notices == []


def test_jobs_run_in_order_of_arrival(submit):
    clients = [submit("a") for _ in range(5)]
    assert f"queued behind {clients[1].name}" in clients[2].notices[0]
    for turn, client in enumerate(clients):
        assert client.gpus() == ["a0"]
        assert all(later.still_waits() for later in clients[turn + 1 :])
        client.finish()
    assert clients[2].notices[-1].endswith(f"held by {clients[1].name}")


def test_a_waiting_job_takes_whichever_gpu_frees(submit):
    _, second, third = (submit("pair") for _ in range(3))
    second.finish()
    assert third.gpus() == ["pair1"]


def test_a_later_job_passes_on_gpus_that_nobody_waits_for(submit):
    submit("a")
    waiting = submit("a", "pair")
    assert submit("b").gpus() == ["b0"]
    assert submit("pair").gpus() == ["pair1"]
    assert submit("pair").still_waits()
    assert waiting.still_waits()


def test_small_jobs_cannot_starve_a_large_one(submit):
    running = submit("pair", gpu_fraction=0.25)
    large = submit("pair", "pair")
    small = submit("pair", gpu_fraction=0.25)
    assert small.still_waits()
    running.finish()
    assert large.gpus() == ["pair0", "pair1"]
    assert small.still_waits()


def test_a_cancelled_job_stops_blocking_others(submit):
    submit("a")
    waiting = submit("a", "b")
    later = submit("b")
    assert later.still_waits()
    waiting.cancelled = True
    with pytest.raises(Cancelled):
        waiting.gpus()
    assert later.gpus() == ["b0"]


@pytest.mark.parametrize("seconds", [0, 0.2])
def test_wait_seconds_names_who_is_in_the_way(submit, seconds):
    first = submit("a")
    with pytest.raises(MadgpuError, match="wait_seconds") as raised:
        submit("a", wait_seconds=seconds).gpus()
    assert raised.value.sqlstate == LOCK_NOT_AVAILABLE
    assert f"GPU 0 on a (a0): held by {first.name}" in str(raised.value)
    assert "secret_model" not in str(raised.value)


@pytest.mark.parametrize("step", ["deciding", "starting"])
def test_no_wait_does_not_fail_on_a_job_in_mid_admission(submit, step):
    first = submit("a", gpu_fraction=0.25, hold_at=step)
    later = [submit("a", gpu_fraction=0.25, wait_seconds=0) for _ in range(3)]
    assert all(client.still_waits() for client in later)
    first.gate.set()
    assert [(client.gpus(), client.notices) for client in later] == [(["a0"], [])] * 3


def test_halves_that_arrive_together_spread(submit):
    clients = [submit("four", gpu_fraction=0.5, hold_at="deciding") for _ in range(4)]
    for client in reversed(clients):
        client.gate.set()
    assert [client.gpus() for client in clients] == [["four0"], ["four1"], ["four2"], ["four3"]]


def test_a_plan_without_gpus_never_queues(submit):
    submit("a", hold_at="deciding")
    for client in (submit("a", device="cpu"), submit("bare")):
        assert (client.gpus(), client.polls) == ([], 0)


def test_a_cpu_job_never_blocks(submit):
    submit("a", device="cpu", hold_at="deciding")
    assert submit("a").gpus() == ["a0"]


def test_an_undecided_job_blocks_only_briefly(submit, monkeypatch):
    monkeypatch.setattr(queue, "DECIDING_SECONDS", 0.1)
    submit("a", hold_at="deciding")
    assert submit("a").gpus() == ["a0"]


def test_a_lost_race_is_tried_again_but_not_for_ever(submit, monkeypatch):
    assert submit("a", lost_races=2, wait_seconds=0).gpus() == ["a0"]
    monkeypatch.setattr(queue, "OVERRUN_SECONDS", 0.1)
    with pytest.raises(MadgpuError, match="another cluster's job"):
        submit("b", lost_races=10**9, wait_seconds=0).gpus()
