"""What a worker computes. Any request may bring a model's state, and ask for it back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from madgpu.errors import DIVERGED, MadgpuError
from madgpu.model.encoders.encoding import Encoding
from madgpu.protocol import Header, Message
from madgpu.worker.data.batches import Encoder, prefetched
from madgpu.worker.data.shard import Rows, Shard
from madgpu.worker.job import Job
from madgpu.worker.keras import predictions, state
from madgpu.worker.keras.network import Network, network_for
from madgpu.worker.keras.steps import Chunk


@dataclass
class Learner:
    network: Network
    encoding: Encoding
    encoder: Encoder


def _prepare(job: Job, request: Message) -> Network:
    data = job.incoming(request)
    recipe = request.header.get("recipe")
    if recipe:
        encoding = Encoding.from_json(recipe["encoding"])
        shapes = encoding.shapes_for(recipe["architecture"])
        network = network_for(
            recipe["architecture"], shapes, recipe["compile"], recipe["seed"], recipe["restart"]
        )
        encoder = Encoder(encoding, shapes, network.output_shapes, network.losses)
        if all(label.shape is not None for label in encoding.labels):
            row = np.zeros((1, encoding.row_width(labelled=True)), np.float32)
            network.build_metrics(encoder.chunk(row).targets)
        job.learner = Learner(network, encoding, encoder)
    if data:
        job.learner.network.load(data)
    return job.learner.network


def _reply(job: Job, request: Message, header: Header) -> Message:
    wanted, network = request.header.get("send"), job.learner.network
    header["weights_bytes"] = state.size_of(network.weights)
    earlier = request.header.get("earlier")
    if earlier is not None:
        # A trial carries its counters from shard to shard, and its model may not stay here.
        total = np.add(header["tally"], earlier or 0).tolist()
        header.update(total=total, report=_results(job, total, request.header.get("unseen", 0)))
    if not wanted:
        return Message(header)
    variables = network.weights + (network.optimizer_state if wanted == "all" else [])
    return job.outgoing(request, header, state.read(variables))


def build(job: Job, request: Message) -> Message:
    network = _prepare(job, request)
    if "rehearse" in request.header:
        no_rows = np.empty((0, job.learner.encoding.row_width(labelled=True)), np.float32)
        weights = np.ones(1, np.float32) if request.header["rehearse"] == "weighted" else None
        network.steps.rehearse(job.learner.encoder.chunk(no_rows, weights))
    variables = network.weights + network.optimizer_state
    return _reply(job, request, {"layout": state.merge_layout(network.model, variables)})


def _run(
    learner: Learner,
    shard: Shard,
    step: Callable[[Chunk, int], None],
    batch_size: int,
    class_weights: Rows | None = None,
) -> list[float]:
    network, encoder = learner.network, learner.encoder
    network.clear_tally()
    tally = network.tally()
    rows = shard.chunks(encoder.chunk_rows(batch_size))
    for chunk in prefetched(encoder.chunk(each, class_weights) for each in rows):
        # Counted afresh for each chunk: the framework's float32 counters stop at 16 million.
        network.clear_tally()
        step(chunk, batch_size)
        tally += network.tally()
        if not math.isfinite(tally[0]):
            break
    return [float(value) for value in tally]


def train(job: Job, request: Message) -> Message:
    """Trains on one of the `parts` that the epoch's rows are cut into."""
    network, header = _prepare(job, request), request.header
    started = time.monotonic()
    shard, batch_size = job.shards["train"], header["batch_size"]
    round_seed = [header["seed"], header["epoch"], header["shard"]]
    positions = shard.positions
    if header["shuffle"]:
        positions = np.random.default_rng(round_seed).permutation(positions)
    batches = math.ceil(len(positions) / batch_size)
    if header.get("even_batches") and batches:
        batch_size = math.ceil(len(positions) / batches)
    first, last = (
        batch_size * math.ceil(batches * part / header["parts"])
        for part in (header["part"], header["part"] + 1)
    )
    network.reseed(np.random.default_rng([*round_seed, header["part"] + 1]))
    weights = header["class_weights"] and np.array(header["class_weights"], np.float32)
    part = shard.select(positions[first:last])
    tally = _run(job.learner, part, network.steps.train, batch_size, weights)
    if not (math.isfinite(tally[0]) and state.all_finite(network.weights)):
        raise MadgpuError(
            f"training diverged in epoch {header['epoch']}: the loss or the weights became NaN or "
            "infinite; lower the learning rate, or scale the features with the scale option",
            DIVERGED,
        )
    return _reply(job, request, {"tally": tally, "seconds": time.monotonic() - started})


def evaluate(job: Job, request: Message) -> Message:
    network = _prepare(job, request)
    shard = job.shards[request.header["dataset"]]
    tally = _run(job.learner, shard, network.steps.test, network.inference_batch)
    return _reply(job, request, {"tally": tally})


def _plain(value: Any) -> Any:
    """A result as JSON can hold it, with no more digits than float32 has."""
    if np.ndim(value):
        return [_plain(each) for each in value]
    return float(str(np.float32(value))) if np.isfinite(value) else None


def report(job: Job, request: Message) -> Message:
    return Message(_results(job, request.header["tally"], request.header["unseen"]))


def _results(job: Job, tally: list[float], unseen: int) -> Header:
    """The loss and the metrics, from counters summed over all shards."""
    network = job.learner.network
    total, rows = tally[:2]
    network.set_tally(tally)
    labels, results = job.learner.encoding.labels, {}
    for label, metrics, names in zip(labels, network.metrics, network.metric_names):
        for metric, name in zip(metrics, names):
            value = np.asarray(keras.ops.convert_to_numpy(metric.result()))
            if type(metric).__name__.endswith("Accuracy") and rows:
                # The model cannot have been right about a class that it never saw.
                value = value * rows / (rows + unseen)
            results[f"{label.name}_{name}" if len(labels) > 1 else name] = _plain(value)
    return {"loss": _plain(total / rows) if rows else None, "metrics": results}


def remember(job: Job, request: Message) -> Message:
    network = _prepare(job, request)
    job.remembered = state.read(network.weights + network.optimizer_state)
    return Message({})


def recall(job: Job, request: Message) -> Message:
    """The remembered state if there is one, else the current state."""
    network = _prepare(job, request)
    data = job.remembered or state.read(network.weights + network.optimizer_state)
    return job.outgoing(request, {}, data)


def predict(job: Job, request: Message) -> Message:
    """The next piece of the predictions; empty after the last."""
    if job.predictions is None:
        learner, shard = job.learner, job.shards["predict"]
        job.predictions = prefetched(
            predictions.pieces(
                learner.network,
                learner.encoder,
                learner.encoding.labels,
                shard,
                request.header["keeps"],
            )
        )
    return Message({}, next(job.predictions, b""))
