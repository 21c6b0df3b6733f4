import contextlib
import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from madgpu.devices.host import discovery
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.inventory import settled_inventory, take_inventory
from madgpu.devices.host.leases import Leases
from madgpu.devices.host.settings import HostSettings
from madgpu.devices.placement import gpu_memory
from madgpu.devices.placement.cluster import Host
from tests.helpers import nvml_stand_in
from tests.helpers.nvml_stand_in import Device, hung_processes, write_scenario
from tests.helpers.waiting import until

INSTALLATION = Installation(sys.executable, "")
THREE = [Device("GPU-aa11"), Device("GPU-aa22"), Device("GPU-bb33")]
A100 = Device(
    "GPU-a100",
    "A100",
    40000,
    mig={
        0: Device("MIG-one", "A100 MIG 3g.20gb", 20000),
        2: Device("MIG-two", "A100 MIG 1g.5gb", 5000),
        3: Device("MIG-foreign", fault="denied"),
    },
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nvml_stand_in.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def scenario(library, tmp_path, monkeypatch):
    path = tmp_path / "scenario"
    for name, value in nvml_stand_in.environment(library, path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return path


def inventory(loads=None, hostname="h1", pause=lambda: None, **settings):
    parsed = HostSettings.parse(json.dumps(settings))
    return take_inventory(INSTALLATION, hostname, parsed, loads or {}, pause)


def usable(host):
    return [gpu.uuid for gpu in host.gpus if gpu.usable]


def test_healthy_gpus(scenario):
    write_scenario(
        scenario,
        Device("GPU-z", "NVIDIA H100 80GB", 81559, used_mb=10, reserved_mb=500, utilization=37),
        Device("GPU-a", utilization=-1, fault="old-driver"),
    )
    host = inventory(reserve_cores=3)
    assert [(g.index, g.uuid, g.name, g.memory_mb, g.utilization) for g in host.gpus] == [
        (0, "GPU-z", "NVIDIA H100 80GB", 81559, 37),
        (1, "GPU-a", "Tesla T4", 16000, None),
    ]
    assert (host.gpus[0].memory_used_mb, host.gpus[0].reserved_mb) == (10, 500)
    assert usable(host) == ["GPU-z", "GPU-a"]
    assert (host.reserve_cores, host.driver, host.reason) == (3, "550.54.15", "")
    assert Host.from_json(json.loads(json.dumps(host.to_json()))) == host


def test_no_library():
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has an NVIDIA driver")
    assert "no NVIDIA driver is installed" in inventory().reason


def test_driver_not_loaded(scenario):
    assert "not loaded" in inventory().reason


@pytest.mark.parametrize(
    ("init", "reason"),
    [
        ("none", "lists no GPU"),
        ("mismatch", "version mismatch"),
        ("denied", "no permission"),
        ("unknown", "NVML failed (Unknown Error)"),
        ("crash", "crashed (signal 11)"),
    ],
)
def test_a_host_without_gpus_says_why(scenario, init, reason):
    write_scenario(scenario, init=init)
    host = inventory()
    assert host.gpus == ()
    assert reason in host.reason


def test_a_driver_that_hangs(scenario, monkeypatch):
    monkeypatch.setattr(discovery, "START_SECONDS", 1)
    write_scenario(scenario, *THREE, init="hang")
    host = inventory()
    assert host.gpus == ()
    assert "timed out" in host.reason


@pytest.mark.parametrize(
    ("script", "reason"), [(None, "could not start"), ("echo no pynvml >&2; exit 1", "no pynvml")]
)
def test_a_broken_interpreter(tmp_path, script, reason):
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o700)
    host = take_inventory(Installation(str(python), ""), "h1", HostSettings(), {}, lambda: None)
    assert reason in host.reason


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("lost", "lost: the driver cannot reach it"),
        ("late-lost", "lost: the driver cannot reach it"),
        ("unknown", "lost: NVML cannot read it"),
        ("denied", "no permission"),
        ("crash", "lost: the NVML probe crashed"),
        ("late-crash", "lost: the NVML probe crashed"),
        ("hang", "lost: the NVML probe timed out"),
        ("late-hang", "lost: the NVML probe timed out"),
    ],
)
def test_one_bad_gpu_among_good_ones(scenario, monkeypatch, fault, reason):
    monkeypatch.setattr(discovery, "GPU_SECONDS", 1)
    write_scenario(scenario, Device("GPU-a"), Device("GPU-bad", fault=fault), Device("GPU-c"))
    host = inventory()
    assert usable(host) == ["GPU-a", "GPU-c"]
    assert [gpu.index for gpu in host.gpus] == [0, 1, 2]
    assert reason in host.gpus[1].reason
    assert (host.gpus[1].uuid == "GPU-bad") == fault.startswith("late-")
    left = [Path(f"/proc/{pid}").exists() for pid in hung_processes(scenario)]
    assert left == ([False] if "hang" in fault else [])


