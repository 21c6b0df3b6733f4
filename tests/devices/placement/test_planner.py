from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from madgpu.common.errors import NO_RESOURCES, MadgpuError
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.planner import plan


def on_one_host(segments, *gpus, idle=(), **options):
    defaults = {"name": "T4", "memory_mb": 16000}
    host = Host(8, tuple(Gpu(i, f"GPU-{i}", **{**defaults, **gpu}) for i, gpu in enumerate(gpus)))
    return plan([Segment(n, "h") for n in range(segments)], {"h": host}, Placement(**options), idle)


def devices(assignments):
    return [each.gpu.index if each.gpu else each.device for each in assignments]


def test_a_row_has_the_columns_of_device_map():
    assert on_one_host(2, {"usable": False}, {}, gpu_fraction=0.5)[1].row() == {
        "segment_id": 1,
        "hostname": "h",
        "local_rank": 1,
        "segments_on_host": 2,
        "gpus_on_host": 1,
        "device": "gpu",
        "gpu_index": 1,
        "gpu_uuid": "GPU-1",
        "gpu_name": "T4",
        "gpu_fraction": 0.5,
        "cpu_threads": 4,
        "reason": "takes 0.5 of GPU 1",
    }


def test_other_options_are_ignored():
    assert Placement.from_options({"seed": 1, "max_gpus": 2}) == Placement(max_gpus=2)


def test_idle_segments_keep_their_rank_and_take_nothing():
    assignments = on_one_host(3, {}, idle=[0])
    assert devices(assignments) == ["none", 0, "cpu"]
    assert [(a.local_rank, a.cpu_threads) for a in assignments] == [(0, 0), (1, 4), (2, 4)]
    assert devices(on_one_host(1, idle=[0], device="gpu")) == ["none"]


def test_the_order_of_choice():
    gpus = [{"load": 0.75}, {"outside_mb": 1000}, {"load": 0.5}, {"load": 0.25}, {"load": 0.25}]
    assignments = on_one_host(6, *gpus, gpu_fraction=0.5)
    assert devices(assignments) == [3, 4, 2, 1, 1, 0]
    assert [each.waits for each in assignments] == [False] * 5 + [True]


def test_an_exclusive_gpu_is_leased_whole():
    (only,) = on_one_host(1, {"exclusive": True}, gpu_fraction=0.25)
    assert (only.gpu_fraction, only.memory_limit_mb) == (1, 15400)
    assert "exclusive" in only.reason


@pytest.mark.parametrize(
    ("gpu", "fraction", "limits"),
    [
        ({}, 1, [15400, None]),
        ({"reserved_mb": 400}, 0.5, [7200, 7200, None]),
        ({"outside_mb": 8000}, 1, [7400]),
        ({"outside_mb": 8001}, 1, [None]),
        ({"outside_mb": 3000}, 0.5, [7400, 4400]),
        ({"outside_mb": 6000}, 0.5, [7400, None]),
        ({"outside_mb": 3000, "load": 0.5}, 0.5, [4400]),
        ({}, 0.1, [1000] * 10 + [None]),
    ],
)
def test_memory_limits(gpu, fraction, limits):
    assignments = on_one_host(len(limits), gpu, gpu_fraction=fraction)
    assert [each.memory_limit_mb for each in assignments] == limits


def test_memory_that_another_job_will_return_is_waited_for():
    assert on_one_host(1, {"outside_mb": 6000, "load": 0.5}, gpu_fraction=0.5)[0].waits


@pytest.mark.parametrize(
    ("gpu", "fraction", "reason"),
    [
        ({"outside_mb": 15000}, 1, "outside the database hold 15000 of the 16000 MB"),
        ({"outside_mb": 500, "exclusive": True}, 1, "exclusive mode and a program outside"),
        ({}, 0.01, "too little for a CUDA context; raise it to 0.046"),
        ({"memory_mb": 512}, 1, "a worker needs 728 MB"),
        ({"usable": False, "reason": "lost"}, 1, "GPU 0 is unusable (lost)"),
    ],
)
def test_a_gpu_that_is_passed_over_has_a_reason(gpu, fraction, reason):
    (only,) = on_one_host(1, gpu, gpu_fraction=fraction)
    assert only.device == "cpu" and reason in only.reason
    with pytest.raises(MadgpuError) as raised:
        on_one_host(1, gpu, gpu_fraction=fraction, device="gpu")
    assert raised.value.sqlstate == NO_RESOURCES and reason in str(raised.value)


def test_a_host_without_gpus_passes_on_its_reason():
    (only,) = plan([Segment(0, "h")], {"h": Host(1, reason="no driver")}, Placement())
    assert only.reason == "h has no GPU: no driver"


def test_same_gpu_model_prefers_workers_then_memory_then_a_free_card():
    large = {"name": "A100", "memory_mb": 40000}
    assert devices(on_one_host(1, {}, {}, large, same_gpu_model=True)) == [2]
    three = on_one_host(3, {}, {}, large, same_gpu_model=True)
    assert devices(three) == [0, 1, "cpu"] and "same_gpu_model" in three[2].reason
    assert devices(on_one_host(1, {"load": 1}, {"name": "V100"}, same_gpu_model=True)) == [1]


