"""Runs the queue with ordinary blocking callbacks, in place of the coordinator's async ones."""

import asyncio

from madgpu.devices.host import queue
from madgpu.devices.placement.admission import Demand


def admit(job, segments, placement, idle, hosts_now, start, pause, notify):
    def awaitable(callback):
        async def call(*arguments):
            return callback(*arguments)

        return call

    callbacks = map(awaitable, (hosts_now, start, pause))

    async def demand():
        return Demand(segments, placement, idle)

    return asyncio.run(queue.admit(job, demand, *callbacks, notify))
