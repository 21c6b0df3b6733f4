"""Trains in this process as a worker would. `test_steps.py` runs these on each backend."""

import os
import struct
import sys
from unittest import mock

import keras
import numpy as np
import pytest

from madgpu.model.compile.params import parse_compile_params
from madgpu.model.description import Model
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoding import Encoding
from madgpu.protocol import Launch
from madgpu.protocol.row_buffer import new_marker
from madgpu.worker.job import Job
from madgpu.worker.workloads.keras.data import batches
from madgpu.worker.workloads.keras.framework import network, state
from madgpu.worker.workloads.keras.framework.backends import jax as jax_backend
from madgpu.worker.workloads.keras.messages.datasets import Open, Seal
from madgpu.worker.workloads.keras.messages.training import Build, Evaluate, Train
from madgpu.worker.workloads.keras.runtime import KerasRuntime

ROWS, WIDTH, BATCH = 150, 4, 16
ENCODING = Encoding([Numbers("x", [WIDTH])], [Categories("y", [], values=["0", "1", "2"])])
X = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("f4")
Y = X[:, :3].argmax(axis=1)
MARKER = new_marker()

# Several chunks, of which the last ends in a short batch.
batches._CHUNK_BYTES = 4 * BATCH * 4 * (WIDTH + 3)


def layer(class_name, **config):
    return {"class_name": class_name, "config": config}


def architecture(*hidden):
    first = layer("InputLayer", batch_shape=[None, WIDTH])
    last = layer("Dense", units=3, activation="softmax")
    return layer("Sequential", layers=[first, *hidden, last])


NETWORK = architecture(layer("Dense", units=8, activation="tanh"), layer("BatchNormalization"))


class Worker:
    def __init__(self, on_gpu, cache_mb=16, architecture=NETWORK):
        launch = Launch(shares_memory=True, memory_limit_mb=64, cache_mb=16)
        self.runtime = runtime = KerasRuntime(Job(launch))
        runtime.job.on_gpu = on_gpu
        layout, shapes = [("x", "singles", WIDTH), ("y", "codes", 1)], {"singles": [WIDTH]}
        runtime.datasets.open(
            Open("train", "train", "error", ENCODING.to_json(), layout, MARKER.hex(), shapes)
        )
        header = struct.pack("5i", 1, 0, 700, WIDTH, 1)
        fields = [field for x, y in zip(X, Y) for field in (header + x.tobytes(), b"%d" % y)]
        runtime.job.input.drain(MARKER.join([b"", *fields]))
        runtime.datasets.seal(Seal(shuffle=False))
        runtime.job.cache.room = cache_mb * 2**20
        compiled = parse_compile_params("loss='sparse_categorical_crossentropy'")
        network._kept.clear()
        runtime.learner.build(Build(Model(ENCODING, architecture, compiled).recipe()))
        self.network, self.staged_bytes = runtime.learner.network, 0
        self.steps, stage = self.network.steps, self.network.steps.stage

        def counted(array):
            self.staged_bytes += array.nbytes * (array.dtype == "f4")
            return stage(array)

        self.steps.stage = counted

    def train(self, epochs=2):
        for epoch in range(epochs):
            passed = self.runtime.learner.train(Train(epoch, 0, BATCH, earlier=[]))
        return passed.loss, np.frombuffer(state.read(self.network.weights), "f4")


def by_keras():
    model = Worker(on_gpu=False).network.model
    model.compile("adam", "sparse_categorical_crossentropy")
    for epoch in range(2):
        order = np.random.default_rng([0, epoch, 0]).permutation(ROWS)
        loss = model.fit(X[order], Y[order], BATCH, shuffle=False, verbose=0).history["loss"][0]
    return loss, np.concatenate([weight.ravel() for weight in model.get_weights()])


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    np.testing.assert_allclose(found[1], expected[1], atol=2e-5)


