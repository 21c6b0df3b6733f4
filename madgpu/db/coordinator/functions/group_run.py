"""Runs a function once for each group, on whichever share of a GPU is free.

Each worker has a queue of groups. One that runs out takes groups from another's queue.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable

from madgpu.db.coordinator.functions.function_run import FunctionRun, finished_in
from madgpu.db.coordinator.jobs.transfers import State
from madgpu.devices.placement import group_moves
from madgpu.devices.placement.admission import gpu_shares
from madgpu.devices.placement.fairness import QUEUED, Phase
from madgpu.devices.placement.free_shares import FreeShares
from madgpu.devices.placement.options import Placement
from madgpu.worker.workloads.function.messages import GiveGroups, TakeGroups

_PROGRESS_SECONDS = 1.0
_GROWTH_SECONDS = 0.5


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


class GroupRun:
    def __init__(self, run: FunctionRun, groups: int, most_workers: int) -> None:
        self._run, self._group = run, run.group
        self._groups, self._most_workers = groups, most_workers
        self._done: dict[int, int] = {}
        self._shown, self._shown_at = 0, time.monotonic()
        self._grown_at = time.monotonic()

    def _demand(self, placement: Placement, count: int) -> FreeShares:
        running = list(self._group.workers.values())
        return FreeShares(self._group.cluster.segments, placement, count=count, running=running)

    async def over_groups(self) -> int:
        """Returns the number of rows stored."""
        run, group = self._run, self._group
        wanted = min(self._groups, self._most_workers)
        await group.start_for(lambda placement: self._demand(placement, wanted))
        await run.prepare(group.workers)
        await run.scanning.scan_groups(group)
        queued = {worker: each.groups for worker, each in (await run.end_scan()).items()}
        self._groups = sum(queued.values())
        group.job.update(epoch=0, epochs=self._groups)
        self._notice_workers()
        await self._move(group_moves.dealt(queued, group.workers))
        await run.begin(group.workers)
        while group.workers:
            await self._step()
        self._show_progress(is_last=True)
        if run.skipped:
            group.session.warning(f"{run.skipped:,} of {_counted(self._groups, 'group')} skipped")
        return run.rows

    async def _step(self) -> None:
        activities = await self._run.poll()
        self._done.update({worker: each.done for worker, each in activities.items()})
        self._show_progress()
        queued = {worker: each.queued for worker, each in activities.items()}
        idle = [worker for worker, each in activities.items() if not each.is_busy]
        if not any(queued.values()):
            if finished := finished_in(activities):
                await self._group.release(finished)
        elif idle:
            await self._move(group_moves.for_idle(idle, queued, self._group.workers))
        elif time.monotonic() - self._grown_at > _GROWTH_SECONDS:
            await self._grow(sum(queued.values()))
            self._grown_at = time.monotonic()

    async def _move(self, moves: Iterable[group_moves.Move]) -> None:
        group = self._group
        for giver, taker, count in moves:
            given = await group.ask_one(giver, GiveGroups(count))
            # The giver may have started its last groups itself in the meantime.
            if not given.groups:
                continue
            while True:
                await group.ask_one(taker, TakeGroups(given.is_last), State([giver]))
                if given.is_last:
                    break
                given = await group.ask_one(giver, GiveGroups(0))

    async def _grow(self, queued: int) -> None:
        """Takes the shares that other jobs have freed since, unless a job is waiting for any."""
        group = self._group
        room = min(queued, self._most_workers - len(group.workers))
        if room <= 0 or not group.count("gpu"):
            return
        if group.job.queue().line.in_phase(Phase.DECIDING, Phase.STARTING, *QUEUED):
            return
        await group.heed_role()
        demand = self._demand(group.placement, room)
        more = [each for each in demand.plan(await group.hosts_now()) if not each.waits]
        if more and await group.add(more, demand):
            added: Collection[int] = [each.segment.content for each in more]
            await self._run.prepare(added)
            await self._run.begin(added)
            self._notice_workers()

    def _notice_workers(self) -> None:
        workers = list(self._group.workers.values())
        gpus = len(gpu_shares(workers))
        self._group.session.notice(
            f"running {_counted(self._groups, 'group')}, {len(workers)} at a time, on "
            + (_counted(gpus, "GPU") if gpus else "the CPU")
        )

    def _show_progress(self, is_last: bool = False) -> None:
        done, now = sum(self._done.values()), time.monotonic()
        self._group.job.update(epoch=done)
        if done > self._shown and (is_last or now - self._shown_at > _PROGRESS_SECONDS):
            self._shown, self._shown_at = done, now
            progress = {"groups_done": done, "groups": self._groups}
            self._group.session.notice(
                f"{done:,} of {_counted(self._groups, 'group')} done", progress
            )
