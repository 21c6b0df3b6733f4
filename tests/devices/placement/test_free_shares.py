"""Which shares a job with groups takes, and how its groups move among them."""

from madgpu.devices.placement import group_moves
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.free_shares import FreeShares
from madgpu.devices.placement.options import Placement

SEGMENTS = [Segment(0, "a"), Segment(1, "a"), Segment(2, "b")]


def hosts(loads=(), **limits):
    """Host a has one GPU, and host b has three."""
    gpus = [Gpu(n, f"GPU-{n}", "T4", 16000, load=dict(loads).get(n, 0)) for n in range(4)]
    return {"a": Host(8, tuple(gpus[:1]), **limits), "b": Host(8, tuple(gpus[1:]), **limits)}


def planned(count, cluster, running=(), **options):
    placement = Placement(gpu_fraction=0.5, **options)
    return FreeShares(SEGMENTS, placement, count=count, running=running).plan(cluster)


def cards(assignments):
    return [each.gpu.index for each in assignments]


def test_shares_spread_over_all_hosts_before_they_stack():
    assert sorted(cards(planned(4, hosts()))) == [0, 1, 2, 3]
    everything = planned(99, hosts())
    assert sorted(cards(everything)) == [0, 0, 1, 1, 2, 2, 3, 3]
    ids = [each.segment.content for each in everything]
    assert len(set(ids)) == 8 and {0, 1, 2} < set(ids)


def test_a_job_waits_only_if_no_share_is_free():
    (only,) = planned(99, hosts({0: 1, 1: 1, 2: 0.5, 3: 1}))
    assert (only.gpu.index, only.waits, only.segment.content) == (2, False, 2)
    assert [each.waits for each in planned(99, hosts(dict.fromkeys(range(4), 1)))] == [True]


def test_limits_count_the_workers_that_run_already():
    running = planned(1, hosts(), max_gpus=2)
    more = planned(99, hosts({running[0].gpu.index: 0.5}), running, max_gpus=2)
    assert len(more) == 3 and len(set(cards([*running, *more]))) == 2
    assert len({each.segment.content for each in (*running, *more)}) == 4
    assert len(planned(99, hosts(max_workers=3))) == 2 + 3


def test_without_gpus_there_is_a_worker_for_each_segment_at_most():
    bare = {"a": Host(8), "b": Host(8)}
    assert [each.device for each in planned(99, bare)] == ["cpu"] * 3
    assert [each.device for each in planned(1, bare)] == ["cpu", "none", "none"]


def test_every_worker_starts_with_a_group():
    workers = {each.segment.content: each for each in planned(8, hosts())}
    for total in (8, 9, 12, 100):
        queued = {**dict.fromkeys(workers, 0), 0: total - 1, 2: 1}
        for giver, taker, groups in group_moves.dealt(queued, workers):
            queued[giver], queued[taker] = queued[giver] - groups, queued[taker] + groups
        assert min(queued.values()) >= 1 and sum(queued.values()) == total


def test_the_last_group_goes_to_the_least_loaded_card():
    workers = {each.segment.content: each for each in planned(8, hosts())}
    on = {card: [w for w, each in workers.items() if each.gpu.index == card] for card in range(4)}
    idle = [on[1][0], *on[3]]
    (move,) = group_moves.for_idle(idle, {on[1][1]: 1}, workers)
    assert move.taker in on[3] and move.groups == 1
