"""How many cores this process may use, and how busy the host is."""

from __future__ import annotations

import os
import time
from pathlib import Path

from madgpu.devices.host import cgroups

_SAMPLE_SECONDS = 0.1


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = cgroup_quota(Path("/proc/self"))
    # The quota is rounded down, because threads beyond it only get the whole cgroup throttled.
    return cores if quota is None else max(1, min(cores, int(quota)))


def cgroup_quota(process: Path) -> float | None:
    """The tightest CPU quota, in cores, on the process with this directory under /proc."""
    quotas = (_quota(directory) for directory in cgroups.directories(process, "cpu"))
    return min((quota for quota in quotas if quota is not None), default=None)


def cpu_percent() -> float:
    """The busy share of all the host's cores, from 0 to 100, over a short sample."""
    busy_before, all_before = _ticks()
    time.sleep(_SAMPLE_SECONDS)
    busy_after, all_after = _ticks()
    share = (busy_after - busy_before) / max(1, all_after - all_before)
    return round(100 * min(1.0, max(0.0, share)), 1)


def _ticks() -> tuple[int, int]:
    # The fields are user, nice, system, idle, iowait, irq, softirq and steal. Guest time is already
    # included in user.
    ticks = [int(field) for field in cgroups.read(Path("/proc/stat")).split()[1:9]]
    return sum(ticks) - sum(ticks[3:5]), sum(ticks)


def _quota(directory: Path) -> float | None:
    fields = cgroups.read(directory / "cpu.max").split() or [
        cgroups.read(directory / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    # A cgroup without a quota shows "max" in cgroups version 2, and -1 in version 1.
    if len(fields) == 2 and all(field.isdigit() for field in fields):
        return int(fields[0]) / int(fields[1])
    return None
