"""The check's networks, and tables that they can learn."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

CLASSES = 4
_TOKENS = 1000


def _perceptron(keras: Any, x: Any) -> Any:
    return keras.layers.Dense(128, "relu")(keras.layers.Dense(256, "relu")(x))


def _convolution(keras: Any, x: Any) -> Any:
    x = keras.layers.MaxPooling2D()(keras.layers.Conv2D(16, 3, activation="relu")(x))
    return keras.layers.Flatten()(keras.layers.Conv2D(16, 3, activation="relu")(x))


def _transformer(blocks: int, width: int) -> Callable[[Any, Any], Any]:
    def body(keras: Any, x: Any) -> Any:
        layers = keras.layers
        x = layers.Embedding(_TOKENS, width)(x)
        for _ in range(blocks):
            attended = layers.MultiHeadAttention(4, width // 4)(x, x)
            x = layers.LayerNormalization()(layers.Add()([x, attended]))
            mixed = layers.Dense(width)(layers.Dense(4 * width, "relu")(x))
            x = layers.LayerNormalization()(layers.Add()([x, mixed]))
        return layers.GlobalAveragePooling1D()(x)

    return body


def _recurrent(keras: Any, x: Any) -> Any:
    layers = keras.layers
    x = layers.Embedding(_TOKENS, 32, mask_zero=True)(x)
    return layers.Concatenate()([layers.LSTM(16)(x), layers.Bidirectional(layers.GRU(16))(x)])


def _resnet(keras: Any, x: Any) -> Any:
    return keras.applications.ResNet50(False, None, x, pooling="avg").output


@dataclass(frozen=True)
class Workload:
    name: str
    body: Callable[[Any, Any], Any]
    shape: tuple[int, ...]
    rows: int
    batch_size: int
    # Whether the inputs are token ids.
    tokens: bool = False
    # The longest that an epoch should take, as a ratio to an epoch of plain Keras.
    target: float = 1.0
    # A condition on the class y and the position i, which says where the values are 0.
    padding: str = "false"

    @property
    def largest_value(self) -> int:
        return _TOKENS - 1 if self.tokens else 1

    def model(self, keras: Any) -> Any:
        x = keras.Input(self.shape)
        return keras.Model(x, keras.layers.Dense(CLASSES, "softmax")(self.body(keras, x)))

    @property
    def table_sql(self) -> str:
        """The SQL for a table that repeats one random row for each class."""
        value = f"random() * {self.largest_value}"
        value = f"floor({value})" if self.tokens else value
        return (
            f"CREATE TABLE IF NOT EXISTS {self.name} AS WITH examples AS MATERIALIZED ("
            f" SELECT array_agg(CASE WHEN {self.padding} THEN 0 ELSE {value} END ORDER BY i)"
            "::real[] AS x, y"
            f" FROM generate_series(1, {CLASSES}) y, generate_series(1, {math.prod(self.shape)}) i"
            f" GROUP BY y) SELECT x, y FROM examples, generate_series(1, {self.rows // CLASSES})"
        )


# The four classes are an empty row, padding on the left, a hole, and padding on the right.
_PADDING = "y = 1 OR (y = 2 AND i < 3) OR (y = 3 AND i = 4) OR (y = 4 AND i > 5)"

CONVOLUTION = Workload("convolution", _convolution, (16, 16, 3), 512, 32)
LEARNED = [
    CONVOLUTION,
    Workload("attention", _transformer(1, 32), (16,), 512, 32, tokens=True),
    Workload("recurrent", _recurrent, (8,), 1024, 32, tokens=True, padding=_PADDING),
]


def timed(simulated: bool) -> list[Workload]:
    """The timed workloads, cheapest first. For a simulated GPU they are small enough for a CPU."""
    if simulated:
        return [
            Workload("perceptron", _perceptron, (784,), 2048, 128, target=0.33),
            Workload("transformer", _transformer(2, 128), (16,), 64, 32, tokens=True),
            Workload("resnet50", _resnet, (32, 32, 3), 4, 4),
        ]
    return [
        Workload("perceptron", _perceptron, (784,), 61_440, 128, target=0.33),
        Workload("transformer", _transformer(2, 128), (128,), 8192, 64, tokens=True),
        Workload("resnet50", _resnet, (128, 128, 3), 1024, 64),
    ]
