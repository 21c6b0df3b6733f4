"""Computes the bytes on the coordinator's link in one round on a large Greenplum cluster."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, cast

from benchmarks.harness import Bench, report
from madgpu import protocol
from madgpu.db.coordinator.jobs import transfers
from madgpu.db.coordinator.jobs.cluster import SECRET, Cluster
from madgpu.db.coordinator.training.merging import merge
from madgpu.db.segment import dispatch
from madgpu.db.segment.service import Loans
from madgpu.protocol.typed import Reply, Request
from madgpu.worker.workloads.keras.messages.training import PassResult, Score, Tally, Train

_SEGMENTS, _SEGMENTS_ON_A_HOST = 1000, 4
_MODEL_BYTES = 51_000_000
# What Greenplum 6 itself exchanges with each segment for a round's statements, such as their plans.
# It was measured on three segments.
_STATEMENT_BYTES = 13_000


class _CountingCluster:
    """Stands where the cluster does, and counts the bytes of the envelopes that it would send."""

    def __init__(self) -> None:
        self.hostnames = {n: f"sdw{n // _SEGMENTS_ON_A_HOST + 1}" for n in range(_SEGMENTS)}
        self._keys = random.Random(0).sample(range(8 * _SEGMENTS), _SEGMENTS)
        # The second count is for sending every segment all the requests.
        self.sent = self.sent_to_all = 0

    async def call(
        self,
        requests: Mapping[int, Request[Any]],
        loans: Loans | None = None,
        keys: Mapping[int, int] | None = None,
    ) -> None:
        packed = SECRET, requests, self.hostnames, loans or {}, keys
        own = dispatch.envelopes(*packed, _SEGMENTS)
        self.sent += len(own) * _SEGMENTS if isinstance(own, str) else sum(map(len, own.values()))
        self.sent_to_all += len(dispatch.pack(*packed)) * _SEGMENTS

    async def relay(
        self, requests: Mapping[int, Request[Any]], to: Collection[int], loans: Loans | None = None
    ) -> None:
        await self.call(requests, loans, {worker: self._keys[worker] for worker in to})


async def _round(counting: _CountingCluster) -> list[Reply]:
    """Merges the workers' weights, trains from the result and scores. Returns the replies."""
    cluster, generator = cast(Cluster, counting), random.Random(0)
    rows = {worker: generator.randrange(990_000, 1_010_000) for worker in range(_SEGMENTS)}
    state = await merge(cluster, rows, _MODEL_BYTES, {"exact": [], "moments": []}, rows)
    train = Train(2, 2**30, 256, even_batches=True, send="weights")
    each = {worker: replace(train, shard=worker) for worker in rows}
    await counting.call(each, await transfers.bring(cluster, state, rows))
    tallies: list[Tally] = [
        {"rows": n, "known": 1.0 * n, "loss": n / 7, "of": {"accuracy": [n // 1.1, 1.0 * n]}}
        for n in rows.values()
    ]
    await counting.call({0: Score(tallies)})
    return [PassResult(t["rows"], t, generator.random(), _MODEL_BYTES, None, {}) for t in tallies]


def coordinator(bench: Bench) -> None:
    """The coordinator's bytes in a round, computed from real messages for 1,000 segments."""
    cluster = _CountingCluster()
    replies = asyncio.run(_round(cluster))
    received = sum(len(protocol.encode(each.to_message())) for each in replies)
    messages, statements = cluster.sent + received, _SEGMENTS * _STATEMENT_BYTES
    detail = f"{(cluster.sent_to_all + received) / 1e6:.0f} MB if every segment got every request"
    report("MB of requests and replies", messages / 1e6, 15, detail)
    detail = f"with {_STATEMENT_BYTES / 1e3:.0f} kB for each segment's share of the statements"
    report("MB in all", (messages + statements) / 1e6, 15, detail)
