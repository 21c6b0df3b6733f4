"""The queue for callers whose callbacks block, where the coordinator's await a statement."""

import asyncio

from madgpu.host import queue
from madgpu.placement.admission import Demand


def admit(job, segments, placement, idle, hosts_now, start, pause, notify):
    def awaitable(callback):
        async def call(*arguments):
            return callback(*arguments)

        return call

    callbacks = map(awaitable, (hosts_now, start, pause))

    async def demand():
        return Demand(segments, placement, idle)

    return asyncio.run(queue.admit(job, demand, *callbacks, notify))
