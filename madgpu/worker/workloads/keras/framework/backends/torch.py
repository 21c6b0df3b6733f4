"""The PyTorch backend: opens the device, and runs steps eagerly or replays a CUDA graph."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Launch
from madgpu.worker.workloads.keras.data.batches import Examples
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.framework.steps import (
    Batches,
    Objective,
    Order,
    Steps,
    flatten,
    unwrap,
)

# The CUDA libraries choose their algorithms and allocate memory in the first steps, which cannot
# happen while a graph is captured.
_STEPS_BEFORE_CAPTURE = 3


def open_framework(launch: Launch, use_gpu: bool, cache: str | None) -> bool:
    if cache:
        os.environ["PYTORCH_KERNEL_CACHE_PATH"] = cache
    import torch

    torch.set_num_threads(launch.threads)
    opened = use_gpu and torch.cuda.is_available() and torch.cuda.device_count() == 1
    device = "cuda" if opened else "cpu"
    # Without this variable, a later import of Keras would look for devices itself.
    os.environ["KERAS_TORCH_DEVICE"] = device
    from madgpu.worker.workloads.keras.framework import private

    private.set_torch_device(device)
    if opened:
        torch.cuda.set_per_process_memory_fraction(launch.memory_limit_mb / launch.memory_mb)
        torch.ones(2, device="cuda")
    return bool(opened)


class _Graph:
    """A CUDA graph of a training step, for batches of one shape. Capturing does not run it."""

    def __init__(self, step: Callable[[Examples], list[Any]], batch: Examples) -> None:
        import torch

        self._batch = batch.map(torch.clone)
        self._graph = torch.cuda.CUDAGraph()
        # Another thread may be staging the next rows.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._results = step(self._batch)

    def replay(self, batch: Examples) -> list[Any]:
        for own, given in zip(self._batch.arrays, batch.arrays):
            own.copy_(given)
        self._graph.replay()
        return [each.clone() for each in self._results]


class TorchSteps(Steps):
    def __init__(self, model: Any, optimizer: Any, objective: Objective, on_gpu: bool) -> None:
        super().__init__(model, optimizer, objective, on_gpu)
        self._graphs: dict[object, _Graph] = {}

    def _compiles(self) -> bool:
        """CUDA graphs are off unless asked for, because they have not been run on a GPU.

        A model with random state never uses one, because a graph would repeat its random draws.
        """
        wanted = os.environ.get("MADGPU_CUDA_GRAPHS") == "1"
        draws = len(self._model.variables) > len(self._model.weights)
        return wanted and self._on_gpu and not draws

    @contextlib.contextmanager
    def _full_float32(self) -> Iterator[None]:
        import torch

        cudnn, cublas = torch.backends.cudnn, torch.backends.cuda.matmul
        before = cudnn.allow_tf32, cublas.allow_tf32
        cudnn.allow_tf32 = cublas.allow_tf32 = False
        try:
            yield
        finally:
            cudnn.allow_tf32, cublas.allow_tf32 = before

    def _all_finite(self, tensors: list[Any]) -> Any:
        import torch

        return torch.stack([each.detach().isfinite().all() for each in tensors]).all()

    def stage(self, array: NDArray[Any]) -> Any:
        import keras

        return keras.ops.convert_to_tensor(np.ascontiguousarray(array))

    def _to_numpy(self, tensor: Any) -> Rows:
        return np.asarray(tensor.float().cpu())

    def _step(self, training: bool, batch: Examples) -> list[Any]:
        import torch

        model = self._model
        weights = model.trainable_weights if training else []
        with torch.set_grad_enabled(bool(weights)):
            outputs = flatten(model(unwrap(batch.inputs), training=training))
            total, reported = self._objective(outputs, batch.targets, batch.weights, model.losses)
            total = self._optimizer.scale_loss(total)
        if weights:
            values = [weight.value for weight in weights]
            gradients = torch.autograd.grad(total, values, allow_unused=True)
            with torch.no_grad():
                self._optimizer.apply(list(gradients), weights)
        return [each.detach() for each in (reported, *self._answers(outputs))]

    def _replayed(self, batch: Examples, may_capture: bool) -> list[Any]:
        key = len(batch.inputs[0]), batch.weights is None
        if key not in self._graphs and may_capture:
            try:
                self._graphs[key] = _Graph(lambda own: self._step(True, own), batch)
            except (RuntimeError, AssertionError):
                # Capturing fails if the step synchronizes with the device, or if the device is not
                # CUDA.
                self.compiled = False
        return self._graphs[key].replay(batch) if key in self._graphs else self._step(True, batch)

    def _run(self, staged: Examples, matrix: Order, training: bool) -> Batches:
        import torch

        results = []
        for number, rows in enumerate(self.stage(matrix)):
            batch = staged.like([each.index_select(0, rows) for each in staged.arrays])
            if training and self.compiled:
                results.append(self._replayed(batch, number >= _STEPS_BEFORE_CAPTURE))
            else:
                results.append(self._step(training, batch))
        losses, *outputs = map(torch.stack, zip(*results))
        return Batches(losses, outputs)

    def _forward(self, inputs: list[Rows]) -> list[Any]:
        import torch

        with torch.no_grad():
            return flatten(self._model(unwrap(list(map(self.stage, inputs))), training=False))


STEPS = TorchSteps
