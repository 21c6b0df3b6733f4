"""How much memory this process may use, and the default bounds that follow from that."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from madgpu.devices.host import cgroups
from madgpu.devices.host.settings import HostSettings

# The memory budgeted for a worker, apart from its rows. Workers share the framework's own pages.
WORKER_MB = 768
_LARGEST_CACHE_MB, _LARGEST_SCORING_MB, _SMALLEST_SCORING_MB = 4096, 2048, 256
# A cgroup's files for its limit and its use, and the key of the page cache in memory.stat.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Memory:
    total_mb: int
    available_mb: int

    @classmethod
    def of_host(cls, proc: Path = Path("/proc")) -> Memory:
        """The machine's memory, or the tightest limit of the cgroups that contain this process."""
        machine = cgroups.read(proc / "meminfo")
        total, available = (1024 * _field(machine, key) for key in ("MemTotal:", "MemAvailable:"))
        for directory in cgroups.directories(proc / "self", "memory"):
            for limit_file, use_file, cache_key in _CGROUP_FILES:
                limit = cgroups.read(directory / limit_file).strip()
                if limit.isdigit() and int(limit) < total:
                    used = int(cgroups.read(directory / use_file) or 0)
                    used -= _field(cgroups.read(directory / "memory.stat"), cache_key)
                    total, available = int(limit), min(available, int(limit) - used)
        return cls(total >> 20, max(0, available) >> 20)

    @property
    def is_plentiful(self) -> bool:
        """Whether there is room to keep an idle worker, which no limit on workers counts."""
        return self.available_mb >= self.total_mb / 3

    def cache_mb(self, settings: HostSettings) -> int:
        if settings.cache_mb is not None:
            return settings.cache_mb
        return min(_LARGEST_CACHE_MB, self.total_mb // 64)

    def max_workers(self, settings: HostSettings) -> int:
        """How many workers with full caches fit in half the memory. The rest is the database's."""
        return max(1, self.total_mb // 2 // (WORKER_MB + self.cache_mb(settings)))

    def scoring_mb(self, settings: HostSettings) -> int:
        share = max(_SMALLEST_SCORING_MB, self.total_mb // 8)
        return settings.scoring_mb or min(_LARGEST_SCORING_MB, share)


def _field(text: str, key: str) -> int:
    found = re.search(rf"^{key} +(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
