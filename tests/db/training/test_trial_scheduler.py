"""The search's scheduler, on a simulated clock."""

import heapq
import random
from collections import Counter, namedtuple

import pytest

from madgpu.db.coordinator.training.trial_scheduler import Scheduler, explain

Run = namedtuple("Run", "trial slot gpu start end")


def slots(gpus, each):
    return {slot: f"GPU-{slot % gpus}" for slot in range(gpus * each)}


def simulate(devices, steps, max_active=None, hop=False):
    """`steps` has each trial's list of step lengths. A hopping trial visits the slots in rounds."""
    scheduler = Scheduler(devices, max_active or 2 * len(devices))
    waiting, left = iter(range(len(steps))), [list(lengths) for lengths in steps]
    unvisited = [set(devices) for _ in steps]
    now, ending, runs, between = 0, [], [], set()
    while True:
        for trial, slot in scheduler.assign(lambda: next(waiting, None)):
            between.discard(trial)
            runs.append(Run(trial, slot, devices[slot], now, now + left[trial].pop(0)))
            heapq.heappush(ending, (runs[-1].end, slot, trial))
        idle = set(devices) - set(scheduler.running)
        assert not any(idle & unvisited[trial] for trial in between)
        if not ending:
            assert not any(left)
            return runs
        now = ending[0][0]
        while ending and ending[0][0] == now:
            _, slot, trial = heapq.heappop(ending)
            if hop:
                unvisited[trial] = unvisited[trial] - {slot} or set(devices)
            scheduler.finish(slot, unvisited[trial] if left[trial] else ())
            if left[trial]:
                between.add(trial)


def load_at(runs, moment):
    return sorted(Counter(run.gpu for run in runs if run.start <= moment < run.end).values())


def test_ten_trials_on_two_halved_gpus_make_three_waves():
    runs = simulate(slots(2, 2), [[1] * 5] * 10)
    assert [load_at(runs, moment) for moment in (0, 5, 10, 15)] == [[2, 2], [2, 2], [1, 1], []]
    assert len({(run.trial, run.slot) for run in runs}) == 10
    assert explain(10, slots(2, 2), 0.5, None) == "10 trials, 4 at a time: 2 GPUs, 0.5 each"


def test_twelve_trials_on_four_halved_gpus_end_with_one_on_each():
    runs = simulate(slots(4, 2), [[1] * 5] * 12)
    assert [load_at(runs, moment) for moment in (0, 5, 10)] == [[2] * 4, [1] * 4, []]


@pytest.mark.parametrize("seed", range(30))
def test_the_last_four_spread_out_though_the_first_eight_end_apart(seed):
    generator = random.Random(seed)
    runs = simulate(slots(4, 2), [[generator.uniform(1, 1.02)] * 5 for _ in range(12)])
    assert load_at(runs, 2) == [2] * 4
    # Two may start on one GPU, since no slot is left idle; one moves after its first epoch.
    assert all(load_at(runs, moment) == [1] * 4 for moment in (6.2, 7.5, 9.5))


def test_gpus_are_the_limit_when_more_trials_are_allowed_than_fit():
    runs = simulate(slots(2, 1), [[1] * 3] * 8, max_active=4)
    assert all(load_at(runs, moment) == [1, 1] for moment in range(12))
    assert explain(8, slots(2, 1), 1, 4).startswith(
        "8 trials, 2 at a time: 2 GPUs, 1 each; GPUs are the limit"
    )


def test_max_concurrent_trials_is_a_limit():
    runs = simulate(slots(4, 1), [[1] * 3] * 8, max_active=2)
    assert max(sum(load_at(runs, moment)) for moment in range(12)) == 2
    assert "max_concurrent_trials is the limit" in explain(8, slots(4, 1), 1, 2)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("gpus", [1, 2, 4])
def test_random_lengths_finish_within_a_tenth_of_the_lower_bound(gpus, seed):
    generator, devices = random.Random(seed), slots(gpus, 2)
    steps = [[generator.uniform(0.5, 2)] * 5 for _ in range(10 * len(devices))]
    makespan = max(run.end for run in simulate(devices, steps))
    assert makespan <= 1.1 * sum(map(sum, steps)) / len(devices)


@pytest.mark.parametrize("seed", range(10))
def test_hopping_trials_visit_each_shard_once_an_epoch_and_keep_them_busy(seed):
    generator, devices = random.Random(seed), slots(4, 1)
    steps = [[generator.uniform(0.5, 2)] * 12 for _ in range(40)]
    runs = simulate(devices, steps, hop=True)
    for trial in range(40):
        visits = [run.slot for run in runs if run.trial == trial]
        assert all(sorted(visits[start : start + 4]) == [0, 1, 2, 3] for start in (0, 4, 8))
    assert max(run.end for run in runs) <= 1.1 * sum(map(sum, steps)) / 4


def test_the_last_trials_keep_a_gpu_each_unless_another_job_waits():
    scheduler, numbers = Scheduler({0: "a", 1: "a", 2: "b", 3: "b"}, 4), iter(range(4))
    scheduler.assign(lambda: next(numbers, None))
    for slot in (2, 3):
        scheduler.finish(slot, [])
    assert scheduler.spare(2, frees_whole_gpus=True) == [2, 3]
    assert scheduler.spare(2, frees_whole_gpus=False) == [3]
    assert scheduler.has_too_many_gpu_slots(3) and not scheduler.has_too_many_gpu_slots(4)
