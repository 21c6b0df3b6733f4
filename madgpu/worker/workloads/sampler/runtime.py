"""Optuna's part of a search: which point to try next, and which trials to give up."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from madgpu.protocol import Header
from madgpu.protocol.replies import Done, Verdict
from madgpu.worker.handlers import Handler, in_turn
from madgpu.worker.runtime import Runtime
from madgpu.worker.workloads.sampler.messages import Conclude, Prune, Sample, Study, Suggest


def _distribution(dimension: int | Header) -> BaseDistribution:
    if isinstance(dimension, int):
        return CategoricalDistribution(range(dimension))
    if dimension["whole"]:
        return IntDistribution(int(dimension["low"]), int(dimension["high"]), dimension["log"])
    return FloatDistribution(dimension["low"], dimension["high"], dimension["log"])


def _grid(dimensions: dict[str, int], trials: int, seed: int) -> Iterator[Header]:
    """The whole grid in order, or as many distinct points of it as there are trials."""
    size = math.prod(dimensions.values())
    if trials >= size:
        points = list(itertools.product(*map(range, dimensions.values())))
    else:
        generator, chosen = random.Random(seed), set[tuple[int, ...]]()
        while len(chosen) < trials:
            chosen.add(tuple(generator.randrange(count) for count in dimensions.values()))
        points = sorted(chosen)
    return (dict(zip(dimensions, point)) for point in points)


class Sampler(Runtime):
    """Keeps one search's study. A lower score means a better trial."""

    def handlers(self) -> list[Handler]:
        return [
            in_turn(Study, self.study),
            in_turn(Suggest, self.suggest),
            in_turn(Prune, self.prune),
            in_turn(Conclude, self.conclude),
        ]

    def study(self, request: Study) -> Done:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        method, seed = request.method, request.seed % 2**32
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if method in ("tpe", "hyperband"):
            warm_up = min(10, max(3, request.trials // 3))
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=warm_up)
        if method == "hyperband":
            pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=request.epochs)
        # Hyperband picks a trial's bracket from the study's name, so that must not be random.
        self._study = optuna.create_study(study_name="madgpu", sampler=sampler, pruner=pruner)
        self._distributions = {k: _distribution(v) for k, v in request.dimensions.items()}
        self._grid = _grid(request.dimensions, request.trials, seed) if method == "grid" else None
        self._trials: dict[int, optuna.Trial] = {}
        return Done()

    def suggest(self, request: Suggest) -> Sample:
        if self._grid is not None:
            self._study.enqueue_trial(next(self._grid))
        trial = self._trials[request.trial] = self._study.ask(self._distributions)
        return Sample(trial.params)

    def prune(self, request: Prune) -> Verdict:
        trial = self._trials[request.trial]
        trial.report(request.score, request.epoch)
        return Verdict(bool(trial.should_prune()))

    def conclude(self, request: Conclude) -> Done:
        states = optuna.trial.TrialState
        state = {"complete": states.COMPLETE, "pruned": states.PRUNED, "failed": states.FAIL}
        score = request.score if request.state == "complete" else None
        self._study.tell(self._trials.pop(request.trial), score, state[request.state])
        return Done()


RUNTIME = Sampler
