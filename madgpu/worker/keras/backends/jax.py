"""JAX: its device, and one scan over a chunk's batches."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np

from madgpu.protocol import Launch
from madgpu.worker.data.batches import Chunk
from madgpu.worker.data.shard import Rows
from madgpu.worker.keras.steps import Objective, Outcome, Steps, flatten, unwrap


def open_framework(launch: Launch, use_gpu: bool) -> bool:
    import jax

    if use_gpu:
        # The plug-in reads these when the first device is asked for, not at import.
        share = launch.memory_limit_mb / launch.memory_mb
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
        os.environ.pop("XLA_PYTHON_CLIENT_ALLOCATOR", None)
    # Empty lets JAX choose, and fall back to the CPU.
    jax.config.update("jax_platforms", "" if use_gpu else "cpu")
    return [device.platform for device in jax.devices()] == ["gpu"]


class JaxSteps(Steps):
    def _variables(self) -> list[Any]:
        model = self._model
        return [model.trainable_variables, model.non_trainable_variables, self._optimizer.variables]

    def _state(self) -> list[list[Any]]:
        return [[variable.value for variable in group] for group in self._variables()]

    def _step(self, training: bool, state: Any, batch: Any) -> tuple[Any, Any]:
        import jax

        (weights, fixed, slots), (x, y, row_weights) = state, batch

        def forward(weights: Any) -> tuple[Any, Any]:
            outputs, updated, penalties = self._model.stateless_call(
                weights, fixed, unwrap(x), training=training, return_losses=True
            )
            outputs = flatten(outputs)
            total, reported = self._objective(outputs, y, row_weights, penalties)
            return total, (updated, (reported, [each.astype("float32") for each in outputs]))

        if not training:
            return state, forward(weights)[1][1]
        gradients, (updated, results) = jax.grad(forward, has_aux=True)(weights)
        if weights:
            weights, slots = self._optimizer.stateless_apply(slots, gradients, weights)
        return [weights, updated, slots], results

    @functools.cached_property
    def _scan(self) -> Any:
        import jax

        def scan(training: bool, state: Any, batches: Any) -> Any:
            return jax.lax.scan(functools.partial(self._step, training), state, batches)

        return jax.jit(scan, static_argnums=0)

    def _pass(self, chunk: Chunk, batch_size: int, training: bool) -> Outcome:
        state, loss, parts = self._state(), 0.0, []
        whole = len(chunk) - len(chunk) % batch_size
        # Shapes are static, so a last short batch is a scan of its own.
        for start, stop, size in ((0, whole, batch_size), (whole, len(chunk), len(chunk) - whole)):
            if start < stop:
                batches = [a[start:stop].reshape(-1, size, *a.shape[1:]) for a in chunk.arrays]
                state, (losses, outputs) = self._scan(training, state, chunk.parts(batches))
                loss += size * np.asarray(losses, np.float64).sum()
                parts.append([np.asarray(o).reshape(stop - start, *o.shape[2:]) for o in outputs])
        for group, values in zip(self._variables(), state) if training else ():
            for variable, value in zip(group, values):
                variable.assign(value)
        return Outcome(float(loss), [np.concatenate(each) for each in zip(*parts)])

    @functools.cached_property
    def _call(self) -> Any:
        import jax

        def call(weights: Any, fixed: Any, inputs: Any) -> list[Any]:
            outputs, _ = self._model.stateless_call(weights, fixed, unwrap(inputs), training=False)
            return flatten(outputs)

        return jax.jit(call)

    def _forward(self, inputs: list[Rows]) -> list[Any]:
        return list(self._call(*self._state()[:2], inputs))


def steps_for(model: Any, optimizer: Any, objective: Objective) -> Steps:
    return JaxSteps(model, optimizer, objective)
