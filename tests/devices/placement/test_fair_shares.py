"""The rules of the queue, on a simulated clock."""

from statistics import mean

import pytest

from madgpu.devices.placement.fairness import HALF_LIFE_SECONDS, STARVING_SECONDS, Balance, Phase
from tests.helpers.queue_simulation import LOAD, ROUND, Cluster, day

HOUR = 3600


def run_until_started(cluster, *jobs):
    while any(job.first_start is None for job in jobs):
        assert cluster.now < 100 * HOUR
        cluster.step()
    return [job.first_start for job in jobs]


@pytest.mark.parametrize("fair", [True, False])
def test_priority_then_recent_use_then_arrival(fair):
    cluster = Cluster(fair)
    run_until_started(cluster, cluster.submit("heavy", 16, 700))
    heavy, light, later = (cluster.submit(role, 16, 60) for role in ("heavy", "light", "light"))
    urgent = cluster.submit("heavy", 16, 60, priority=1)
    order = (urgent, light, later, heavy) if fair else (urgent, heavy, light, later)
    starts = run_until_started(cluster, *order)
    assert starts == sorted(set(starts))


def test_use_is_forgotten_by_half():
    assert Balance(8, at=5).value(5 + 2 * HALF_LIFE_SECONDS) == 2


@pytest.mark.parametrize("priority", [0, 5])
def test_nobody_starves_behind_an_endless_stream(priority):
    cluster = Cluster()
    cluster.balances["heavy"] = Balance(10**9)
    run_until_started(cluster, cluster.submit("light", 1, 900))
    starving = cluster.submit("heavy", 16, 60)
    while starving.first_start is None:
        assert cluster.now < STARVING_SECONDS + HOUR
        cluster.submit("light", 1, 900, priority)
        cluster.step(300)
    assert starving.first_start > STARVING_SECONDS


def test_only_as_many_jobs_yield_as_make_room():
    cluster = Cluster()
    low = [cluster.submit("low", 4, HOUR, yields=n > 0) for n in range(4)]
    run_until_started(cluster, *low)
    hopeless = cluster.submit("high", 16, 60, priority=1)
    cluster.step(300)
    assert cluster.yields == 0
    del cluster.jobs[hopeless.entry.job_id]
    asked, urgent = cluster.now, cluster.submit("high", 5, 60, priority=1)
    assert run_until_started(cluster, urgent) == [asked + ROUND] and cluster.yields == 2


def test_a_background_job_borrows_idle_gpus_from_another_role_alone():
    for role, borrows in (("other", True), ("own", False)):
        cluster = Cluster()
        cluster.balances["other"] = Balance(10**9)
        run_until_started(cluster, cluster.submit("own", 1, 900))
        large, small = cluster.submit("own", 16, 60), cluster.submit(role, 1, 9 * HOUR, yields=True)
        assert run_until_started(cluster, large) == [LOAD + 900 + ROUND * borrows]
        assert (small.first_start is not None) == borrows


def test_a_cap_holds_a_role_back_in_order_and_nobody_else():
    cluster = Cluster()
    jobs = [cluster.submit("capped", gpus, 600, cap=4) for gpus in (3, 16, 1)]
    other = cluster.submit("other", 12, 9 * HOUR)
    cluster.step(1)
    phases = [job.entry.claim.phase for job in (*jobs, other)]
    assert phases == [Phase.RUNNING, Phase.CAPPED, Phase.CAPPED, Phase.RUNNING]
    run_until_started(cluster, jobs[1])
    assert len(jobs[1].entry.claim.gpus) == 4 and jobs[2].first_start is None


def test_max_gpus_takes_those_that_are_free():
    cluster = Cluster()
    jobs = [cluster.submit("one", 1, HOUR) for _ in range(16)]
    assert run_until_started(cluster, *jobs) == [0] * 16


@pytest.mark.parametrize("days", [1, pytest.param(5, marks=pytest.mark.long)])
def test_a_day_keeps_the_gpus_busy_and_the_shares_equal(days):
    clusters = [day(seed, fair=True) for seed in range(days)]
    assert mean(each.busy for each in clusters) >= 0.95
    assert mean(each.spread for each in clusters) <= 0.1
