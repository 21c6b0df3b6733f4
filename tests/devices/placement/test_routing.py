import itertools
import random
from collections import Counter

import pytest

from madgpu.devices.placement import routing


def received(rows, workers, hostnames):
    """The number of rows that each worker gets from each segment."""
    moves = Counter()
    for segment, deal in routing.balance(rows, workers, hostnames).items():
        for position in itertools.islice(routing.destinations(deal), rows[segment]):
            moves[segment, workers[position]] += 1
    return moves


def test_rows_stay_on_their_host_where_that_is_even():
    hostnames = {0: "a", 1: "b", 2: "a", 3: "b"}
    moves = received(dict.fromkeys(range(4), 1000), [0, 1], hostnames)
    assert moves == {(0, 0): 1000, (2, 0): 1000, (1, 1): 1000, (3, 1): 1000}


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_is_evened_out_with_the_fewest_rows_crossing_hosts(seed):
    generator = random.Random(seed)
    hostnames = {segment: generator.choice("abc") for segment in range(8)}
    rows = {segment: generator.randint(1, 3000) for segment in generator.sample(range(8), 6)}
    workers = sorted(generator.sample(range(8), generator.randint(1, 8)))
    moves, quota = received(rows, workers, hostnames), sum(rows.values()) / len(workers)
    for worker in workers:
        assert sum(n for (_, to), n in moves.items() if to == worker) == pytest.approx(
            quota, abs=12
        )
    surplus = sum(
        max(
            0,
            sum(n for segment, n in rows.items() if hostnames[segment] == host)
            - quota * sum(hostnames[worker] == host for worker in workers),
        )
        for host in "abc"
    )
    crossing = sum(n for (source, to), n in moves.items() if hostnames[source] != hostnames[to])
    assert crossing == pytest.approx(surplus, abs=12)


@pytest.mark.parametrize("deal", [{"among": 4}, {"to": [0, 1, 2, 3], "shares": [1] * 4}])
def test_periodic_labels_do_not_line_up_with_workers(deal):
    pairs = Counter(zip(routing.destinations(deal), [0, 1, 2, 3] * 1000))
    assert len(pairs) == 16 and min(pairs.values()) > 200


def test_chance_is_not_skew():
    generator = random.Random(0)
    for rows, classes in itertools.product((30, 300, 30_000), (2, 10, 64)):
        shards = [Counter() for _ in range(3)]
        for _ in range(rows):
            generator.choice(shards)[generator.randrange(classes)] += 1
        assert not routing.classes_skewed(shards)
        assert not routing.sizes_skewed([sum(shard.values()) for shard in shards])
    assert not routing.means_skewed([(100, 5.1, 1.0), (100, 4.9, 1.0)])
    assert not routing.means_skewed([(3, 0.1, 0.0), (7, 0.1, 0.0)])


def test_real_skew_is_seen():
    assert routing.sizes_skewed([1000, 1000, 2000])
    assert routing.classes_skewed([Counter({0: 500, 1: 100}), Counter({0: 100, 1: 500})])
    assert routing.means_skewed([(100, 5.0, 1.0), (100, 9.0, 1.0)])
