"""Exports models to Keras and ONNX files, and imports them from Keras files and from MADlib."""

from __future__ import annotations

import keras
import numpy as np
from numpy.typing import NDArray

from madgpu.model.architecture.network import input_shapes
from madgpu.model.encoders.base import Scaling
from madgpu.protocol import Header
from madgpu.protocol.replies import Piece
from madgpu.worker.buffers import Buffers
from madgpu.worker.workloads.keras.framework import building, keras_file, state
from madgpu.worker.workloads.keras.framework.learner import Learner
from madgpu.worker.workloads.keras.messages.exchange import (
    Export,
    ExportOnnx,
    ExportOnnxOfColumns,
    Imported,
    ImportKeras,
    ImportMadlib,
)


class Exchange:
    def __init__(self, buffers: Buffers, learner: Learner, directory: str) -> None:
        self._buffers = buffers
        self._learner = learner
        self._directory = directory

    def _with_open_axes(self, architecture: Header) -> keras.Model:
        """Returns the model, rebuilt if the architecture has input axes of variable length.

        The learner's own model has a fixed length for each such axis.
        """
        model, shapes = self._learner.network.model, input_shapes(architecture) or []
        if not any(None in shape for shape in shapes):
            return model
        opened = building.build_model(architecture, shapes)
        state.write(opened.weights, state.read(model.weights))
        building.refresh_normalization(opened)
        return opened

    def _in_table_units(self, open_architecture: Header | None) -> tuple[keras.Model, list[int]]:
        """Returns the learner's model with layers that scale its features and unscale its outputs.

        It also returns the order in which the new model takes the learner's inputs.
        """
        batcher = self._learner.batcher
        scalings = [each and _as_rescaling(*each) for each in batcher.scalings]
        outputs = [_to_label_units(answer.label.scaling) for answer in batcher.answers]
        first = [group[0].name for group in batcher.groups]
        order = [first.index(f.name) for f in batcher.encoding.features if f.name in first]
        model = self._learner.network.model
        if open_architecture:
            model = self._with_open_axes(open_architecture)
        return keras_file.with_scalings(model, scalings, outputs, order), order

    def export(self, request: Export) -> Piece:
        model, _ = self._in_table_units(request.open_architecture)
        data = keras_file.write_keras_file(model, request.notes, self._directory)
        return self._buffers.outgoing(data)

    def export_onnx(self, request: ExportOnnx) -> Piece:
        # This module can be imported only by a worker that runs TensorFlow.
        from madgpu.worker.workloads.keras.framework.onnx_graph import write_onnx_file

        model, order = self._in_table_units(request.open_architecture)
        network = self._learner.network
        shapes, ids = [network.input_shapes[n] for n in order], [network.ids[n] for n in order]
        return self._buffers.outgoing(write_onnx_file(model, shapes, ids, request.notes))

    def export_onnx_of_columns(self, request: ExportOnnxOfColumns) -> Piece:
        # This module can be imported only by a worker that runs TensorFlow.
        from madgpu.worker.workloads.keras.framework.onnx_columns import write_file

        return self._buffers.outgoing(
            write_file(self._learner.network, self._learner.batcher, request.types, request.notes)
        )

    def import_keras(self, request: ImportKeras) -> Imported:
        data = bytes(self._buffers.incoming(request.payload))
        return self._imported(*keras_file.read_keras_file(data, self._directory))

    def import_madlib(self, request: ImportMadlib) -> Imported:
        architecture, data = request.architecture, self._buffers.incoming(request.payload)
        model = building.build_model(architecture, input_shapes(architecture) or [])
        building.assign_keras2_weights(model, np.frombuffer(data, "<f4", len(data) // 4))
        return self._imported(architecture, model, None, None, [])

    def _imported(
        self,
        architecture: Header,
        model: keras.Model,
        compiled: Header | None,
        notes: object,
        dropped: list[str],
    ) -> Imported:
        shapes = [list(output.shape[1:]) for output in model.outputs]
        first = self._buffers.outgoing(state.read(model.weights))
        return Imported(first.size, first.payload, shapes, architecture, compiled, notes, dropped)


def _as_rescaling(mean: NDArray[np.float64], divisor: NDArray[np.float64]) -> keras_file.Scaling:
    return (1 / divisor).tolist(), (-mean / divisor).tolist()


def _to_label_units(scaling: Scaling) -> keras_file.Scaling:
    return scaling and (scaling[1], scaling[0])
