import pytest

from madgpu.devices.host.memory import WORKER_MB, Memory
from madgpu.devices.host.settings import HostSettings

GB = 2**30
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("membership", "filesystem", "files", "expected"),
    [
        ("0::/a", V2, {"a/memory.max": "max"}, Memory(65536, 32768)),
        ("0::/a/b", V2, {"a/memory.max": 4 * GB, "a/memory.current": GB}, Memory(4096, 3072)),
        ("0::/a/b", V2, {"a/memory.max": 4 * GB, "a/b/memory.high": 2 * GB}, Memory(2048, 2048)),
        (
            "0::/a",
            V2,
            {
                "a/memory.max": 4 * GB,
                "a/memory.current": 4 * GB,
                "a/memory.stat": f"inactive_file {GB}",
            },
            Memory(4096, 1024),
        ),
        ("3:memory:/a", V1, {"a/memory.limit_in_bytes": 8 * GB}, Memory(8192, 8192)),
        ("3:memory:/a", V1, {"a/memory.limit_in_bytes": 2**63 - 4096}, Memory(65536, 32768)),
    ],
)
def test_the_tightest_limit_counts(tmp_path, membership, filesystem, files, expected):
    files = {
        **{f"mount/{name}": text for name, text in files.items()},
        "meminfo": f"MemTotal:   {64 * 2**20} kB\nMemAvailable: {32 * 2**20} kB",
        "self/cgroup": membership,
        "self/mountinfo": f"2 1 0:2 / {tmp_path}/mount rw - {filesystem}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert Memory.of_host(tmp_path) == expected


@pytest.mark.parametrize(
    ("gigabytes", "cache_mb", "workers", "scoring_mb"),
    [(2, 32, 1, 256), (8, 128, 4, 1024), (64, 1024, 18, 2048), (512, 4096, 53, 2048)],
)
def test_the_defaults(gigabytes, cache_mb, workers, scoring_mb):
    memory, unset = Memory(1024 * gigabytes, 0), HostSettings()
    found = memory.cache_mb(unset), memory.max_workers(unset), memory.scoring_mb(unset)
    assert found == (cache_mb, workers, scoring_mb)
    assert workers * (cache_mb + WORKER_MB) <= memory.total_mb / 2


def test_a_larger_cache_means_fewer_workers():
    assert Memory(65536, 0).max_workers(HostSettings(cache_mb=10_000)) == 3


def test_idle_workers_go_when_memory_is_short():
    assert Memory(9000, 3000).is_plentiful and not Memory(9000, 2999).is_plentiful