def test_bad_gpus_first_and_last(scenario):
    write_scenario(scenario, Device("GPU-a", fault="crash"), THREE[0], Device("c", fault="crash"))
    assert [gpu.usable for gpu in inventory().gpus] == [False, True, False]


def test_the_probe_is_not_restarted_for_ever(scenario, monkeypatch):
    monkeypatch.setattr(discovery, "TOTAL_SECONDS", 0)
    write_scenario(scenario, Device("GPU-a", fault="crash"), Device("GPU-b"))
    assert "not examined" in inventory().gpus[1].reason


def test_what_the_library_prints_is_ignored(scenario):
    write_scenario(scenario, Device("GPU-a", fault="chatter"))
    assert usable(inventory()) == ["GPU-a"]


def test_a_cancel_ends_the_probe(scenario):
    write_scenario(scenario, init="hang")

    def pause():
        if hung_processes(scenario):
            raise KeyboardInterrupt

    descriptors = os.listdir("/proc/self/fd")
    with pytest.raises(KeyboardInterrupt):
        inventory(pause=pause)
    assert not Path(f"/proc/{hung_processes(scenario)[0]}").exists()
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


def test_a_hung_probe_exits_cleanly_when_its_parent_is_gone(scenario):
    write_scenario(scenario, init="hang")
    command = INSTALLATION.command("madgpu.devices.host.nvml_probe", "0")
    with subprocess.Popen(command, stdin=subprocess.PIPE) as probe, contextlib.ExitStack() as stack:
        stack.callback(probe.kill)
        until(lambda: hung_processes(scenario))
        probe.stdin.close()
        assert probe.wait(20) == 0


def test_compute_modes_and_unknown_memory(scenario):
    write_scenario(
        scenario,
        Device("GPU-a", mode="prohibited"),
        Device("GPU-b", mode="exclusive"),
        Device("GPU-c", memory_mb=0),
    )
    prohibited, exclusive, unmeasured = inventory().gpus
    assert not prohibited.usable and "prohibited" in prohibited.reason
    assert exclusive.usable and exclusive.exclusive and "exclusive" in exclusive.reason
    assert not unmeasured.usable and "memory" in unmeasured.reason


def test_mig_instances_stand_for_their_card(scenario):
    write_scenario(scenario, A100, Device("GPU-bare", mig={}))
    gpus = inventory().gpus
    assert [(g.index, g.uuid, g.memory_mb, g.usable) for g in gpus] == [
        (0, "MIG-one", 20000, True),
        (0, "MIG-two", 5000, True),
        (1, "GPU-bare", 0, False),
    ]
    assert "MIG instance 2 of GPU-a100" in gpus[1].reason
    assert "no instance" in gpus[2].reason


