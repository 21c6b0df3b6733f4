import os
import subprocess
import sys

import pytest

from madgpu.devices.host import cores

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


def version_1(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "root", "filesystem", "files", "quota"),
    [
        ("0::/a/b", "/", V2, {"a/b/cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b", "/", V2, {"a/b/cpu.max": "max 100000"}, None),
        ("0::/a/b", "/", V2, {"a/cpu.max": "100000 50000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a", "/", V2, {"other/cpu.max": "100000 100000"}, None),
        ("0::/", "/", V2, {"cpu.max": "50000 100000"}, 0.5),
        ("4:cpu,cpuacct:/a/b", "/", V1, {**version_1("a", "300000"), **version_1("a/b", "-1")}, 3),
        ("4:cpu,cpuacct:/docker/x", "/docker/x", V1, version_1(".", "400000"), 4),
        ("4:cpuset:/a", "/", V1, version_1("a", "100000"), None),
    ],
)
def test_cgroup_quota(tmp_path, membership, root, filesystem, files, quota):
    mount = tmp_path / "mount"
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(text + "\n")
    (tmp_path / "cgroup").write_text(f"9:memory:/elsewhere\n{membership}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:2 {root} {mount} rw shared:4 - {filesystem}\n"
    )
    assert cores.cgroup_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "expected"), [(None, 8), (2.9, 2), (0.5, 1), (64, 8)])
def test_the_quota_bounds_the_affinity(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(cores, "cgroup_quota", lambda process: quota)
    assert cores.usable_cores() == expected


def test_a_process_pinned_to_one_core():
    script = (
        "import os; from madgpu.devices.host.cores import usable_cores\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_cpu_percent_counts_idle_and_iowait_as_free(monkeypatch):
    samples = iter(["cpu 100 0 50 800 50 0 0 0 9 0\ncpu0 1", "cpu 120 0 55 865 60 0 0 0 19 0\n"])
    monkeypatch.setattr(cores.cgroups, "read", lambda path: next(samples))
    assert cores.cpu_percent() == 25
