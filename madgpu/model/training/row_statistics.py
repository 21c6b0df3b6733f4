"""What a model takes from its training rows before it trains: scaling, and class weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from madgpu.errors import MadgpuError, suggestion
from madgpu.model.columns import Column
from madgpu.model.encoders.base import Encoder
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.encoding import Encoding
from madgpu.model.encoders.numbers import Numbers, Summary
from madgpu.model.names import quote, some_of


def _was_constant(feature: Encoder) -> bool:
    return isinstance(feature, Numbers) and 0 in (feature.divisor or [])


def _may_lose_digits(feature: Encoder, column: Column) -> bool:
    uncentred = isinstance(feature, Numbers) and feature.mean is None and not feature.is_pooled
    return uncentred and feature.wire(column) == "doubles"


def columns_to_measure(
    encoding: Encoding, columns: Mapping[str, Column], scale: str | float, is_new: bool
) -> list[str]:
    features = [
        each
        for each in encoding.features
        if (is_new and each.learns)
        or (
            isinstance(each, Numbers)
            and (
                scale == "standard"
                or _was_constant(each)
                or _may_lose_digits(each, columns[each.name])
            )
        )
    ]
    return [each.name for each in (*features, *encoding.labels) if each.statistic != "nothing"]


def given_class_weights(
    encoding: Encoding, weights: str | Mapping[str, float] | None
) -> list[float] | None:
    """None also for "balanced", which takes the rows."""
    if weights is None:
        return None
    label, *others = encoding.labels
    if others or not isinstance(label, Categories):
        raise MadgpuError("class_weight needs a classifier with one label; leave it out")
    if isinstance(weights, str):
        return None
    for name in weights.keys() - label.values:
        raise MadgpuError(
            f"class_weight names {name!r}, which is not one of the label's classes"
            + suggestion(name, filter(None, label.values))
        )
    return [1.0 if name is None else weights.get(name, 1.0) for name in label.values]


def uncentred(name: str) -> str:
    return (
        f"column {quote(name)} varies only in digits that float32 does not hold; train with "
        '{"scale": "standard"}, or subtract a constant in a view'
    )


def _flattened(names: Sequence[str], is_feature: bool = False) -> str:
    return (
        f"extreme values in column {some_of(names)} leave its other values almost equal once it is "
        "scaled; if they are outliers or stand for NULL, filter them, or take a logarithm, in a "
        "view" + '; or give {"scale": "robust"}' * is_feature
    )


@dataclass
class Findings:
    # Those of each shard that has rows, by column.
    shards: Sequence[Mapping[str, Mapping[str, Any]]]

    def counts(self, label: Categories) -> list[int]:
        listed = [shard[label.name]["counts"] for shard in self.shards]
        return [sum(each) for each in zip([0] * len(label.values), *listed)]

    def _summary(self, encoder: Encoder) -> Summary:
        shards = [shard[encoder.name] for shard in self.shards]
        return Summary.with_gaps(shards) if encoder.imputes else Summary.of(shards)

    def teach(self, encoding: Encoding) -> None:
        for each in encoding.features:
            if each.learns and each.statistic != "nothing":
                each.learn([shard[each.name] for shard in self.shards])

    def fit_features(
        self, encoding: Encoding, columns: Mapping[str, Column], scale: str | float
    ) -> Iterator[str]:
        """Sets the features' scaling, and yields notices."""
        constant, flattened, woken = [], [], []
        for feature in encoding.features:
            if type(feature) is Categories and scale in ("standard", "robust"):
                feature.constant = len(feature.values) == 1 and not feature.flag
                constant += [feature.name] * feature.constant
            elif isinstance(feature, Numbers) and scale == "standard":
                summary = self._summary(feature)
                feature.standardize(summary, columns[feature.name])
                constant += [feature.name] * (not any(summary.deviation) and not feature.flag)
                flattened += [feature.name] * summary.is_flattened
            elif isinstance(feature, Numbers) and not isinstance(scale, str):
                feature.divisor = [scale]
            elif isinstance(feature, Numbers) and _was_constant(feature):
                pairs = zip(feature.divisor or [], self._summary(feature).deviation)
                woken += [feature.name] * any(now and not then for then, now in pairs)
        for each in encoding.features:
            if _may_lose_digits(each, columns[each.name]) and self._summary(each).needs_centring:
                yield uncentred(each.name)
        if constant:
            yield f"column {some_of(constant)} is constant, so it has no effect on predictions"
        if flattened:
            yield _flattened(flattened, is_feature=True)
        if woken:
            yield (
                f"column {some_of(woken)} was constant when the model was first trained, so it "
                "still has no effect; to use it, train a new model with replace"
            )

    def label_summaries(
        self, encoding: Encoding, notify: Callable[[str], None]
    ) -> dict[str, Summary]:
        found = {e.name: self._summary(e) for e in encoding.labels if isinstance(e, Numbers)}
        if flattened := [name for name, summary in found.items() if summary.is_flattened]:
            notify(_flattened(flattened))
        return found

    def shares(self, encoding: Encoding, weights: list[float] | None) -> dict[str, list[float]]:
        """By label: each class's part of the training rows' weight."""
        found = {}
        for label in encoding.labels:
            if isinstance(label, Categories):
                counts = [
                    n * (weights[i] if weights else 1) for i, n in enumerate(self.counts(label))
                ]
                found[label.name] = [(count + 0.5) / (sum(counts) + 1) for count in counts]
        return found

    def balanced_weights(self, encoding: Encoding) -> list[float]:
        (label,) = encoding.labels
        assert isinstance(label, Categories)
        counts = self.counts(label)
        share = sum(counts) / sum(map(bool, counts))
        return [share / count if count else 1.0 for count in counts]