@pytest.mark.parametrize(
    ("value", "allowed"),
    [
        ("", []),
        ("2, 0", ["GPU-aa11", "GPU-bb33"]),
        ("1,-1,2", ["GPU-aa22"]),
        ("1,9,2", ["GPU-aa22"]),
        ("1,2,1", []),
        ("GPU-bb,GPU-aa11", ["GPU-aa11", "GPU-bb33"]),
        ("GPU-aa,2", []),
        ("MIG-two", ["MIG-two"]),
        ("3", ["MIG-one", "MIG-two"]),
        ("GPU-a100", ["MIG-one", "MIG-two"]),
    ],
)
def test_cuda_visible_devices(scenario, monkeypatch, value, allowed):
    write_scenario(scenario, *THREE, A100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    host = inventory()
    assert usable(host) == allowed
    assert sum("CUDA_VISIBLE_DEVICES" in gpu.reason for gpu in host.gpus) == 5 - len(allowed)


def test_a_lost_gpu_in_the_variable_does_not_hide_the_next(scenario, monkeypatch):
    write_scenario(scenario, Device("GPU-bad", fault="lost"), *THREE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bad,GPU-bb33")
    assert usable(inventory()) == ["GPU-bb33"]


def test_both_allow_lists_apply(scenario, monkeypatch):
    write_scenario(scenario, *THREE)
    assert usable(inventory(gpus=[7, "GPU-bb33", 0])) == ["GPU-aa11", "GPU-bb33"]
    assert usable(inventory(gpus=[])) == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    host = inventory(gpus=[1, 2])
    assert usable(host) == ["GPU-aa22"]
    assert '"gpus" setting' in host.gpus[0].reason


def test_outside_memory_is_what_leases_and_the_driver_do_not_explain(scenario):
    cards = [Device(f"GPU-{n}", memory_mb=16400, reserved_mb=400, used_mb=9000) for n in "abc"]
    write_scenario(scenario, *cards)
    gpus = inventory(loads={"GPU-b": 0.5, "GPU-c": 1.0}).gpus
    assert [(gpu.load, gpu.outside_mb) for gpu in gpus] == [(0, 9000), (0.5, 1000), (1, 0)]


def test_cards_that_answer_only_some_questions(scenario):
    write_scenario(scenario, Device("GPU-a", fault="wsl"), Device("GPU-b", "NVIDIA GB10", 0))
    wsl, unified = inventory().gpus
    assert wsl.usable and wsl.utilization is None
    host_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20
    assert unified.usable and unified.shares_memory
    assert unified.memory_mb - unified.reserved_mb == pytest.approx(host_mb / 2, abs=2)


def test_a_cap_leaves_room_for_the_libraries_of_the_card(scenario):
    write_scenario(scenario, *(Device(f"GPU-{n}", capability=n) for n in (6, 7, 8, 9, 12, 0)))
    gpus = inventory().gpus
    left = [16000 - 600 - gpu_memory.memory_limit(gpu, 1, 0) for gpu in gpus]
    assert left == [675, 1050, 1536, 1800, 1800, 1800]
    assert [gpu_memory.memory_limit(gpus[3], share, 0) for share in (0.1, 0.05, 0.04)] == [
        500,
        128,
        None,
    ]


@pytest.mark.parametrize("outside_mb", [0, 3000])
def test_memory_that_outlives_its_lease_is_waited_for(scenario, tmp_path, outside_mb):
    def settled():
        return settled_inventory(INSTALLATION, "h1", HostSettings(), leases, lambda: None).gpus[0]

    def free_after_the_first_look(host):
        looks.append(host.gpus[0].outside_mb)
        write_scenario(scenario, Device("GPU-a", used_mb=outside_mb))
        return Leases.are_settling(leases, host)

    write_scenario(scenario, Device("GPU-a", used_mb=outside_mb))
    leases, looks = Leases(str(tmp_path)), []
    leases.take_of(settled(), 1, job_id=1).close()
    write_scenario(scenario, Device("GPU-a", used_mb=15000))
    leases.are_settling = free_after_the_first_look
    assert settled().outside_mb == outside_mb
    assert looks == [15000, outside_mb]


def test_simulated_gpus_need_no_probe(scenario, monkeypatch):
    write_scenario(scenario, init="hang")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    first = inventory(simulated_gpus=2)
    second = inventory(hostname="h2", simulated_gpus=["T4", "A100"])
    assert len({*usable(first), *usable(second)}) == 4
    assert all(gpu.simulated and "simulated" in gpu.uuid for gpu in first.gpus + second.gpus)
    assert [gpu.name for gpu in second.gpus] == ["T4", "A100"]
    assert inventory(simulated_gpus=2, loads={first.gpus[1].uuid: 0.5}).gpus[1].load == 0.5
    assert usable(inventory(simulated_gpus=2, gpus=[1])) == [first.gpus[1].uuid]
    assert inventory(simulated_gpus=0).gpus == ()
    assert hung_processes(scenario) == []
