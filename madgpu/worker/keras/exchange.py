"""Models on their way to and from Keras files, and from MADlib."""

from __future__ import annotations

import keras
import numpy as np

from madgpu.model.architecture.network import input_shapes
from madgpu.protocol import Header, requests
from madgpu.protocol.replies import Imported, Piece
from madgpu.worker.buffers import Buffers
from madgpu.worker.data.batches import scaling
from madgpu.worker.keras import building, keras_file, state
from madgpu.worker.keras.learner import Learner


class Exchange:
    def __init__(self, buffers: Buffers, learner: Learner, directory: str) -> None:
        self._buffers = buffers
        self._learner = learner
        self._directory = directory

    def export(self, request: requests.Export) -> Piece:
        """The learner's model, with its scaling in front."""
        network, encoding = self._learner.network, self._learner.encoding
        scalings: list[tuple[list[float], list[float]] | None] = []
        for features in encoding.features_by_input(len(network.input_shapes)):
            scaled = scaling(features)
            if scaled is None:
                scalings.append(None)
                continue
            mean, divisor = (values.astype(np.float64) for values in scaled)
            uniform = len(set(mean)) == len(set(divisor)) == 1
            length = 1 if uniform else len(mean)
            scalings.append(((1 / divisor)[:length].tolist(), (-mean / divisor)[:length].tolist()))
        data = keras_file.write_keras_file(network.model, scalings, request.notes, self._directory)
        return self._buffers.outgoing(bytearray(data))

    def import_keras(self, request: requests.ImportKeras) -> Imported:
        data = bytes(self._buffers.incoming(request.payload))
        return self._imported(*keras_file.read_keras_file(data, self._directory))

    def import_madlib(self, request: requests.ImportMadlib) -> Imported:
        architecture, data = request.architecture, self._buffers.incoming(request.payload)
        model = building.build_model(architecture, input_shapes(architecture) or [])
        building.assign_keras2_weights(model, np.frombuffer(data, "<f4", len(data) // 4))
        return self._imported(architecture, model, None, None)

    def _imported(
        self, architecture: Header, model: keras.Model, compiled: Header | None, notes: object
    ) -> Imported:
        shapes = [list(output.shape[1:]) for output in model.outputs]
        first = self._buffers.outgoing(state.read(model.weights))
        return Imported(first.size, first.payload, shapes, architecture, compiled, notes)
