"""A worker's model. Any request may bring its state, and ask for it back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from madgpu.errors import DIVERGED, MadgpuError
from madgpu.model.encoders.encoding import Encoding
from madgpu.protocol import PIECE_BYTES, Header, replies, requests
from madgpu.protocol.replies import Piece, Tally
from madgpu.worker.buffers import Buffers
from madgpu.worker.data.batches import Chunk, Encoder, prefetched
from madgpu.worker.data.shard import Rows, Shard
from madgpu.worker.keras import predictions, state
from madgpu.worker.keras.network import Network, network_for


class Learner:
    network: Network
    encoding: Encoding
    _encoder: Encoder

    def __init__(self, buffers: Buffers, shards: Mapping[str, Shard]) -> None:
        self._buffers = buffers
        self._shards = shards
        self._remembered = bytearray()
        self._predictions: Iterator[bytes] | None = None

    def _prepare(self, recipe: Header | None, last_piece: bytes) -> None:
        data = self._buffers.incoming(last_piece)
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
            self.network, self.encoding, self._encoder = network, encoding, encoder
        if data:
            self.network.load(data)

    def _state(self, send: requests.Send, piece: int = PIECE_BYTES) -> Piece:
        if send == "nothing":
            return Piece(0, b"")
        variables = self.network.variables if send == "all" else self.network.weights
        return self._buffers.outgoing(state.read(variables), piece)

    def build(self, request: requests.Build) -> replies.Built:
        self._prepare(request.recipe, request.payload)
        network = self.network
        if request.rehearse:
            no_rows = np.empty((0, self.encoding.row_width(labelled=True)), np.float32)
            weights = np.ones(1, np.float32) if request.rehearse == "weighted" else None
            network.steps.rehearse(self._encoder.chunk(no_rows, weights))
        sent = self._state(request.send)
        layout = state.merge_layout(network.model, network.variables)
        return replies.Built(sent.size, sent.payload, state.size_of(network.weights), layout)

    def _run(
        self,
        shard: Shard,
        step: Callable[[Chunk, int], None],
        batch_size: int,
        class_weights: Rows | None = None,
    ) -> Tally:
        network, encoder = self.network, self._encoder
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

    def _passed(
        self, tally: Tally, seconds: float, sent: Piece, earlier: Tally | None, unseen: int = 0
    ) -> replies.Passed:
        total: Tally = []
        scores = replies.Scores(None, {})
        if earlier is not None:
            # A trial carries its counters from shard to shard, and its model may not stay here.
            total = np.add(tally, earlier or 0).tolist()
            scores = self.score(requests.Score(total, unseen))
        size = state.size_of(self.network.weights)
        return replies.Passed(
            sent.size, sent.payload, tally, seconds, size, total, scores.loss, scores.metrics
        )

    def train(self, request: requests.Train) -> replies.Passed:
        self._prepare(request.recipe, request.payload)
        network, started = self.network, time.monotonic()
        shard, batch_size = self._shards["train"], request.batch_size
        round_seed = [request.seed, request.epoch, request.shard]
        positions = shard.positions
        if request.shuffle:
            positions = np.random.default_rng(round_seed).permutation(positions)
        batches = math.ceil(len(positions) / batch_size)
        if request.even_batches and batches:
            batch_size = math.ceil(len(positions) / batches)
        first, last = (
            batch_size * math.ceil(batches * part / request.parts)
            for part in (request.part, request.part + 1)
        )
        network.reseed(np.random.default_rng([*round_seed, request.part + 1]))
        weights = np.array(request.class_weights, np.float32) if request.class_weights else None
        part = shard.select(positions[first:last])
        tally = self._run(part, network.steps.train, batch_size, weights)
        if not (math.isfinite(tally[0]) and state.all_finite(network.weights)):
            raise MadgpuError(
                f"training diverged in epoch {request.epoch}: the loss or the weights became NaN "
                "or infinite; lower the learning rate, or scale the features with the scale option",
                DIVERGED,
            )
        seconds = time.monotonic() - started
        sent = self._state(request.send, request.piece)
        return self._passed(tally, seconds, sent, request.earlier)

    def evaluate(self, request: requests.Evaluate) -> replies.Passed:
        self._prepare(request.recipe, request.payload)
        network, started = self.network, time.monotonic()
        shard = self._shards[request.dataset]
        tally = self._run(shard, network.steps.test, network.inference_batch)
        seconds = time.monotonic() - started
        return self._passed(tally, seconds, self._state("nothing"), request.earlier, request.unseen)

    def score(self, request: requests.Score) -> replies.Scores:
        """The loss and the metrics, from counters summed over all shards."""
        network = self.network
        total, rows = request.tally[:2]
        network.set_tally(request.tally)
        labels, results = self.encoding.labels, {}
        for label, metrics, names in zip(labels, network.metrics, network.metric_names):
            for metric, name in zip(metrics, names):
                value = np.asarray(keras.ops.convert_to_numpy(metric.result()))
                if type(metric).__name__.endswith("Accuracy") and rows:
                    # The model cannot have been right about a class that it never saw.
                    value = value * rows / (rows + request.unseen)
                results[f"{label.name}_{name}" if len(labels) > 1 else name] = _plain(value)
        return replies.Scores(_plain(total / rows) if rows else None, results)

    def remember(self, request: requests.Remember) -> replies.Done:
        self._prepare(None, request.payload)
        self._remembered = state.read(self.network.variables)
        return replies.Done()

    def recall(self, request: requests.Recall) -> Piece:
        self._prepare(None, request.payload)
        data = self._remembered or state.read(self.network.variables)
        return self._buffers.outgoing(data, request.piece)

    def predict(self, request: requests.Predict) -> replies.Lines:
        if self._predictions is None:
            lines = predictions.lines(
                self.network,
                self._encoder,
                self.encoding.labels,
                self._shards["predict"],
                request.keeps,
            )
            self._predictions = prefetched(predictions.pieces(lines))
        return replies.Lines(next(self._predictions, b""))


def _plain(value: Any) -> Any:
    """A result as JSON can hold it, with no more digits than float32 has."""
    if np.ndim(value):
        return [_plain(each) for each in value]
    return float(str(np.float32(value))) if np.isfinite(value) else None
