"""The layers through which madgpu's own networks read a picture, a text or a sequence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from madgpu.model.architecture.wiring import Branch, Wiring, layer, named

_FIRST_FILTERS, _MOST_FILTERS = 16, 128
# Stages of convolution and pooling halve a picture until no side is longer than this.
_LAST_SIDE = 7
_PICTURE_UNITS = 64
_PICTURE_DROPOUT = 0.25
_TEXT_UNITS = 16
_TERM_DROPOUT = 0.5
_STEP_FILTERS, _STEPS_SEEN = 32, 5


@dataclass(frozen=True)
class PictureBranch(Branch):
    sides: tuple[int, ...]

    @property
    def shape(self) -> list[int]:
        return [*self.sides]

    @property
    def width(self) -> int:
        return _PICTURE_UNITS

    def _stages(self) -> Iterator[tuple[int, int]]:
        """Yields each convolution's number of filters, and its multiplications for one row."""
        (height, width, channels), filters = self.sides, _FIRST_FILTERS
        while True:
            yield filters, 9 * height * width * channels * filters
            height, width, channels = -(-height // 2), -(-width // 2), filters
            filters = min(2 * filters, _MOST_FILTERS)
            if max(height, width) <= _LAST_SIDE:
                return

    @property
    def products(self) -> int:
        return sum(products for _, products in self._stages())

    def wire(self, wiring: Wiring, number: int, **embedding: Any) -> str:
        name, last = f"picture_{number}", wiring.values(self.position, self.shape)
        common = {"activation": "relu", "kernel_initializer": "he_uniform"}
        for stage, (filters, _) in enumerate(self._stages(), 1):
            last = wiring.chain(
                last,
                layer(
                    "Conv2D",
                    f"{name}_conv_{stage}",
                    filters=filters,
                    kernel_size=3,
                    padding="same",
                    **common,
                ),
                layer("MaxPooling2D", f"{name}_pool_{stage}", padding="same"),
            )
        return wiring.chain(
            last,
            layer("Flatten", f"{name}_flat"),
            layer("Dropout", f"{name}_dropout", rate=_PICTURE_DROPOUT),
            layer("Dense", name, units=self.width),
        )


@dataclass(frozen=True)
class TextBranch(Branch):
    """Turns a text into the weighted sum of its terms' embeddings. See `encoders.texts.Terms`."""

    terms: int
    ids: int

    @property
    def shape(self) -> list[int]:
        return [2 * self.terms]

    @property
    def width(self) -> int:
        return _TEXT_UNITS

    def wire(self, wiring: Wiring, number: int, **embedding: Any) -> str:
        name = f"text_{number}"
        # The embeddings start near zero, so that a term which is rare in training adds no noise.
        start = named("RandomUniform", minval=-1e-3, maxval=1e-3)
        sizes = {"input_dim": self.ids, "output_dim": self.width}
        table = layer("Embedding", f"{name}_terms", **sizes, embeddings_initializer=start)
        found = wiring.add(table, wiring.values(self.position, [self.terms]))
        weights = wiring.add(
            layer("Dropout", f"{name}_dropout", rate=_TERM_DROPOUT),
            wiring.values(self.position + self.terms, [self.terms]),
        )
        return wiring.add(layer("Dot", name, axes=1), [weights, found])


@dataclass(frozen=True)
class SequenceBranch(Branch):
    """Applies convolutions to a sequence, and pools them with the padding masked out.

    See `Sequences.marks_steps` for the mask.
    """

    steps: int
    channels: int

    @property
    def shape(self) -> list[int]:
        return [self.steps * (self.channels + 1)]

    @property
    def width(self) -> int:
        return 2 * _STEP_FILTERS

    @property
    def products(self) -> int:
        return self.steps * _STEPS_SEEN * _STEP_FILTERS * (self.channels + 1 + _STEP_FILTERS)

    def wire(self, wiring: Wiring, number: int, **embedding: Any) -> str:
        name = f"sequence_{number}"
        values = wiring.values(self.position, [self.steps, self.channels])
        mask = wiring.values(self.position + self.steps * self.channels, [self.steps, 1])
        # With the mask as a channel, a filter can find the last step.
        last = wiring.add(layer("Concatenate", f"{name}_steps"), [values, mask])
        common = {"filters": _STEP_FILTERS, "kernel_size": _STEPS_SEEN, "padding": "same"}
        for stage, rate in enumerate((1, 3), 1):
            convolution = layer(
                "Conv1D", f"{name}_conv_{stage}", dilation_rate=rate, activation="relu", **common
            )
            last = wiring.add(
                layer("Multiply", f"{name}_masked_{stage}"), [wiring.add(convolution, last), mask]
            )
        pooled = [
            wiring.add(layer(f"Global{kind}Pooling1D", f"{name}_{kind.lower()}"), last)
            for kind in ("Max", "Average")
        ]
        return wiring.add(layer("Concatenate", name), pooled)
