"""What a worker holds for the length of one job.

The parts that need Keras or Optuna are made on first use, so that a helper loads no framework.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from madgpu.protocol import Launch, replies, requests
from madgpu.worker.buffers import Buffers
from madgpu.worker.data.decoders import adapted
from madgpu.worker.data.loading import Datasets
from madgpu.worker.data.spill_file import Cache
from madgpu.worker.merging import Merger
from madgpu.worker.metrics.exact_curves import ExactCurves

if TYPE_CHECKING:
    from madgpu.worker.keras.exchange import Exchange
    from madgpu.worker.keras.learner import Learner
    from madgpu.worker.keras.reports import Reports
    from madgpu.worker.sampling import Sampler


class Job:
    def __init__(self, launch: Launch) -> None:
        self._cache = Cache(launch.cache_dir, launch.cache_mb * 2**20)
        self._launch = launch
        # Known once the framework has opened its device.
        self.on_gpu = False
        self.buffers = Buffers()
        self.datasets = Datasets(self._cache, launch.threads)
        self.merger = Merger(self.buffers)

    @functools.cached_property
    def learner(self) -> Learner:
        from madgpu.worker.keras.learner import Learner
        from madgpu.worker.keras.staging import Stager

        # Joining the chunks takes as much again for a moment.
        room = self._launch.memory_limit_mb * 2**20 // 4 * self.on_gpu
        stager = Stager(self._cache, room, self._launch.simulated or self._launch.shares_memory)
        on_real_gpu = self.on_gpu and not self._launch.simulated
        return Learner(self.buffers, self.datasets.shards, stager, on_real_gpu)

    @functools.cached_property
    def exchange(self) -> Exchange:
        from madgpu.worker.keras.exchange import Exchange

        return Exchange(self.buffers, self.learner, self._cache.directory)

    @functools.cached_property
    def reports(self) -> Reports:
        from madgpu.worker.keras.reports import Reports

        return Reports(self.buffers, self.datasets.shards, self.learner)

    @functools.cached_property
    def curves(self) -> ExactCurves:
        return ExactCurves(self.buffers, self._cache, self.learner.scorer)

    @functools.cached_property
    def sampler(self) -> Sampler:
        from madgpu.worker.sampling import Sampler

        return Sampler()

    def adapt(self, request: requests.Adapt) -> replies.Piece:
        return self.buffers.outgoing(adapted(request, self.buffers.incoming(request.payload)))

    def close(self) -> None:
        self.datasets.close()
        self._cache.close()
