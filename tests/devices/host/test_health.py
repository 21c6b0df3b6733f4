import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from madgpu.common.cuda_errors import find_cuda_error
from madgpu.common.errors import MadgpuError
from madgpu.devices.host import drains, health, leases
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.inventory import take_inventory
from madgpu.devices.host.leases import Leases
from madgpu.devices.host.outages import Outages
from madgpu.devices.host.settings import HostSettings
from tests.helpers import cuda_stand_in, nvml_stand_in
from tests.helpers.nvml_stand_in import Device, write_health, write_scenario

PARTITIONED = Device("GPU-a", mig={0: Device("MIG-one"), 1: Device("MIG-two")})


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libraries")
    cuda_stand_in.build(directory)
    return nvml_stand_in.build(directory)


class Machine:
    def __init__(self, root):
        self.scenario = root / "scenario"
        self.installation = Installation(sys.executable, "", str(root / "run"), str(root))
        self.outages, self.leases = Outages(self.installation), Leases.of(self.installation)
        write_scenario(self.scenario, Device("GPU-a"), Device("GPU-b"))

    def look(self, **health_of_first):
        write_health(self.scenario, {"GPU-a": health_of_first})
        host = take_inventory(self.installation, "h", HostSettings(), {}, lambda: None)
        host = health.record_faults(self.outages, host)
        self.host = health.with_outages(self.outages, "h", host)
        return self.host.gpus

    def states(self, **health_of_first):
        return [gpu.state for gpu in self.look(**health_of_first)]

    def drain(self, name):
        drains.drain(self.outages, "h", self.host, name, None)

    def undrain(self, name):
        drains.undrain(self.outages, "h", self.host, name)


@pytest.fixture
def machine(libraries, tmp_path, monkeypatch):
    for name, value in nvml_stand_in.environment(libraries, tmp_path / "scenario").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(tmp_path)


def test_the_stand_in_agrees_with_nvidias_header():
    # TensorFlow's wheel carries CUDA's headers.
    tensorflow = Path(importlib.util.find_spec("tensorflow").origin).parent
    header = next(tensorflow.glob("include/**/nvml.h"))
    source = Path(nvml_stand_in.__file__).with_suffix(".c")
    command = ["cc", "-std=c11", "-fsyntax-only", "-Werror", f'-DNVML_HEADER="{header}"', source]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"uncorrected": 1}, "uncorrected memory errors"),
        ({"remapped_rows": 1, "remap_pending": 1}, "remap of a row of its memory is pending"),
        ({"remapped_rows": 8, "remap_failed": 1}, "failed to remap"),
        ({"retirement_pending": 1}, "retirement of a page"),
        ({"lost": 1}, "cannot reach it"),
    ],
)
def test_a_fault_lasts_until_undrain(machine, values, reason):
    first, second = machine.look(**values)
    assert (first.state, first.usable, second.usable) == ("faulty", False, True)
    assert reason in first.reason and machine.leases.take("GPU-a", 1, 1) is None
    assert machine.look()[0].reason == first.reason
    machine.undrain("0")
    assert machine.states() == ["ok", "ok"]


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"unreadable": 1},
        {"corrected": 900, "uncorrected": 0},
        {"ever_uncorrected": 3, "uncorrected": 0, "remapped_rows": 3},
        {"uncorrected": 2, "remapped_rows": 1},
        {"temperature": 95, "clock_reasons": 0x1FF},
    ],
)
def test_what_is_harmless(machine, values):
    assert [(gpu.state, gpu.usable) for gpu in machine.look(**values)] == [("ok", True)] * 2


def test_only_new_memory_errors_count(machine):
    assert machine.states(uncorrected=0, remapped_rows=3)[0] == "ok"
    assert machine.states(uncorrected=1, remapped_rows=3)[0] == "faulty"
    machine.undrain(None)
    assert machine.states(uncorrected=1, remapped_rows=3)[0] == "ok"
    assert machine.states(uncorrected=2, remapped_rows=3)[0] == "faulty"


def test_an_idle_card_or_set_clocks_are_no_throttling(machine):
    assert machine.look(clock_reasons=0x1 | 0x2 | 0x10 | 0x100)[0].throttling == ""
    assert machine.look(clock_reasons=0x4 | 0x20)[0].throttling == "power cap, heat"


