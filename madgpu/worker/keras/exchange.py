"""Models on their way to and from Keras files, and from MADlib."""

from __future__ import annotations

import keras
import numpy as np

from madgpu.model.architecture.network import input_shapes
from madgpu.protocol import Message
from madgpu.worker.data.batches import scaling
from madgpu.worker.job import Job
from madgpu.worker.keras import building, keras_file, state


def export(job: Job, request: Message) -> Message:
    """The model that `build` was last given, with its scaling in front."""
    network, encoding = job.learner.network, job.learner.encoding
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
    notes = request.header["notes"]
    data = keras_file.write_keras_file(network.model, scalings, notes, job.cache.directory)
    return job.outgoing(request, {}, bytearray(data))


def _described(job: Job, request: Message, model: keras.Model, **header: object) -> Message:
    shapes = [list(output.shape[1:]) for output in model.outputs]
    return job.outgoing(request, {**header, "output_shapes": shapes}, state.read(model.weights))


def import_keras(job: Job, request: Message) -> Message:
    data = bytes(job.incoming(request))
    architecture, model, compiled, notes = keras_file.read_keras_file(data, job.cache.directory)
    return _described(job, request, model, architecture=architecture, compile=compiled, notes=notes)


def import_madlib(job: Job, request: Message) -> Message:
    architecture, data = request.header["architecture"], job.incoming(request)
    model = building.build_model(architecture, input_shapes(architecture) or [])
    building.assign_keras2_weights(model, np.frombuffer(data, "<f4", len(data) // 4))
    return _described(job, request, model)
