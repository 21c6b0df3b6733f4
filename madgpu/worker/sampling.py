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

from madgpu.protocol import Header, Message
from madgpu.worker.job import Job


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


class Study:
    """Scores are lower for better trials."""

    def __init__(self, header: Header) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        method, seed = header["method"], header["seed"] % 2**32
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if method in ("tpe", "hyperband"):
            warm_up = min(10, max(3, header["trials"] // 3))
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=warm_up)
        if method == "hyperband":
            pruner = optuna.pruners.HyperbandPruner(min_resource=1, max_resource=header["epochs"])
        # Hyperband picks a trial's bracket from the study's name, so that must not be random.
        self.study = optuna.create_study(study_name="madgpu", sampler=sampler, pruner=pruner)
        self.distributions = {k: _distribution(v) for k, v in header["dimensions"].items()}
        self.grid = (
            _grid(header["dimensions"], header["trials"], seed) if method == "grid" else None
        )
        self.trials: dict[int, optuna.Trial] = {}


def study(job: Job, request: Message) -> Message:
    job.study = Study(request.header)
    return Message({})


def suggest(job: Job, request: Message) -> Message:
    if job.study.grid is not None:
        job.study.study.enqueue_trial(next(job.study.grid))
    trial = job.study.study.ask(job.study.distributions)
    job.study.trials[request.header["trial"]] = trial
    return Message({"sample": trial.params})


def prune(job: Job, request: Message) -> Message:
    trial = job.study.trials[request.header["trial"]]
    trial.report(request.header["score"], request.header["epoch"])
    return Message({"prune": bool(trial.should_prune())})


def conclude(job: Job, request: Message) -> Message:
    header, states = request.header, optuna.trial.TrialState
    state = {"complete": states.COMPLETE, "pruned": states.PRUNED, "failed": states.FAIL}
    score = header["score"] if header["state"] == "complete" else None
    job.study.study.tell(job.study.trials.pop(header["trial"]), score, state[header["state"]])
    return Message({})
