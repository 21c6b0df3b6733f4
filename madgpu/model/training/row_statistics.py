"""What a model takes from its training rows before it trains: scaling, and class weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.common.columns import Column
from madgpu.common.errors import MadgpuError, suggestion
from madgpu.common.sql_names import quote, some_of
from madgpu.model.encoders.base import Encoder, Measured, ScalingProblem
from madgpu.model.encoders.numbers import Summary, as_quantity
from madgpu.model.encoding import Encoding


def columns_to_measure(
    encoding: Encoding, columns: Mapping[str, Column], scale: str | float, is_new: bool
) -> list[str]:
    features = [
        each
        for each in encoding.features
        if (each.learns if is_new else each.usual_range)
        or each.scaling_needs_rows(columns[each.name], scale)
    ]
    return [each.name for each in (*features, *encoding.labels) if each.statistic != "nothing"]


def given_class_weights(
    encoding: Encoding, weights: str | Mapping[str, float] | None
) -> list[float] | None:
    """Returns the weight that the user gave each class, or None if there are none.

    It also returns None for "balanced", whose weights are computed later from the rows.
    """
    if weights is None:
        return None
    label, *others = encoding.labels
    if others or not label.has_classes:
        raise MadgpuError("class_weight needs a classifier with one label; leave it out")
    if isinstance(weights, str):
        return None
    for name in weights.keys() - label.classes:
        raise MadgpuError(
            f"class_weight names {name!r}, which is not one of the label's classes"
            + suggestion(name, filter(None, label.classes))
        )
    return [1.0 if name is None else weights.get(name, 1.0) for name in label.classes]


def uncentred(name: str) -> str:
    return (
        f"column {quote(name)} varies only in digits that float32 does not hold; train with "
        '{"scale": "standard"}, or subtract a constant in a view'
    )


def _flattened(names: Sequence[str], is_feature: bool = False) -> str:
    return (
        f"extreme values in column {some_of(names)} leave its other values almost equal once it is "
        "scaled; if they are outliers or stand for NULL, filter them, or take a logarithm, in a "
        "view" + ('; or give {"scale": "robust"}' if is_feature else "")
    )


@dataclass
class RowStatistics:
    # The statistics of each shard that has rows, by column.
    shards: Sequence[Mapping[str, Mapping[str, Any]]]

    def counts(self, label: Encoder) -> list[int]:
        listed = [shard[label.name]["counts"] for shard in self.shards]
        return [sum(each) for each in zip([0] * len(label.classes), *listed)]

    def of(self, encoder: Encoder) -> Measured:
        """One column's statistics from each shard. Empty if the column was not measured."""
        return [shard[encoder.name] for shard in self.shards if encoder.name in shard]

    def fit_encoders(self, encoding: Encoding) -> None:
        for each in encoding.features:
            if each.learns and each.statistic != "nothing":
                each.learn(self.of(each))

    def widen_ranges(self, encoding: Encoding) -> None:
        """Widens the features' usual ranges in a warm start, to take in the new training rows."""
        for each in encoding.features:
            each.widen_range(self.of(each))

    def fit_features(
        self, encoding: Encoding, columns: Mapping[str, Column], scale: str | float
    ) -> Iterator[str]:
        """Sets the features' scaling, and yields notices."""
        names: dict[ScalingProblem, list[str]] = defaultdict(list)
        for each in encoding.features:
            for problem in each.fit_scaling(columns[each.name], scale, self.of(each)):
                names[problem].append(each.name)
        yield from map(uncentred, names["uncentred"])
        if constant := names["constant"]:
            yield f"column {some_of(constant)} is constant, so it has no effect on predictions"
        if flattened := names["flattened"]:
            yield _flattened(flattened, is_feature=True)
        if varied := names["no longer constant"]:
            yield (
                f"column {some_of(varied)} was constant when the model was first trained, so it "
                "still has no effect; to use it, train a new model with replace"
            )

    def label_summaries(
        self, encoding: Encoding, notify: Callable[[str], None]
    ) -> dict[str, Summary]:
        quantities = filter(None, map(as_quantity, encoding.labels))
        found = {each.name: each.summary(self.of(each)) for each in quantities}
        if flattened := [name for name, summary in found.items() if summary.is_flattened]:
            notify(_flattened(flattened))
        return found

    def shares(self, encoding: Encoding, weights: list[float] | None) -> dict[str, list[float]]:
        """Returns, for each label with classes, each class's share of the training rows' weight."""
        found = {}
        for label in encoding.labels:
            if label.has_classes:
                counts = [
                    n * (weights[i] if weights else 1) for i, n in enumerate(self.counts(label))
                ]
                found[label.name] = [(count + 0.5) / (sum(counts) + 1) for count in counts]
        return found

    def balanced_weights(self, encoding: Encoding) -> list[float]:
        (label,) = encoding.labels
        counts = self.counts(label)
        share = sum(counts) / sum(map(bool, counts))
        return [share / count if count else 1.0 for count in counts]
