"""A model with its optimizer and its loss. It is kept for reuse, since tracing takes a second."""

from __future__ import annotations

import copy
import functools
import json
import math
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from madgpu.common.errors import MadgpuError
from madgpu.model.compile.params import check_compile_params
from madgpu.model.encoders.base import Encoder
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.framework import building, ids, private, recurrent, state
from madgpu.worker.workloads.keras.framework.backends import BACKENDS
from madgpu.worker.workloads.keras.framework.embedding import embedding_model
from madgpu.worker.workloads.keras.framework.errors import explained
from madgpu.worker.workloads.keras.framework.members import Folded, with_members
from madgpu.worker.workloads.keras.framework.objective import Losses, scaling_that_matters
from madgpu.worker.workloads.keras.framework.steps import Steps, unwrap

_BACKEND = BACKENDS[keras.backend.backend()]
_KEPT_NETWORKS = 16
_KEPT_BYTES = 256 * 2**20
_ACTIVATIONS_PER_BATCH = 2**22

_kept: dict[str, Network] = {}


def _build(architecture: Header, shapes: list[list[int]], seed: int) -> Any:
    # Keras draws its initializers' seeds from this generator.
    random.seed(seed)
    return building.build_model(architecture, shapes)


def _sample(shape: Sequence[int | None]) -> NDArray[np.float32]:
    return np.zeros([1, *(axis or 1 for axis in shape)], np.float32)


