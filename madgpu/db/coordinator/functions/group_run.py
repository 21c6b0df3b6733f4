"""Runs a function once for each group, on whichever share of a GPU is free.

Each worker has a queue of groups. One that runs out takes groups from another's queue.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from madgpu.db.coordinator.functions.function_run import FunctionRun, finished_in
from madgpu.db.coordinator.jobs.hosts import ask_hosts
from madgpu.db.coordinator.jobs.transfers import State
from madgpu.devices.placement import group_moves
from madgpu.devices.placement.admission import gpu_shares
from madgpu.devices.placement.fairness import QUEUED, Phase
from madgpu.devices.placement.free_shares import FreeShares
from madgpu.devices.placement.options import Placement
from madgpu.protocol.requests import Loads
from madgpu.worker.workloads.function.messages import GiveGroups, TakeGroups

_PROGRESS_SECONDS = 1.0
# This often, the job looks for GPUs that have become free or have left service.
_LOOK_SECONDS = 0.5


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


class GroupRun:
    def __init__(self, run: FunctionRun, groups: int, most_workers: int) -> None:
        self._run, self._group = run, run.group
        self._groups, self._most_workers = groups, most_workers
        self._done: dict[int, int] = {}
        self._shown, self._shown_at = 0, time.monotonic()
        self._looked_at = time.monotonic()
        # The hosts' outages as they were last seen, and the workers that those affect.
        self._outages: list[str] = []
        self._drained: set[int] = set()
        # Whether the job has all the shares that it could have.
        self._has_all = False

    def _demand(self, placement: Placement, count: int) -> FreeShares:
        group = self._group
        running, used = list(group.workers.values()), list(group.devices)
        return FreeShares(
            group.cluster.segments, placement, count=count, running=running, used=used
        )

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
        activities, workers = await self._run.poll(), self._group.workers
        self._done.update({worker: each.done for worker, each in activities.items()})
        self._show_progress()
        queued = {worker: each.queued for worker, each in activities.items()}
        # If all its GPUs are out of service, the job goes on with them, as any other job does.
        serving = workers.keys() - self._drained or workers.keys()
        idle = [worker for worker in serving if not activities[worker].is_busy]
        moves = group_moves.handed_over(serving, queued, workers)
        await self._move(moves or group_moves.for_idle(idle, queued, workers))
        needed = serving if any(queued.values()) else ()
        if finished := [worker for worker in finished_in(activities) if worker not in needed]:
            await self._group.release(finished)
        if needed and time.monotonic() - self._looked_at > _LOOK_SECONDS:
            await self._heed_outages()
            await self._grow(sum(queued.values()))
            self._looked_at = time.monotonic()

    async def _heed_outages(self) -> None:
        """Notes the workers whose GPUs have been drained, or have failed."""
        group = self._group
        loads = await ask_hosts(group.cluster, lambda _: Loads())
        outages = [each.outages for each in loads.values() if each.outages]
        if outages != self._outages:
            hosts = (await group.hosts_now()).values()
            usable = {gpu.uuid for host in hosts for gpu in host.gpus if gpu.usable}
            self._drained = {
                w for w, a in group.workers.items() if a.gpu and a.gpu.uuid not in usable
            }
            self._outages, self._has_all = outages, False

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
        if room <= 0 or self._has_all or not group.count("gpu"):
            return
        if group.job.queue().line.in_phase(Phase.DECIDING, Phase.STARTING, *QUEUED):
            return
        await group.heed_role()
        demand = self._demand(group.placement, room)
        hosts, own = await group.hosts_now(), gpu_shares(list(group.workers.values()))
        self._has_all = not demand.plan(
            {name: host.with_loads(own) for name, host in hosts.items()}
        )
        more = demand.plan(hosts)
        if more and await group.add(more, demand):
            added = [each.segment.content for each in more]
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
