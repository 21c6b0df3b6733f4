"""A compiled model with its optimizer and metrics, kept for reuse: tracing one takes a second."""

from __future__ import annotations

import copy
import json
import math
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from madgpu.errors import MadgpuError
from madgpu.model.compile.params import check_compile_params
from madgpu.model.defaults import metrics_for
from madgpu.protocol import Header
from madgpu.worker.keras import building, private, state
from madgpu.worker.keras.backends import BACKENDS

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
        self, architecture: Header, shapes: list[list[int]], compiled: Header, seed: int
    ) -> None:
        self.model = _build(architecture, shapes, seed)
        self.input_shapes = shapes
        self.losses: list[Header] = compiled["loss"]
        outputs = keras.tree.flatten(self.model.outputs)
        if len(outputs) != len(self.losses):
            raise MadgpuError(
                f"the model has {len(outputs)} outputs but there are {len(self.losses)} labels; "
                "list one label for each output, in the model's order"
            )
        self.output_shapes = [list(output.shape[1:]) for output in outputs]
        if any(None in shape for shape in self.output_shapes):
            outputs = keras.tree.flatten(self.model([_sample(shape) for shape in shapes]))
            self.output_shapes = [list(output.shape[1:]) for output in outputs]
        self.metrics = [
            [building.make_metric(metric, loss) for metric in metrics_for(compiled, loss)]
            for loss in self.losses
        ]
        # Keras renames the metrics of a model with several outputs.
        self.metric_names = [[metric.name for metric in metrics] for metrics in self.metrics]
        self.steps = _BACKEND.steps_for(self.model)
        self._compile(compiled)
        self._rate = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        self.weights = list(self.model.weights)
        self.optimizer_state = [
            variable
            for variable in self.model.optimizer.variables
            if variable is not private.learning_rate_variable(self._rate)
        ]
        self.variables = self.weights + self.optimizer_state
        # Every optimizer starts each of its variables at one constant.
        self._optimizer_start = [np.ravel(v.numpy())[0] for v in self.optimizer_state]
        self._architecture = architecture
        self.inference_batch = self._inference_batch()

    def _compile(self, compiled: Header) -> None:
        single = len(self.losses) == 1
        losses = [building.make_loss(loss) for loss in self.losses]
        self.model.compile(
            optimizer=building.make_optimizer(compiled["optimizer"]),
            loss=losses[0] if single else losses,
            loss_weights=compiled["loss_weights"],
            metrics=self.metrics[0] if single else self.metrics,
            steps_per_execution=_BACKEND.STEPS_PER_EXECUTION,
        )
        self.model.optimizer.build(self.model.trainable_variables)

    def _inference_batch(self) -> int:
        activations = sum(math.prod(shape) for shape in self.input_shapes)
        for layer in private.all_layers(self.model):
            for tensor in private.last_outputs(layer):
                activations += math.prod(axis or 256 for axis in tensor.shape[1:])
        return min(8192, max(16, _ACTIVATIONS_PER_BATCH // activations))

    def restart(self, seed: int) -> None:
        fresh = _build(self._architecture, self.input_shapes, seed)
        for variable, initial in zip(self.weights, fresh.weights):
            variable.assign(initial)
        for variable, constant in zip(self.optimizer_state, self._optimizer_start):
            variable.assign(np.full(variable.shape, constant))
        self._refresh()

    def set_learning_rate(self, rate: float) -> None:
        self._rate.learning_rate = rate

    def reseed(self, generator: np.random.Generator) -> None:
        """Dropout's random state is not a weight: each worker draws its own for each round."""
        weights = {id(variable) for variable in self.weights}
        for variable in self.model.variables:
            if id(variable) not in weights and "int" in variable.dtype:
                variable.assign(np.array([generator.integers(2**31), 0], variable.dtype))

    def load(self, data: bytearray) -> None:
        """Takes the weights, or the weights and the optimizer's state."""
        for variables in (self.weights, self.variables):
            if len(data) == state.size_of(variables):
                state.write(variables, data)
                return self._refresh()
        raise MadgpuError(
            f"the stored weights ({len(data)} bytes) do not fit the architecture "
            f"({state.size_of(self.weights)} bytes); restore the model's table or train it again"
        )

    def _refresh(self) -> None:
        if any(
            isinstance(each, keras.layers.Normalization) for each in private.all_layers(self.model)
        ):
            building.refresh_normalization(self.model)
            # That layer's statistics are constants in the traced graphs.
            self.steps = _BACKEND.steps_for(self.model)

    def build_metrics(self, targets: Sequence[NDArray[np.float32]]) -> None:
        """Some metrics make their variables at the first update; all refuse a wrong shape there."""
        for metrics, target, shape in zip(self.metrics, targets, self.output_shapes):
            for metric in metrics:
                try:
                    metric.update_state(target, keras.ops.convert_to_tensor(_sample(shape)))
                except Exception as error:
                    raise MadgpuError(
                        f'metric "{metric.name}" does not suit this loss and an output of shape '
                        f"{tuple(shape)} ({str(error).strip()[:200]}); choose another"
                    ) from None

    def _tallied(self) -> list[Any]:
        metrics = [
            private.loss_tracker(self.model),
            *(m for metrics in self.metrics for m in metrics),
        ]
        return [variable for metric in metrics for variable in metric.variables]

    def clear_tally(self) -> None:
        for variable in self._tallied():
            variable.assign(np.zeros(variable.shape, variable.dtype))

    def tally(self) -> NDArray[np.float64]:
        """The metrics' counters, which add up across chunks and shards. The loss's come first."""
        return np.concatenate([np.ravel(v.numpy()) for v in self._tallied()], dtype=np.float64)

    def set_tally(self, tally: Sequence[float]) -> None:
        start = 0
        for variable in self._tallied():
            size = math.prod(variable.shape)
            variable.assign(np.reshape(tally[start : start + size], variable.shape))
            start += size


def network_for(
    architecture: Header, shapes: list[list[int]], compiled: Header, seed: int, restart: bool
) -> Network:
    compiled = check_compile_params(compiled)
    recipe = copy.deepcopy(compiled)
    rate = recipe["optimizer"]["config"]["learning_rate"]
    constant_rate = not isinstance(rate, dict) and "decay" not in recipe["optimizer"]["config"]
    if constant_rate:
        del recipe["optimizer"]["config"]["learning_rate"]
    key = json.dumps([architecture, shapes, recipe], sort_keys=True)
    network = _kept.pop(key, None)
    while len(_kept) >= _KEPT_NETWORKS or _kept_bytes() > _KEPT_BYTES:
        del _kept[next(iter(_kept))]
    if network is None:
        network = Network(architecture, shapes, compiled, seed)
    elif restart:
        network.restart(seed)
    if constant_rate:
        network.set_learning_rate(rate)
    _kept[key] = network
    return network


def _kept_bytes() -> int:
    return sum(state.size_of(each.variables) for each in _kept.values())
