"""Writes as an ONNX graph what `Batcher` and `Predictor` do to rows before the network."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from madgpu.model.encoders.base import LARGEST, Encoder
from madgpu.model.encoders.formulas import Formula, Values, computed, flag_for, repeated
from madgpu.model.encoders.graph import Tensor, joined
from madgpu.model.row_layout import RowLayout
from madgpu.worker.workloads.keras.data.batches import Batcher, Ids


class Inputs(NamedTuple):
    tensors: list[Tensor]
    # Booleans with a row for each row. A row has no prediction unless all of its own are true.
    complete: list[Tensor]
    valid_ids: list[Tensor]


class InputGraph:
    def __init__(
        self, batcher: Batcher, shapes: list[list[int]], ids: list[Ids], layout: RowLayout
    ) -> None:
        """`shapes` and `ids` describe the network's inputs."""
        self._batcher, self._shapes, self._ids, self._layout = batcher, shapes, ids, layout
        features = {each.name: each for each in batcher.encoding.features}
        self._formulas = {name: _formulas_of(each) for name, each in features.items()}
        ordered = [features[name] for name in layout.slices if name in features]
        # The features that the graph encodes, and those that it must be given encoded.
        self.features = [each for each in ordered if self._formulas[each.name] is not None]
        self.others = [each for each in ordered if self._formulas[each.name] is None]
        sizes = [each.wire_size for each in self.features]
        self._width = sum(sizes)
        self._starts = dict(zip((e.name for e in self.features), itertools.accumulate([0, *sizes])))

    def inputs(self, values: Tensor | None, encoded: Mapping[str, Tensor]) -> Inputs:
        """`values` has the values of `features` as float64, and `encoded` has those of `others`."""
        batcher, result, filled = self._batcher, Inputs([], [], []), None
        if values:
            filled = self._filled(values)
            required = [not e.imputes for e in self.features for _ in range(e.wire_size)]
            if all(required):
                result.complete.append(filled.is_present)
            elif any(required):
                result.complete.append(filled.is_present.take(np.flatnonzero(required).tolist()))
        for index, (group, shape, ids) in enumerate(zip(batcher.groups, self._shapes, self._ids)):
            parts = []
            for is_given, run in itertools.groupby(group, lambda each: each.name in encoded):
                if is_given:
                    parts += [encoded[each.name].cast("double") for each in run]
                else:
                    assert filled
                    parts.append(self._expanded(list(run), filled))
            flat = self._scaled(joined(parts), index).cast("float")
            if len(ids.positions):
                flat, is_valid = self._with_valid_ids(flat, ids, math.prod(shape))
                result.valid_ids.append(is_valid)
            result.tensors.append(flat if len(shape) == 1 else flat.reshape(*shape))
        return result

    def _is_single(self, feature: Encoder) -> bool:
        """Whether `Batcher` scales the feature in float32, and so rounds the constants to that."""
        is_narrow = feature.rounded or self._layout.wires[feature.name] != "doubles"
        return is_narrow and feature.scaling is not None

    def _filled(self, values: Tensor) -> Values:
        features = self._batcher.encoding.features
        # This follows `complete_rows`, which in the simplest case takes any finite float32.
        is_simplest = not any(each.imputes or each.is_decoded for each in features)
        of_singles = math.inf if is_simplest else float(np.float32(LARGEST))
        limits, stand_ins = [], []
        for each in self.features:
            is_double = self._layout.wires[each.name] == "doubles"
            limits += [LARGEST if is_double else of_singles] * each.wire_size
            own = np.array(each.stand_ins, np.float32 if self._is_single(each) else np.float64)
            stand_ins += repeated(own.tolist(), each.wire_size)
        is_present = abs(values) < limits
        return Values(values.where(is_present, stand_ins), is_present)

    def _expanded(self, features: Sequence[Encoder], values: Values) -> Tensor:
        formulas = [
            formula.moved(self._starts[each.name])
            for each in features
            for formula in self._formulas[each.name] or []
        ]
        return computed(formulas, values, self._width)

    def _scaled(self, values: Tensor, index: int) -> Tensor:
        if not (scaling := self._batcher.scalings[index]):
            return values
        group = self._batcher.groups[index]
        is_single = np.repeat(list(map(self._is_single, group)), [e.encoded_size for e in group])
        mean, divisor = (np.where(is_single, own.astype(np.float32), own) for own in scaling)
        centred = values - list(mean) if mean.any() else values
        return centred / list(divisor)

    def _with_valid_ids(self, flat: Tensor, ids: Ids, width: int) -> tuple[Tensor, Tensor]:
        """Replaces invalid ids, which would make the network fail, and marks the valid values."""
        low, high, is_no_id = np.zeros(width), np.zeros(width), np.ones(width, bool)
        low[ids.positions], high[ids.positions], is_no_id[ids.positions] = ids.low, ids.high, False
        exact = flat.cast("double")
        is_valid = (exact > (low - 1).tolist()) & ~(exact > (high + 0.999).tolist())
        if self._batcher.encoding.conventions.requires_whole_ids:
            is_valid &= flat.equals(flat.apply("Floor")) | (~np.isfinite(high)).tolist()
        is_valid |= is_no_id.tolist()
        return flat.where(is_valid, np.where(np.isfinite(low), low, 0).tolist()), is_valid


def _formulas_of(feature: Encoder) -> list[Formula] | None:
    formulas = feature.formulas()
    if formulas is None or not (feature.imputes and feature.flag):
        return formulas
    return [*formulas, flag_for(feature.wire_size)]
