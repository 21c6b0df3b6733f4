"""The JAX backend: opens the device, and runs many batches in one `lax.scan`."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu.protocol import Launch
from madgpu.worker.failures import is_out_of_memory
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

# On the CPU, a large model's step takes up to three times as long inside a loop as outside one.
# From this many weights on, a call for each step costs little beside the step itself.
_FEWEST_WEIGHTS_WITHOUT_LOOP = 2_000_000


def open_framework(launch: Launch, use_gpu: bool, cache: str | None) -> bool:
    import jax

    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
    if use_gpu:
        # The plug-in reads these when the first device is asked for, not at import.
        share = launch.memory_limit_mb / launch.memory_mb
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        for conflicting in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR"):
            os.environ.pop(conflicting, None)
    # An empty string lets JAX choose the platform.
    jax.config.update("jax_platforms", "" if use_gpu else "cpu")
    if [device.platform for device in jax.devices()] != ["gpu"]:
        return False
    # JAX lists a GPU even if it cannot compile for it.
    (jax.numpy.ones(2) + 1).block_until_ready()
    return True


@functools.cache
def _finite_check() -> Any:
    import jax
    import jax.numpy as jnp

    return jax.jit(lambda arrays: jnp.stack([jnp.isfinite(each).all() for each in arrays]).all())


class JaxSteps(Steps):
    def __init__(self, model: Any, optimizer: Any, objective: Objective, on_gpu: bool) -> None:
        super().__init__(model, optimizer, objective, on_gpu)
        # The arrays that the last training call returned, by their ids. Nothing else shares them.
        self._own: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        weights = sum(math.prod(each.shape) for each in model.weights)
        self._loops = on_gpu or weights < _FEWEST_WEIGHTS_WITHOUT_LOOP

    def run(self, staged: Examples, order: Order, batch_size: int, training: bool) -> list[Batches]:
        if self._loops:
            return super().run(staged, order, batch_size, training)
        starts = range(0, len(order), batch_size)
        return [self._run(staged, order[None, n : n + batch_size], training) for n in starts]

    def _compiles(self) -> bool:
        return True

    @contextlib.contextmanager
    def _full_float32(self) -> Iterator[None]:
        import jax

        with jax.default_matmul_precision("highest"):
            yield

    def _all_finite(self, tensors: list[Any]) -> Any:
        if not self._on_gpu:
            # On the CPU, NumPy can check the arrays without copying or compiling anything.
            return all(np.isfinite(each).all() for each in tensors)
        return _finite_check()(tensors)

    def stage(self, array: NDArray[Any]) -> Any:
        import jax

        return jax.device_put(array)

    def _variables(self) -> list[Any]:
        model = self._model
        return [model.trainable_variables, model.non_trainable_variables, self._optimizer.variables]

    def _state(self) -> list[list[Any]]:
        return [[variable.value for variable in group] for group in self._variables()]

    def _step(self, training: bool, staged: Examples, state: Any, rows: Any) -> tuple[Any, Any]:
        import jax
        import keras

        weights, fixed, slots = state
        x, y, row_weights = staged.map(lambda each: each.at[rows].get(mode="promise_in_bounds"))

        def forward(weights: Any) -> tuple[Any, Any]:
            outputs, updated, penalties = self._model.stateless_call(
                weights, fixed, unwrap(x), training=training, return_losses=True
            )
            outputs = flatten(outputs)
            total, reported = self._objective(outputs, y, row_weights, penalties)
            with keras.StatelessScope(list(zip(self._optimizer.variables, slots))):
                total = self._optimizer.scale_loss(total)
            return total, (
                updated,
                Batches(reported, [o.astype("float32") for o in self._answers(outputs)]),
            )

        if not training:
            return state, forward(weights)[1][1]
        gradients, (updated, results) = jax.grad(forward, has_aux=True)(weights)
        if weights:
            weights, slots = self._optimizer.stateless_apply(slots, gradients, weights)
        return [weights, updated, slots], results

    def _scan(self, training: bool, state: Any, staged: Examples, matrix: Any) -> Any:
        import jax

        step = functools.partial(self._step, training, staged)
        if len(matrix) > 1:
            return jax.lax.scan(step, state, matrix)
        state, results = step(state, matrix[0])
        return state, jax.tree.map(lambda each: each[None], results)

    @functools.cached_property
    def _train(self) -> Any:
        """The state is donated, so the new state reuses its memory and only one copy is held."""
        import jax

        return jax.jit(functools.partial(self._scan, True), donate_argnums=0)

    @functools.cached_property
    def _evaluate(self) -> Any:
        import jax

        return jax.jit(lambda *arguments: self._scan(False, *arguments)[1])

    def _state_to_donate(self) -> list[list[Any]]:
        """Donating an array destroys it, even if the call then fails.

        So an array that was assigned from elsewhere is copied, because another model may still
        use it. Scalars are copied too: nothing would restore the learning rate after a failure.
        """
        import jax

        def expendable(array: Any) -> Any:
            is_own = array.ndim and id(array) in self._own
            return array if is_own else jax.device_put(array, may_alias=False)

        return [list(map(expendable, group)) for group in self._state()]

    def _compiled_if_it_can(self, function: Any, state: Any, *arguments: Any) -> Any:
        import jax

        if self.compiled:
            try:
                return function(state, *arguments)
            except Exception as error:  # Keras raises a tracer's errors under other classes.
                # If the donated state is gone, the call did compile, and failed while it ran.
                if is_out_of_memory(error) or any(each.is_deleted() for each in flatten(state)):
                    raise
        with jax.disable_jit():
            result = function(state, *arguments)
        self.compiled = False
        return result

    def _run(self, staged: Examples, matrix: Order, training: bool) -> Batches:
        if not training:
            return Batches(*self._compiled_if_it_can(self._evaluate, self._state(), staged, matrix))
        state, results = self._compiled_if_it_can(
            self._train, self._state_to_donate(), staged, matrix
        )
        for group, values in zip(self._variables(), state):
            for variable, value in zip(group, values):
                variable.assign(value)
                self._own[id(value)] = value
        return Batches(*results)

    @functools.cached_property
    def _call(self) -> Any:
        import jax

        def call(weights: Any, fixed: Any, inputs: Any) -> list[Any]:
            outputs, _ = self._model.stateless_call(weights, fixed, unwrap(inputs), training=False)
            return flatten(outputs)

        return jax.jit(call)

    def _forward(self, inputs: list[Rows]) -> list[Any]:
        return list(self._compiled_if_it_can(self._call, *self._state()[:2], inputs))


STEPS = JaxSteps
