import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from madgpu.devices.host.leases import Leases
from madgpu.devices.placement.cluster import fits


@pytest.fixture
def leases(tmp_path):
    return Leases(str(tmp_path))


@pytest.mark.parametrize(("fraction", "room"), [(1, 1), (0.6, 1), (0.5, 2), (1 / 3, 3), (0.1, 10)])
def test_capacity_holds_when_many_ask_at_once(leases, monkeypatch, fraction, room):
    def slow_fits(*arguments):
        # Widens the gap between reading the load and adding to it.
        time.sleep(0.003)
        return fits(*arguments)

    monkeypatch.setattr("madgpu.devices.host.leases.fits", slow_fits)
    with ThreadPoolExecutor(8) as pool:
        taken = list(filter(None, pool.map(lambda n: leases.take("GPU-a", fraction, n), range(24))))
    assert len(taken) == room
    assert leases.loads() == {"GPU-a": pytest.approx(room * fraction)}
    for lease in taken:
        lease.close()
    assert leases.loads() == {}


def test_loads_and_holders_go_by_uuid(leases):
    requests = [("GPU-a", 0.1, 7), ("GPU-a", 0.1, 7), ("GPU-a", 0.1, 3), ("MIG-GPU-b/1/0", 1, 7)]
    taken = [leases.take(*request) for request in requests]
    assert leases.loads() == {"GPU-a": 0.3, "MIG-GPU-b/1/0": 1}
    assert leases.holders() == {"GPU-a": [3, 7], "MIG-GPU-b/1/0": [7]}
    for lease in taken:
        lease.close()
    assert leases.holders() == {}


def test_a_lease_lasts_as_long_as_the_worker_that_got_it(leases, tmp_path):
    lease = leases.take("GPU-a", 1, 1)
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, close_fds=False),
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lease.fileno()]) as worker,
    ):
        lease.close()
        lease.close()
        assert leases.take("GPU-a", 0.1, 2) is None
        worker.kill()
        worker.wait()
        leases.sweep()
        assert list(tmp_path.iterdir()) == []
