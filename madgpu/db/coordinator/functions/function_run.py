"""Runs a function on a job's workers, and stores its results as they come."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote, some_of
from madgpu.db.coordinator.functions.scanning import Scanning
from madgpu.db.coordinator.functions.signature import Signature
from madgpu.db.coordinator.functions.wire import field_of
from madgpu.db.coordinator.jobs.cluster import SECRET
from madgpu.db.coordinator.jobs.result_table import ResultTable
from madgpu.db.coordinator.jobs.row_feed import RowFeed
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.runtime.statements import DatabaseError
from madgpu.devices.placement.cluster import segment_of
from madgpu.devices.placement.planner import eligible_gpus
from madgpu.protocol import requests
from madgpu.worker.workloads.function import messages
from madgpu.worker.workloads.function.fields import NUMBER_KINDS, Extent, Field
from madgpu.worker.workloads.function.messages import Activity

# The workers are asked how they are doing after this part of the time so far, within these bounds.
_POLL_SHARE, _POLL_SECONDS = 0.02, (0.005, 0.2)
# A rank that has finished stays this long, because the others may still be reading from it.
_LINGER_SECONDS = 10
_WARNINGS = 100


class FunctionRun:
    """The steps that every run shares. `over_shards` and `GroupRun` put them together."""

    def __init__(
        self,
        group: WorkerGroup,
        function: Signature,
        arguments: Sequence[tuple[Field, str]],
        scanning: Scanning,
        output: ResultTable,
        options: Mapping[str, Any],
    ) -> None:
        self.group, self.scanning = group, scanning
        self._function, self._arguments = function, arguments
        self._output, self._options = output, options
        self._extents: list[Extent] = []
        self._ranks: list[int] = []
        self._fetched: dict[int, int] = {}
        self._began = time.monotonic()
        self.rows = self.skipped = 0

    async def prepare(self, workers: Collection[int]) -> None:
        """Gives new workers the function, and makes them ready for rows."""
        group = self.group
        await group.replace_failed_gpus()
        await group.confirm_devices()
        each, worker = group.cluster.on_each(sorted(workers))
        define = f"madgpu._define_function($1, {worker}, {self._function.oid}::oid)"
        await group.session.blobs(f"SELECT {define} FROM {each}", SECRET)
        await group.ask(self.scanning.opening(), workers)

    async def end_scan(self) -> dict[int, messages.Received]:
        received = await self.group.ask(messages.CloseBatches())
        by_column = zip(*(each.extents for each in received.values()))
        self._extents = [
            functools.reduce(Extent.merged, (Extent(*each) for each in own)) for own in by_column
        ]
        await self._output.clear()
        return received

    async def begin(
        self, workers: Collection[int], rendezvous: Sequence[Any] | None = None
    ) -> None:
        self._ranks += sorted(workers)
        runs = {
            worker: messages.RunFunction(
                self._arguments,
                list(map(field_of, self._function.results)),
                self._extents,
                self._options.get("batch_rows"),
                self._options.get("on_error") == "skip",
                self.group.cluster.hostnames[worker],
                segment_of(worker),
                rank,
                len(self._ranks),
                rendezvous,
            )
            for rank, worker in enumerate(self._ranks)
            if worker in workers
        }
        await self.group.ask_each({worker: requests.Post.of(run) for worker, run in runs.items()})

    async def poll(self) -> dict[int, Activity]:
        """Passes the workers' messages on, and stores a piece of each one's results."""
        least, most = _POLL_SECONDS
        seconds = min(most, max(least, (time.monotonic() - self._began) * _POLL_SHARE))
        activities = await self.group.ask(messages.ReportActivity(seconds))
        session = self.group.session
        for activity in activities.values():
            for text in activity.notices:
                session.notice(text)
            for text in activity.skipped[: max(0, _WARNINGS - self.skipped)]:
                session.warning(f"a group is skipped: {text}")
            self.skipped += len(activity.skipped)
        ready = {
            worker: each.fetched
            for worker, each in activities.items()
            if each.result_bytes >= (messages.FETCHED_BYTES if each.is_busy else 1)
        }
        if ready.items() & self._fetched.items():
            raise self._output.discarding_error()
        if ready:
            self._fetched = ready
            await self._store(ready)
        return activities

    async def _store(self, workers: Collection[int]) -> None:
        try:
            self.rows += await self._output.store_next(self.group, workers)
        except DatabaseError as error:
            if not error.sqlstate.startswith("22"):
                raise
            raise MadgpuError(
                f"function {quote(self._function.name)} gave a value that does not fit "
                f"{self._suspects(str(error))}: {error}",
                error.sqlstate,
            ) from error

    def _suspects(self, message: str) -> str:
        """The server's message names a type at most, so the columns are found from that."""
        results = self._function.results
        read = [c for c in results if c.type.element or field_of(c).kind not in NUMBER_KINDS]
        named = [c for c in read if re.sub(r"(?<=json)b|\(.*|\[.*", "", c.declared) in message]
        names = [column.name for column in named or read or results]
        return ("its column " if len(names) == 1 else "one of its columns ") + some_of(names)

    async def over_shards(self, feed: RowFeed) -> int:
        """Calls the function once on each worker that gets rows. Returns the rows stored."""
        group, is_distributed = self.group, self._options.get("distributed", False)
        if is_distributed:
            feed.mixes = True
            await self._avoid_mixed_devices()
        await feed.start(group)
        await self.prepare(group.workers)
        await self.scanning.scan_rows(group, feed)
        received = await self.end_scan()
        if empty := [worker for worker, each in received.items() if not each.rows]:
            await group.release(empty)
        meets = is_distributed and group.workers
        await self.begin(group.workers, await self._rendezvous() if meets else None)
        finished: dict[int, float] = {}
        while group.workers:
            for worker in finished_in(await self.poll()):
                finished.setdefault(worker, time.monotonic())
            lingers = is_distributed and finished.keys() < set(self._ranks)
            before = time.monotonic() - (_LINGER_SECONDS if lingers else 0)
            if leaving := [w for w in group.workers if w in finished and finished[w] <= before]:
                await group.release(leaving)
        return self.rows

    async def _avoid_mixed_devices(self) -> None:
        """A program chooses NCCL or Gloo by its own device, so ranks that differ would hang."""
        group = self.group
        gpus = (
            g for h in (await group.hosts_now()).values() for g in eligible_gpus(h, group.placement)
        )
        if any(not gpu.simulated for gpu in gpus):
            group.placement = replace(group.placement, device="gpu")

    async def _rendezvous(self) -> tuple[str, int]:
        first, hostnames = min(self.group.workers), self.group.cluster.hostnames
        is_local = all(hostnames[worker] == hostnames[first] for worker in self.group.workers)
        request = messages.ChooseRendezvous(None if is_local else hostnames[first])
        chosen = await self.group.ask_one(first, request)
        return chosen.address, chosen.port


def finished_in(activities: Mapping[int, Activity]) -> list[int]:
    return [w for w, each in activities.items() if not (each.is_busy or each.result_bytes)]
