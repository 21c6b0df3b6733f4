"""What a worker of any workload holds for the length of one job."""

from __future__ import annotations

from madgpu.protocol import Launch, requests
from madgpu.worker.buffers import Buffers
from madgpu.worker.handlers import Handler, at_once, in_turn
from madgpu.worker.rows import RowInput, RowOutput
from madgpu.worker.spill_file import Cache


class Job:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        # This is known once the device is open.
        self.on_gpu = False
        self.cache = Cache(launch.cache_dir, launch.cache_mb * 2**20)
        self.buffers = Buffers()
        self.input = RowInput(self.cache)
        self.output = RowOutput()

    def handlers(self) -> list[Handler]:
        return [
            at_once(requests.Put, self.buffers.put),
            at_once(requests.Get, self.buffers.get),
            at_once(requests.Keep, self.buffers.keep),
            at_once(requests.Forget, self.buffers.forget),
            at_once(requests.LendBuffer, self.buffers.lend),
            at_once(requests.AdoptBuffer, self.buffers.adopt),
            at_once(requests.SendBuffer, self.buffers.send),
            at_once(requests.Deliver, self.buffers.deliver),
            at_once(requests.Stream, self.input.stream),
            in_turn(requests.FetchRows, self.output.fetch),
            in_turn(requests.CountFetched, self.output.count_fetched),
        ]

    def close(self) -> None:
        self.input.stop()
        self.cache.close()
