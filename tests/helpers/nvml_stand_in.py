"""Builds the stand-in NVML library, and writes the scenarios that it plays."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

SCENARIO_VARIABLE = "NVML_STAND_IN_SCENARIO"
COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}


@dataclass
class Device:
    uuid: str
    name: str = "Tesla T4"
    memory_mb: int = 16000
    used_mb: int = 0
    reserved_mb: int = 0
    # A negative value means that the query is not supported.
    utilization: int = 0
    mode: str = "default"
    # The fault is lost, denied, unknown, hang, crash or chatter. With the prefix "late-", it
    # happens after the UUID is read. The fault old-driver lacks version 2 of the memory call,
    # and the fault wsl makes the utilization query fail.
    fault: str = "none"
    # MIG instances by slot. None means that MIG is off.
    mig: dict[int, Device] | None = None
    # 0 means that the driver does not report it.
    capability: int = 7

    def line(self, slot=-1):
        return (
            f"{slot} {self.uuid} {self.fault} {self.memory_mb} {self.used_mb} {self.reserved_mb}"
            f" {self.utilization} {COMPUTE_MODES[self.mode]} {int(self.mig is not None)}"
            f" {self.capability} {self.name}\n"
        )


def build(directory) -> Path:
    """Compiles libnvidia-ml.so.1 in `directory`, and returns the library's path."""
    library = Path(directory) / "libnvidia-ml.so.1"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-std=c11", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def environment(library, scenario):
    """The variables that make a process use the library. No scenario file means no driver."""
    paths = [str(Path(library).parent), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        SCENARIO_VARIABLE: str(scenario),
    }


def write_scenario(path, *gpus, init="none"):
    """`init` is the fault of nvmlInit: mismatch, denied, unknown, hang or crash."""
    lines = [f"{init}\n"]
    for gpu in gpus:
        lines.append(gpu.line())
        lines.extend(instance.line(slot) for slot, instance in (gpu.mig or {}).items())
    Path(path).write_text("".join(lines))


def hung_processes(scenario):
    """The ids of the processes that a hang in this scenario has caught."""
    path = Path(f"{scenario}.hung")
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def write_health(scenario, health):
    """`health` has each card's values by UUID. A query whose key a card lacks is not supported.

    The keys are those that nvml_stand_in.c looks up. With `lost`, every such query says that the
    card is lost, and with `unreadable`, each gives an unknown error. The key `cuda` is for the
    stand-in of CUDA's driver.
    """
    lines = (f"{uuid} {key} {value}\n" for uuid in health for key, value in health[uuid].items())
    staged = Path(f"{scenario}.next")
    staged.write_text("".join(lines))
    staged.replace(f"{scenario}.health")


def support_events(scenario):
    """Makes the cards support events, and forgets the earlier ones."""
    for suffix in ("events", "watched"):
        Path(f"{scenario}.{suffix}").write_text("")
        Path(f"{scenario}.{suffix}").chmod(0o666)


def watched_cards(scenario):
    """The UUID of the card of each registration for events so far."""
    return Path(f"{scenario}.watched").read_text().split()


def send_xids(scenario, uuid, *xids):
    with open(f"{scenario}.events", "a") as events:
        events.write("".join(f"{uuid} {xid}\n" for xid in xids))