def test_max_gpus_counts_cards_and_not_workers():
    assignments = on_one_host(3, {}, {}, gpu_fraction=0.5, max_gpus=1)
    assert devices(assignments) == [0, 0, "cpu"] and "max_gpus" in assignments[2].reason


@st.composite
def situations(draw):
    """Hosts draw their GPUs from one pool, so that two hostnames may see the same card."""
    card = st.fixed_dictionaries(
        {
            "name": st.sampled_from(["T4", "V100"]),
            "load": st.sampled_from([0, 0, 0.25, 0.5, 1]),
            "outside_mb": st.sampled_from([0, 0, 0, 3000, 12000]),
            "usable": st.sampled_from([True, True, True, False]),
            "exclusive": st.sampled_from([False, False, False, True]),
        }
    )
    pool = draw(st.lists(card, min_size=6, max_size=6))
    hosts = {}
    for name in "abc":
        seen = draw(st.lists(st.integers(0, 5), unique=True))
        gpus = tuple(Gpu(i, f"GPU-{n}", memory_mb=16000, **pool[n]) for i, n in enumerate(seen))
        hosts[name] = Host(draw(st.integers(1, 32)), gpus, draw(st.integers(0, 4)))
    homes = draw(st.dictionaries(st.integers(0, 20), st.sampled_from("abc"), min_size=1))
    placement = Placement(
        gpu_fraction=draw(st.sampled_from([1, 0.5, 1 / 3]) | st.floats(0.1, 1)),
        max_gpus=draw(st.none() | st.integers(1, 4)),
        same_gpu_model=draw(st.booleans()),
    )
    segments = [Segment(content, name) for content, name in homes.items()]
    return segments, hosts, placement, draw(st.sets(st.sampled_from(sorted(homes)), max_size=2))


for_any_situation = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def fractions(assignments):
    total = Counter()
    for each in assignments:
        if each.gpu:
            total[each.gpu.uuid] += each.gpu_fraction
    return total


@for_any_situation
@given(situations())
def test_no_gpu_is_over_its_capacity(situation):
    _, hosts, placement, _ = situation
    on_gpu = [each for each in plan(*situation) if each.gpu]
    planned, immediate = fractions(on_gpu), fractions(a for a in on_gpu if not a.waits)
    for each in on_gpu:
        gpu = each.gpu
        assert gpu.usable and gpu in hosts[each.segment.hostname].gpus
        assert planned[gpu.uuid] <= 1 + 1e-6
        assert gpu.load + immediate[gpu.uuid] <= 1 + 1e-6
        sharers = [other for other in on_gpu if other.gpu.uuid == gpu.uuid]
        assert sum(a.memory_limit_mb + 600 for a in sharers) + gpu.outside_mb <= gpu.memory_mb
        assert len(sharers) == 1 or not gpu.exclusive
    assert len(planned) <= (placement.max_gpus or 6)
    assert len({each.gpu.name for each in on_gpu}) <= 1 or not placement.same_gpu_model


@for_any_situation
@given(situations())
def test_no_segment_is_on_a_cpu_while_a_gpu_it_may_use_has_room(situation):
    _, hosts, placement, _ = situation
    assignments = plan(*situation)
    taken = fractions(assignments)
    models = {each.gpu.name for each in assignments if each.gpu}
    for each in (each for each in assignments if each.device == "cpu"):
        for gpu in hosts[each.segment.hostname].gpus:
            wanted = 1 if gpu.exclusive else placement.gpu_fraction
            memory_left = gpu.memory_mb * (1 - taken[gpu.uuid]) - gpu.outside_mb
            assert (
                not gpu.usable
                or taken[gpu.uuid] + wanted > 1
                or memory_left < wanted * gpu.memory_mb / 2 + 1
                or (gpu.exclusive and gpu.outside_mb)
                or (len(taken) == placement.max_gpus and gpu.uuid not in taken)
                or (placement.same_gpu_model and models and gpu.name not in models)
            )


@for_any_situation
@given(situations())
def test_ranks_cores_and_reasons(situation):
    segments, hosts, placement, idle = situation
    assignments = plan(*situation)
    assert assignments == plan(segments[::-1], hosts, placement, idle)
    assert [a.segment.content for a in assignments] == sorted(s.content for s in segments)
    assert {a.segment.content for a in assignments if a.device == "none"} == idle
    assert all(each.reason for each in assignments)
    for name, host in hosts.items():
        local = [each for each in assignments if each.segment.hostname == name]
        assert [each.local_rank for each in local] == list(range(len(local)))
        threads = [each.cpu_threads for each in local if each.device != "none"]
        assert all(threads)
        assert sum(threads) <= max(host.cores - host.reserve_cores, len(threads))
