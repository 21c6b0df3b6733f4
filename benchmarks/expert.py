"""What an expert would write after exporting the table: Adam by hand, and one scan an epoch."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _scores(weights: Any, x: Any) -> Any:
    for kernel, bias in weights[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ weights[-1][0] + weights[-1][1]


def _loss(weights: Any, x: Any, y: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(_scores(weights, x)), y[:, None], 1).mean()


def _epoch(state: Any, x: Any, y: Any, batches: Any) -> Any:
    def step(state: Any, rows: Any) -> Any:
        count, weights, first, second = state
        gradients, count = jax.grad(_loss)(weights, x[rows], y[rows]), count + 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
        rate = 0.001 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-7), weights, first, second
        )
        return (count, weights, first, second), None

    return jax.lax.scan(step, state, batches)[0]


def train(
    x: Any, y: Any, units: list[int], batch_size: int, epochs: int
) -> tuple[Any, Callable[[Any], Any]]:
    """Returns a perceptron's weights and its prediction function.

    Training computes no metrics, and drops a short last batch.
    """
    generator = np.random.default_rng(0)
    weights = [
        (
            (generator.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape))).astype("f4"),
            np.zeros(shape[1], "f4"),
        )
        for shape in itertools.pairwise([x.shape[1], *units])
    ]
    zeros = jax.tree.map(np.zeros_like, weights)
    state, x, y = jax.device_put(((np.float32(0), weights, zeros, zeros), x, y))
    epoch = jax.jit(_epoch)
    for _ in range(epochs):
        order = generator.permutation(len(y))[: len(y) - len(y) % batch_size]
        state = epoch(state, x, y, order.reshape(-1, batch_size))
    weights = jax.device_get(state[1])
    return weights, lambda rows: np.asarray(_scores(weights, rows))