class Network:
    def __init__(
        self,
        architecture: Header,
        shapes: list[list[int]],
        compiled: Header,
        labels: list[Encoder],
        seed: int,
        on_gpu: bool,
    ) -> None:
        self.model = _build(architecture, shapes, seed)
        self.input_shapes = shapes
        outputs = keras.tree.flatten(self.model.outputs)
        if len(outputs) != len(labels):
            raise MadgpuError(
                f"the model has {len(outputs)} outputs but there are {len(labels)} labels; "
                "list one label for each output"
            )
        self.output_shapes = [list(output.shape[1:]) for output in outputs]
        # A call also shows which recurrent layers have a mask, and so whether XLA can be used.
        learns_masks = on_gpu and recurrent.layers_with_cudnn(self.model)
        if learns_masks or any(None in shape for shape in self.output_shapes):
            outputs = keras.tree.flatten(self.model(unwrap([_sample(s) for s in shapes])))
            self.output_shapes = [list(output.shape[1:]) for output in outputs]
        self.ids = ids.trace(self.model, shapes)
        self._optimizer = inner = building.make_optimizer(compiled["optimizer"])
        if any(layer.compute_dtype == "float16" for layer in private.all_layers(self.model)):
            # Without loss scaling, small float16 gradients would round to zero.
            self._optimizer = keras.optimizers.LossScaleOptimizer(inner)
        self._trained = with_members(self.model)
        self._optimizer.build(self._trained.trainable_variables)
        self._losses, self._on_gpu = Losses(compiled, labels, self.output_shapes), on_gpu
        self.steps = _BACKEND.STEPS(self._trained, self._optimizer, self._losses, on_gpu)
        self.weights = list(self.model.weights)
        rate = private.learning_rate_variable(inner)
        self.optimizer_state = [variable for variable in inner.variables if variable is not rate]
        self._without_loss_scale = self.weights + self.optimizer_state
        if self._optimizer is not inner:
            self.optimizer_state += [self._optimizer.step_counter, self._optimizer.dynamic_scale]
        self.variables = self.weights + self.optimizer_state
        # Every optimizer starts each of its variables at one constant.
        self._optimizer_start = [np.ravel(v.numpy())[0] for v in self.optimizer_state]
        self._architecture = architecture
        self.inference_batch = self._inference_batch()

    @functools.cached_property
    def fold_steps(self) -> Steps:
        """The steps of an ensemble whose members hold out different folds of the rows."""
        return _BACKEND.STEPS(Folded(self._trained), self._optimizer, self._losses, self._on_gpu)

    def _inference_batch(self) -> int:
        activations = sum(math.prod(shape) for shape in self.input_shapes)
        for layer in private.all_layers(self.model):
            for tensor in private.last_outputs(layer):
                activations += math.prod(axis or 256 for axis in tensor.shape[1:])
        return min(8192, max(16, _ACTIVATIONS_PER_BATCH // activations))

    def embedding(self, layer: str | None) -> tuple[Steps, int]:
        """Returns steps that predict a layer's flattened output, and the size of that output."""
        model = embedding_model(self.model, self._architecture, layer)
        with explained("cannot compute the embedding"):
            size = model(
                unwrap([keras.ops.convert_to_tensor(_sample(s)) for s in self.input_shapes])
            ).shape[1]
        return _BACKEND.STEPS(model, self._optimizer, self._losses, self._on_gpu), int(size)

    def restart(self, seed: int) -> None:
        fresh = _build(self._architecture, self.input_shapes, seed)
        for variable, initial in zip(self.weights, fresh.weights):
            variable.assign(initial)
        for variable, constant in zip(self.optimizer_state, self._optimizer_start):
            variable.assign(np.full(variable.shape, constant))
        self.refresh()

    def set_learning_rate(self, rate: float) -> None:
        self._optimizer.learning_rate = rate

    def reseed(self, generator: np.random.Generator) -> None:
        """Reseeds layers such as Dropout.

        Their random state is not a weight, so each worker draws its own for each round.
        """
        weights = {id(variable) for variable in self.weights}
        for variable in self.model.variables:
            if id(variable) not in weights and "int" in variable.dtype:
                variable.assign(np.array([generator.integers(2**31), 0], variable.dtype))

    def load(self, data: bytearray | memoryview) -> None:
        """Loads either the weights alone, or the weights and the optimizer's state."""
        for variables in (self.weights, self._without_loss_scale, self.variables):
            if len(data) == state.size_of(variables):
                state.write(variables, data)
                return self.refresh()
        raise MadgpuError(
            f"the stored weights ({len(data)} bytes) do not fit the architecture "
            f"({state.size_of(self.weights)} bytes); restore the model's table or train it again"
        )

    def refresh(self) -> None:
        """Call this after assigning weights, to update any Normalization layers."""
        if any(
            isinstance(each, keras.layers.Normalization) for each in private.all_layers(self.model)
        ):
            building.refresh_normalization(self.model)
            # That layer's statistics are constants in the traced graphs, so they are traced again.
            self.steps = _BACKEND.STEPS(self._trained, self._optimizer, self._losses, self._on_gpu)


def network_for(
    architecture: Header,
    shapes: list[list[int]],
    compiled: Header,
    labels: list[Encoder],
    seed: int,
    restart: bool,
    on_gpu: bool,
) -> Network:
    compiled = check_compile_params(compiled)
    recipe: Header = copy.deepcopy({**compiled, "metrics": None})
    rate = recipe["optimizer"]["config"]["learning_rate"]
    constant_rate = not isinstance(rate, dict) and "decay" not in recipe["optimizer"]["config"]
    if constant_rate:
        del recipe["optimizer"]["config"]["learning_rate"]
    scalings = list(map(scaling_that_matters, labels, compiled["loss"]))
    key = json.dumps([architecture, shapes, recipe, scalings, on_gpu], sort_keys=True)
    network = _kept.pop(key, None)
    while len(_kept) >= _KEPT_NETWORKS or _kept_bytes() > _KEPT_BYTES:
        del _kept[next(iter(_kept))]
    if network is None:
        network = Network(architecture, shapes, compiled, labels, seed, on_gpu)
    elif restart:
        network.restart(seed)
    if constant_rate:
        network.set_learning_rate(rate)
    _kept[key] = network
    return network


def _kept_bytes() -> int:
    return sum(state.size_of(each.variables) for each in _kept.values())