@pytest.mark.parametrize("was_seen", [True, False])
def test_a_card_that_fell_off_the_bus_is_still_faulty_when_it_is_back(machine, was_seen):
    if was_seen:
        machine.look()
    write_scenario(machine.scenario, Device("GPU-a", fault="lost"), Device("GPU-b"))
    lost = machine.look()[0]
    assert (lost.state, lost.uuid == "GPU-a") == ("faulty", was_seen)
    write_scenario(machine.scenario, Device("GPU-a"), Device("GPU-b"))
    assert machine.states() == ["faulty", "ok"]


def test_a_probe_that_fails_once_leaves_no_mark(machine):
    write_scenario(machine.scenario, Device("GPU-a", fault="late-crash"))
    assert machine.states() == ["faulty"]
    write_scenario(machine.scenario, Device("GPU-a"))
    assert machine.states() == ["ok"]


def test_mig_instances_are_drained_alone_but_fail_together(machine):
    write_scenario(machine.scenario, PARTITIONED)
    machine.look()
    machine.drain("MIG-two")
    assert machine.states() == ["ok", "drained"]
    assert machine.states(uncorrected=1) == ["faulty", "faulty"]
    assert machine.leases.take_of(machine.host.gpus[0], 1, 1) is None
    with pytest.raises(MadgpuError, match="undrain GPU 0 instead"):
        machine.undrain("MIG-one")
    machine.undrain("GPU-a")
    assert machine.states() == ["ok", "ok"]


def test_a_hosts_drain_covers_a_new_card_under_any_hostname(machine):
    machine.look()
    machine.drain(None)
    write_scenario(machine.scenario, Device("GPU-new"), Device("GPU-b"))
    found = take_inventory(machine.installation, "alias", HostSettings(), {}, lambda: None)
    assert not any(gpu.usable for gpu in health.with_outages(machine.outages, "alias", found).gpus)
    machine.look()
    machine.undrain(None)
    assert machine.outages.read().outages == {}


@pytest.mark.parametrize("name", ["GPU-a", None])
def test_a_card_that_was_removed_can_be_undrained(machine, name):
    machine.look(uncorrected=1)
    write_scenario(machine.scenario, Device("GPU-b"))
    assert machine.states() == ["ok"] and list(machine.outages.read().outages) == ["GPU-a"]
    machine.undrain(name)
    assert machine.outages.read().outages == {}


def test_a_full_disk_fails_a_drain_but_hides_no_fault(machine, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert machine.states(uncorrected=1) == ["faulty", "ok"]
    with pytest.raises(MadgpuError, match=r"state directory .* No space left.*--state-dir"):
        machine.drain("1")


def test_a_suspect_card_is_shared_again_only_while_it_is_busy(machine, monkeypatch):
    gpu = machine.look()[0]
    running = machine.leases.take("GPU-a", 0.5, 1)
    with machine.leases.suspect(gpu):
        assert machine.leases.take("GPU-a", 0.5, 2) is None
        monkeypatch.setattr(leases, "SUSPECT_SECONDS", 0)
        machine.leases.take("GPU-a", 0.5, 2).close()
        running.close()
        assert machine.leases.take("GPU-a", 0.5, 2) is None and machine.leases.live() == []
    assert machine.leases.loads() == {}


@pytest.mark.parametrize(
    ("status", "mode", "verdict"),
    [
        (0, "shared", ""),
        (1, "shared", "gave a wrong result"),
        (214, "shared", "failed in cuCtxSynchronize with CUDA_ERROR_ECC_UNCORRECTABLE"),
        (2, "shared", ""),
        (46, "shared", "failed in cuCtxSynchronize with CUDA_ERROR_DEVICE_UNAVAILABLE"),
        (46, "exclusive", ""),
    ],
)
def test_the_self_test_blames_the_card_only_for_its_own_faults(machine, status, mode, verdict):
    write_health(machine.scenario, {"GPU-a": {"cuda": status}})
    command = machine.installation.command("madgpu.devices.host.cuda_self_test", mode)
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "GPU-a"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stdout.strip(), bool(done.stderr)) == (verdict, bool(status and not verdict))


@pytest.mark.parametrize(
    ("text", "is_error"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", True),
        ("failed to synchronize: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access", True),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", True),
        ("CUDA failed with error 999; check nvidia-smi", True),
        ("failed to allocate 2.00GiB: CUDA_ERROR_OUT_OF_MEMORY: out of memory", False),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", False),
        ("ZeroDivisionError: division by zero", False),
    ],
)
def test_cuda_errors_are_recognized(text, is_error):
    assert find_cuda_error(f"epoch 1\n{text}\n") == (text if is_error else None)
