"""A model's loss and metrics, tallied by chunk and merged over chunks and shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from madgpu.model.compile.outputs import metrics_for
from madgpu.protocol import Header
from madgpu.worker.workloads.keras.data.answers import Answer
from madgpu.worker.workloads.keras.data.batches import Truths
from madgpu.worker.workloads.keras.data.shard import Rows
from madgpu.worker.workloads.keras.messages.training import Scores, Tally
from madgpu.worker.workloads.keras.metrics import decisions, means
from madgpu.worker.workloads.keras.metrics.base import Metric, Scored, Values

MetricMaker = Callable[[Header, Answer], Metric]


def make_metric(spec: Header, answer: Answer) -> Metric:
    name = spec["class_name"]
    if name == "R2Score":
        return means.RSquared(spec, answer)
    if name in means.NAMES:
        return means.Mean(spec, answer)
    return (decisions.Counted if name in decisions.COUNTED else decisions.Curve)(spec, answer)


def _in_label_units(answer: Answer, truth: Values, output: Rows) -> Values:
    """Returns each row's loss, for a scaled label.

    Training computes only the gradient of such a loss. See `../framework/objective.py`.
    """
    name, found = answer.loss["class_name"], answer.unrounded(output)
    if name == "MeanAbsolutePercentageError":
        # Unlike the metric, the loss must stay finite.
        errors = 100 * np.abs(found - truth) / np.where(truth == 0, 1e-7, np.abs(truth))
    else:
        errors = means.ERRORS[name](truth.astype(np.float64), found, answer.loss["config"])
    return np.asarray(errors.mean(axis=1))


def plain(value: float) -> float | None:
    return float(f"{value:.10g}") if math.isfinite(value) else None


class Evaluator:
    def __init__(self, compiled: Header, answers: list[Answer], from_package: MetricMaker) -> None:
        """`from_package` makes the metrics that come from an allowed package."""
        self._answers = answers
        self._loss_weights = compiled["loss_weights"] or [1.0] * len(answers)
        # Maps the name under which a metric is reported to its output's index and the metric.
        self._metrics: dict[str, tuple[int, Metric]] = {}
        for index, answer in enumerate(answers):
            prefix = f"{answer.label.name}_" if len(answers) > 1 else ""
            for spec in metrics_for(compiled, index):
                make = from_package if "package" in spec else make_metric
                self._metrics[prefix + spec["config"]["name"]] = index, make(spec, answer)

    @property
    def curves(self) -> dict[str, decisions.Curve]:
        """The metrics that use every score as a threshold, by name."""
        named = self._metrics.items()
        return {name: each for name, (_, each) in named if isinstance(each, decisions.Curve)}

    def begin(self) -> Tally:
        """Starts a pass over the rows, and returns an empty tally."""
        for curve in self.curves.values():
            if curve.kept:
                curve.kept.clear()
        return self.merge([])

    @np.errstate(all="ignore")
    def tally(self, truths: Truths, loss: float, outputs: list[Rows]) -> Tally:
        """Tallies one chunk. `loss` is the part of its loss that the framework has computed."""
        parts = list(zip(self._answers, truths.labels, outputs))
        for (answer, truth, output), weight in zip(parts, self._loss_weights):
            answer.require_probabilities(output)
            if answer.label.scaling and "package" not in answer.loss:
                losses = _in_label_units(answer, truth, output) * truths.weights
                loss += weight * float(losses[truths.known].sum())
        scored = [Scored(*part) for part in parts]
        # An output with a NaN or an infinite value makes its metrics undefined.
        finite = [np.isfinite(output).all() for output in outputs]
        tallies = {
            name: (metric.tally(scored[index]) * (1 if finite[index] else np.nan)).tolist()
            for name, (index, metric) in self._metrics.items()
        }
        known = float(truths.weights[truths.known].sum())
        return {"rows": len(truths.known), "known": known, "loss": loss, "of": tallies}

    @np.errstate(all="ignore")
    def merge(self, tallies: Sequence[Tally]) -> Tally:
        tallies = [tally for tally in tallies if tally["rows"]]
        if len(tallies) == 1:
            return tallies[0]
        merged = {key: sum(tally[key] for tally in tallies) for key in ("rows", "known", "loss")}
        merged["of"] = {
            name: metric.merge([np.array(tally["of"][name]) for tally in tallies]).tolist()
            for name, (_, metric) in self._metrics.items()
            if tallies
        }
        return merged

    @np.errstate(all="ignore")
    def scores(self, tally: Tally) -> Scores:
        results = {
            name: plain(metric.result(np.array(tally["of"][name]))) if tally["rows"] else None
            for name, (_, metric) in self._metrics.items()
        }
        return Scores(plain(tally["loss"] / tally["known"]) if tally["known"] else None, results)
