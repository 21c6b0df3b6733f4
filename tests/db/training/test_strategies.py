"""How a strategy counts an epoch's rows."""

import asyncio
import json

import pytest

from madgpu.db.coordinator.training.strategies import Averaging
from madgpu.worker.workloads.keras.messages.training import PassResult, Train


class WithoutWorkers(Averaging):
    """Each round trains on 10 rows of worker 0 and 20 rows of worker 1."""

    async def _round(self, request):
        return [(n, PassResult(10 * (n + 1), {}, 1.0, 0, None, {})) for n in range(2)]


@pytest.mark.parametrize(("rounds", "counted"), [(1, 1), (3, 3), (4, 3), (6, 3), (8, 3)])
def test_an_epoch_that_is_cut_short_counts_only_if_it_is_the_first(rounds, counted):
    strategy = WithoutWorkers(None, {0: 30, 1: 60}, None, None)
    for done in range(rounds):
        asyncio.run(strategy.train(Train(done // 3 + 1, 0, 32, part=done % 3, parts=3)))
    assert strategy.rows_in_an_epoch == {0: 10 * counted, 1: 20 * counted}


def test_a_resumed_job_still_knows_the_rows_of_a_whole_epoch():
    first, resumed = (WithoutWorkers(None, {0: 30, 1: 60}, None, None) for _ in range(2))
    for done in range(4):
        asyncio.run(first.train(Train(done // 3 + 1, 0, 32, part=done % 3, parts=3)))
    asyncio.run(resumed.resume(json.loads(json.dumps(first.progress())), None, None))
    asyncio.run(resumed.train(Train(2, 0, 32, part=1, parts=3)))
    assert resumed.rows_in_an_epoch == {0: 30, 1: 60}
