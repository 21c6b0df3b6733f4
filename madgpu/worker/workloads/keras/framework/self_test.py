"""Tests for doctor() that a device computes. Opening it loads no cuBLAS, cuDNN or compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from madgpu.model.compile.params import parse_compile_params
from madgpu.model.encoders.numbers import Numbers
from madgpu.worker.failures import summary
from madgpu.worker.workloads.keras.data.batches import Examples
from madgpu.worker.workloads.keras.framework.backends import BACKENDS
from madgpu.worker.workloads.keras.framework.objective import Losses

_X = np.random.default_rng(0).random((64, 64), np.float32)
# The tests run at training's precision, at which recent GPUs multiply with only ten bits.
_TOLERANCE = 0.01

_Results = tuple[Any, Any]


def _matrix_product() -> _Results:
    return keras.ops.matmul(_X, _X), _X @ _X


def _convolution() -> _Results:
    images, kernel = _X.reshape(8, 8, 8, 8), _X[:9].reshape(3, 3, 8, 8)
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2))
    found = keras.ops.conv(*map(keras.ops.convert_to_tensor, (images, kernel)))
    return found, np.einsum("nyxcij,ijco->nyxo", windows, kernel)


def _compiled_step() -> _Results:
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model, optimizer = keras.Sequential([keras.Input([64]), dense]), keras.optimizers.SGD(0.5)
    optimizer.build(model.trainable_variables)
    losses = Losses(parse_compile_params("loss='mse'"), [Numbers("y", [1])], [[1]])
    steps = BACKENDS[keras.backend.backend()].STEPS(model, optimizer, losses, True)
    compiles = steps.compiled
    staged = Examples([_X], [_X[:, :1]]).map(steps.stage)
    steps.read(steps.run(staged, np.arange(64, dtype=np.int32), 64, training=True))
    if compiles and not steps.compiled:
        raise RuntimeError("the compiler refused the step, so training runs uncompiled")
    return dense.kernel.value, _X.T @ _X[:, :1] / 64


_TESTS: dict[str, tuple[Callable[[], _Results], str]] = {
    "a matrix product": (_matrix_product, "check that the framework's CUDA supports this card"),
    "a convolution": (
        _convolution,
        "check that cuDNN is the framework's own, and older than 9.11 for a V100 or a P100",
    ),
    "a compiled step": (_compiled_step, "check that the framework's CUDA compiler is installed"),
}


def first_problem() -> str | None:
    for name, (test, remedy) in _TESTS.items():
        try:
            found, expected = test()
            if not np.allclose(keras.ops.convert_to_numpy(found), expected, _TOLERANCE):
                return f"{name} gave a wrong result; {remedy}"
        except Exception as error:  # Each framework has its own exception classes.
            return f"{name} failed ({summary(error)}); {remedy}"
    return None
