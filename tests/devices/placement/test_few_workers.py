"""Which devices a job takes if only a few workers help it."""

import pytest

from madgpu.common.errors import MadgpuError
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.few_workers import FewWorkers, UsefulWorkers
from madgpu.devices.placement.options import Placement

SEGMENTS = [Segment(0, "a"), Segment(1, "a"), Segment(2, "b")]
WITHOUT_GPUS = {"a": Host(8, ()), "b": Host(8, ())}


def hosts(*busy):
    """Host a has two GPUs, and host b has one."""
    gpus = [Gpu(n, f"GPU-{n}", "T4", 16000, load=float(n in busy)) for n in range(3)]
    return {"a": Host(8, tuple(gpus[:2])), "b": Host(8, tuple(gpus[2:]))}


def taken(cluster, gpus=1, cpus=2, **options):
    demand = FewWorkers.of(SEGMENTS, Placement(**options), UsefulWorkers(gpus, cpus))
    return [
        (each.segment.content, each.gpu.index if each.gpu else "cpu", each.waits)
        for each in demand.plan(cluster)
        if each.device != "none"
    ]


def test_it_takes_a_free_gpu_on_any_host_and_waits_only_if_there_is_none():
    assert taken(hosts()) == [(0, 0, False)]
    assert taken(hosts(0)) == [(0, 1, False)]
    assert taken(hosts(0, 1)) == [(2, 2, False)]
    assert [waits for *_, waits in taken(hosts(0, 1, 2))] == [True]


def test_it_takes_one_share_of_the_gpu_and_no_cpu_beside_it():
    assert taken(hosts(), gpu_fraction=0.25) == [(0, 0, False)]
    assert taken({**hosts(), "a": Host(8, ())}, gpus=3) == [(2, 2, False)]


def test_limits_hold_for_a_larger_job():
    assert len(taken(hosts(), gpus=9)) == 3
    assert len(taken(hosts(), gpus=9, max_gpus=2)) == len(taken(hosts(), 9, role_max_gpus=2)) == 2


@pytest.mark.parametrize(
    ("cluster", "options"),
    [(WITHOUT_GPUS, {}), (hosts(), {"device": "cpu"}), (hosts(), {"role_max_gpus": 0})],
)
def test_cpu_workers_spread_over_the_hosts(cluster, options):
    assert taken(cluster, **options) == [(0, "cpu", False), (2, "cpu", False)]


def test_a_demand_for_gpus_is_not_met_with_cpus():
    with pytest.raises(MadgpuError, match="no segment can have a GPU"):
        taken(WITHOUT_GPUS, device="gpu")
