"""The scorer of a pretrained model. It runs the same code as a worker, on the CPU."""

from __future__ import annotations

import functools
import json
import os
import socket
from collections.abc import Callable

import numpy as np

from madgpu.model.pretrained.description import Pretrained
from madgpu.protocol import PIECE_BYTES
from madgpu.scorer.messages import OpenScorer, ScorerOpened
from madgpu.scorer.model_cache import ModelCache
from madgpu.scorer.row_format import CUT, UNREADABLE, Status
from madgpu.scorer.serving import Serving, next_field
from madgpu.worker.workloads.pretrained import ENVIRONMENT, libraries
from madgpu.worker.workloads.pretrained.batching import Batcher
from madgpu.worker.workloads.pretrained.model_files import ModelFiles

# One row gains little from more threads than this.
_MOST_THREADS = 4


class PretrainedScorer(Serving):
    def __init__(self, cache: ModelCache, request: OpenScorer) -> None:
        os.environ.update(ENVIRONMENT)
        libraries.import_all()
        libraries.use_threads(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
        from madgpu.worker.workloads.pretrained import networks

        with cache.open_model(request.digest) as file:
            model = Pretrained.from_json(json.loads(file.readline())["pretrained"])
            files = ModelFiles(model, str(cache.directory.parent))
            while piece := file.read(PIECE_BYTES):
                files.write(piece)
        self._network = networks.load(files, "cpu")
        super().__init__(ScorerOpened([[self._network.size]], "torch"))

    def _answerer(self, connection: socket.socket, request: OpenScorer) -> Callable[[], None]:
        return functools.partial(self._answer, connection)

    def _reply(self, prefix: bytes, fields: list[bytes]) -> bytes:
        batcher = Batcher(self._network, prefix.decode())
        item = fields if self._network.model.reads_pictures else [each.decode() for each in fields]
        numbers = batcher.answers([item])
        if not np.isfinite(numbers).all():
            return bytes([Status.INCOMPLETE | UNREADABLE]) + self._no_numbers
        status = Status.ANSWERED | (CUT if batcher.cut else 0)
        return bytes([status]) + numbers.astype(np.float64).tobytes()

    def _answer(self, connection: socket.socket) -> None:
        prefix = next_field(connection)
        fields = [next_field(connection) for _ in self._network.model.inputs]
        try:
            reply = self._reply(prefix, fields)
        except Exception as error:
            reply = self._failure(error)
        connection.sendall(reply)
