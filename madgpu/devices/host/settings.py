"""What configure_host can set for a host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from madgpu.common import limits
from madgpu.common.options import Rule, bad_value, integer, number, parse_options, short_text


def _allow_list(key: str, value: Any) -> tuple[int | str, ...]:
    expected = 'a list of GPU indexes, or of UUIDs that start with "GPU-" or "MIG-"'
    if not isinstance(value, list):
        raise bad_value(key, expected, value)
    for entry in value:
        is_index = type(entry) is int and entry >= 0
        if not (is_index or (isinstance(entry, str) and entry.startswith(("GPU-", "MIG-")))):
            raise bad_value(key, expected, entry)
    return tuple(value)


def _simulated(key: str, value: Any) -> int | tuple[str, ...]:
    if isinstance(value, list) and len(value) <= limits.SIMULATED_GPUS:
        return tuple(short_text(f"{key}[{i}]", name) for i, name in enumerate(value))
    if type(value) is int and 0 <= value <= limits.SIMULATED_GPUS:
        return value
    expected = f"a count or a list of model names, for 0 to {limits.SIMULATED_GPUS} GPUs"
    raise bad_value(key, expected, value)


_RULES: dict[str, Rule] = {
    "gpus": _allow_list,
    "reserve_cores": integer(0, 1_000_000),
    "max_cpu_workers": integer(1, 1_000_000),
    "cache_mb": integer(0, 10**9),
    "simulated_gpus": _simulated,
    "idle_seconds": number(0, 86_400),
    "orphan_seconds": integer(5, 86_400),
    "scoring_mb": integer(64, 10**9),
    "scoring_idle_seconds": number(1, 31 * 86_400),
}


@dataclass(frozen=True)
class HostSettings:
    # The allowed GPUs, by index or UUID. None allows every GPU.
    gpus: tuple[int | str, ...] | None = None
    reserve_cores: int = 0
    # For these two and scoring_mb, None means the default that `Memory` works out.
    max_cpu_workers: int | None = None
    cache_mb: int | None = None
    # A number of GPUs, or a list of their model names. Any value but None, even 0, hides the real
    # GPUs.
    simulated_gpus: int | tuple[str, ...] | None = None
    # How long an idle CPU worker is kept; 0 keeps none.
    idle_seconds: float = 60
    # The longest that a worker outlives the loss of the network to its coordinator.
    orphan_seconds: int = 120
    # The limit on the private memory of all scoring processes, and how long an idle one is kept.
    scoring_mb: int | None = None
    scoring_idle_seconds: float = 300

    @classmethod
    def parse(cls, json_text: str | None) -> HostSettings:
        return cls(**parse_options(json_text, _RULES, "setting"))