def every_loop_equals_keras():
    expected, once = by_keras(), ROWS * (WIDTH + 1) * 4
    backend = keras.backend.backend()
    for on_gpu, cache_mb, uploads in ((False, 16, 2), (True, 16, 1), (True, 0, 2)):
        worker = Worker(on_gpu, cache_mb)
        assert_same(worker.train(), expected)
        assert worker.staged_bytes == uploads * once
        assert worker.steps.compiled == (backend == "jax" or (on_gpu and backend == "tensorflow"))
        assert worker.steps.weights_are_finite()
        worker.network.weights[-1].assign([0, np.inf, 0])
        assert not worker.steps.weights_are_finite()

    # The model runs out of memory beside the rows, after it has taken some steps.
    worker, calls = Worker(on_gpu=True), iter([False, True])
    run = worker.steps.run

    def failing(*arguments):
        if next(calls, False):
            raise RuntimeError("CUDA error: out of memory")
        return run(*arguments)

    worker.steps.run = failing
    assert_same(worker.train(), expected)
    assert worker.staged_bytes == 3 * once

    os.environ["MADGPU_CUDA_GRAPHS"] = "1"
    worker = Worker(on_gpu=True)
    hidden = worker.network.model.layers[0]
    hidden.activation = _not_compilable(hidden.activation)
    assert worker.steps.compiled
    assert_same(worker.train(), expected)
    assert not worker.steps.compiled


def _not_compilable(activation):
    def branching(x):
        return activation(x) if x.sum() < np.inf else x

    def calling_python(x):
        import tensorflow as tf

        return activation(x) + tf.reshape(
            tf.numpy_function(lambda: np.float32(0), [], "float32"), []
        )

    return calling_python if keras.backend.backend() == "tensorflow" else branching


def float16_keeps_small_gradients():
    hidden = layer("Dense", units=8, activation="tanh", dtype="mixed_float16")
    # Unscaled, the gradient that reaches the float16 layer rounds to zero.
    worker = Worker(False, architecture=architecture(hidden, layer("Rescaling", scale=1e-7)))
    before = worker.network.weights[0].numpy().copy()
    worker.train()
    assert (worker.network.weights[0].numpy() != before).all()

    # A model that was stored without a loss scale continues with its optimizer's state.
    stored = state.read(worker.network.variables[:-2])
    worker.train()
    worker.network.load(stored)
    assert state.read(worker.network.variables[:-2]) == stored


def _allows_tf32():
    framework = sys.modules[keras.backend.backend()]
    if framework.__name__ == "tensorflow":
        return framework.config.experimental.tensor_float_32_execution_enabled()
    if framework.__name__ == "jax":
        return framework.config.jax_default_matmul_precision != "highest"
    return framework.backends.cudnn.allow_tf32 or framework.backends.cuda.matmul.allow_tf32


def only_training_may_use_tf32():
    worker, allowed = Worker(on_gpu=True), []
    hidden = worker.network.model.layers[0]
    activation = hidden.activation
    hidden.activation = lambda x: allowed.append(_allows_tf32()) or activation(x)
    for work, expected in (
        (lambda: worker.steps.predict([X], BATCH), False),
        (lambda: worker.runtime.learner.evaluate(Evaluate("train")), False),
        (worker.train, True),
    ):
        allowed.clear()
        work()
        assert set(allowed) == {expected}


def jax_donates_only_its_own_state():
    worker = Worker(on_gpu=False)
    kernel = worker.network.weights[0]
    # A layer that starts from another model's weights shares that model's array.
    borrowed = kernel.value
    worker.train()
    own = kernel.value
    worker.train()
    assert own.is_deleted() and not borrowed.is_deleted()

    # The device runs out of memory in a call that has been given the state.
    expected, worker, calls = by_keras(), Worker(on_gpu=True), iter([False, True])
    train = worker.steps._train

    def failing(*arguments):
        results = train(*arguments)
        if next(calls, False):
            raise RuntimeError("RESOURCE_EXHAUSTED")
        return results

    worker.steps._train = failing
    assert_same(worker.train(), expected)


def jax_runs_a_large_model_without_a_loop():
    expected = by_keras()
    jax_backend._FEWEST_WEIGHTS_WITHOUT_LOOP = 10
    worker = Worker(on_gpu=False)
    with mock.patch("jax.lax.scan") as scan:
        assert_same(worker.train(), expected)
    assert worker.steps.compiled and not scan.called
