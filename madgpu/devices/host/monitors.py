"""Starts the monitors of this database process's workers, and waits for them: see `monitor.py`."""

from __future__ import annotations

import contextlib
import json
import select
import subprocess
from collections.abc import Iterable
from dataclasses import asdict, replace

from madgpu.devices.host.installation import Installation, child_environment
from madgpu.devices.host.leases import Lease

# A monitor gives up its share of the lease at most this long after its worker has ended.
LAST_READING_SECONDS = 3
SELF_TEST_SECONDS = 60

# These are keyed by the worker's address.
_monitors: dict[str, subprocess.Popen[bytes]] = {}


def start(
    installation: Installation, address: str, lease: Lease, worker_pid: int, output: int
) -> None:
    """Starts a monitor if the lease is on a real GPU. `output` is the worker's log."""
    if lease.gpu is None or lease.gpu.simulated:
        return
    wait_for([address])
    descriptors = lease.fileno(), output
    arguments = replace(installation, packages={}).to_json(), json.dumps(asdict(lease.gpu))
    # A job that has its worker goes on, even if the host cannot start one more process.
    with contextlib.suppress(OSError):
        _monitors[address] = subprocess.Popen(
            installation.command(
                "madgpu.devices.host.monitor", *arguments, *map(str, (worker_pid, *descriptors))
            ),
            env=child_environment(),
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            # A cancel signals the backend's whole process group.
            start_new_session=True,
        )


def wait_for(addresses: Iterable[str]) -> None:
    """Returns once the monitors of these workers, which have ended, have given up their leases."""
    for address in _monitors.keys() & addresses:
        # The subprocess module reaps a monitor that is still running its self-test later.
        monitor = _monitors.pop(address)
        assert monitor.stdout
        with monitor.stdout:
            poller = select.poll()
            poller.register(monitor.stdout, select.POLLHUP)
            poller.poll(1000 * (LAST_READING_SECONDS + 1))
        # An exiting process may close its output just before its lease.
        with contextlib.suppress(subprocess.TimeoutExpired):
            monitor.wait(0.1)
