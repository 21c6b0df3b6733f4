"""A worker's model. Any request may bring its state, and ask for it back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from madgpu.errors import DIVERGED, MadgpuError
from madgpu.model.encoders.encoding import Encoding
from madgpu.protocol import Header, replies, requests
from madgpu.protocol.replies import Tally
from madgpu.worker.answers import answers_for
from madgpu.worker.buffers import Buffers
from madgpu.worker.data.batches import Batcher, Chunk, prefetched
from madgpu.worker.data.shard import Rows, Shard
from madgpu.worker.keras import state
from madgpu.worker.keras.donors import Donors
from madgpu.worker.keras.network import Network, network_for
from madgpu.worker.keras.predictions import Predictor, pieces
from madgpu.worker.keras.steps import Outcome
from madgpu.worker.metrics.scorer import Scorer


class Learner:
    network: Network
    batcher: Batcher
    _scorer: Scorer
    _predictor: Predictor

    def __init__(self, buffers: Buffers, shards: Mapping[str, Shard]) -> None:
        self._buffers = buffers
        self._shards = shards
        self._remembered = bytearray()
        self._donors = Donors()
        self._predictions: Iterator[bytes] | None = None

    def _prepare(self, recipe: Header | None, last_piece: bytes) -> None:
        data = self._buffers.incoming(last_piece)
        if recipe:
            encoding, architecture = Encoding.from_json(recipe["encoding"]), recipe["architecture"]
            shapes, compiled = encoding.shapes_for(architecture), recipe["compile"]
            network = network_for(
                architecture, shapes, compiled, encoding.labels, recipe["seed"], recipe["restart"]
            )
            if recipe["restart"] and self._donors.give(network.model, architecture):
                network.refresh()
            answers = answers_for(encoding, architecture, compiled, network.output_shapes)
            self.batcher = Batcher(encoding, architecture, network.ids, answers)
            self.network, self._scorer = network, Scorer(compiled, answers)
        if data:
            self.network.load(data)

    def _put_out(self, send: requests.Send, buffer: str = requests.OUTGOING) -> None:
        if send != "nothing":
            variables = self.network.variables if send == "all" else self.network.weights
            state.read_into(self._buffers.create(buffer, state.size_of(variables)), variables)

    def build(self, request: requests.Build) -> replies.Built:
        self._prepare(request.recipe, request.payload)
        network = self.network
        if request.rehearse:
            network.steps.rehearse(self.batcher.empty_chunk(request.rehearse == "weighted"))
        self._put_out(request.send)
        layout = state.merge_layout(network.model, network.variables)
        return replies.Built(
            state.size_of(network.weights), state.size_of(network.variables), layout
        )

    def donate(self, request: requests.Donate) -> replies.Done:
        data = self._buffers.incoming(request.payload)
        self._donors.add(request.architecture, request.shapes, data)
        return replies.Done()

    def _run(
        self,
        shard: Shard,
        step: Callable[[Chunk, int], Outcome],
        batch_size: int,
        class_weights: Rows | None = None,
    ) -> Tally:
        batcher, scorer = self.batcher, self._scorer
        tally = scorer.merge([])
        rows = shard.chunks(batcher.chunk_rows(batch_size))
        for chunk in prefetched(batcher.chunk(each, shard.layout, class_weights) for each in rows):
            tally = scorer.merge([tally, scorer.tally(chunk, *step(chunk, batch_size))])
            if not math.isfinite(tally["loss"]) and step == self.network.steps.train:
                break
        return tally

    def _test(self, chunk: Chunk, batch_size: int) -> Outcome:
        """A row of a class that the model does not have is predicted, but has no loss."""
        steps, known = self.network.steps, chunk.known
        if known.all():
            return steps.test(chunk, batch_size)
        loss = steps.test(chunk.select(known), batch_size).loss if known.any() else 0.0
        return Outcome(loss, steps.predict(chunk.inputs, batch_size))

    def _passed(self, tally: Tally, seconds: float, earlier: list[Tally] | None) -> replies.Passed:
        rows, scores = tally["rows"], replies.Scores(None, {})
        if earlier is not None:
            # A trial carries its tally from shard to shard, and its model may not stay here.
            tally = self._scorer.merge([*earlier, tally])
            scores = self._scorer.scores(tally)
        size = state.size_of(self.network.weights)
        return replies.Passed(rows, tally, seconds, size, scores.loss, scores.metrics)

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
        if not (math.isfinite(tally["loss"]) and state.all_finite(network.weights)):
            raise MadgpuError(
                f"training diverged in epoch {request.epoch}: the loss or the weights became NaN "
                "or infinite; lower the learning rate, or scale the features with the scale option",
                DIVERGED,
            )
        seconds = time.monotonic() - started
        self._put_out(request.send, request.buffer)
        return self._passed(tally, seconds, request.earlier)

    def evaluate(self, request: requests.Evaluate) -> replies.Passed:
        self._prepare(request.recipe, request.payload)
        network, started = self.network, time.monotonic()
        shard = self._shards[request.dataset]
        tally = self._run(shard, self._test, network.inference_batch)
        seconds = time.monotonic() - started
        return self._passed(tally, seconds, request.earlier)

    def score(self, request: requests.Score) -> replies.Scores:
        return self._scorer.scores(self._scorer.merge(request.tallies))

    def remember(self, request: requests.Remember) -> replies.Done:
        self._prepare(None, request.payload)
        self._remembered = state.read(self.network.variables)
        return replies.Done()

    def recall(self, request: requests.Recall) -> replies.Done:
        self._prepare(None, request.payload)
        if self._remembered:
            self._buffers.create(requests.OUTGOING, len(self._remembered))[:] = self._remembered
        else:
            self._put_out("all")
        return replies.Done()

    def predict(self, request: requests.Predict) -> replies.Lines:
        if self._predictions is None:
            self._predictor = Predictor(self.network, self.batcher)
            lines = self._predictor.lines(self._shards["predict"], request.keeps)
            self._predictions = prefetched(pieces(lines))
        return replies.Lines(next(self._predictions, b""))

    def count_unanswered(self, request: requests.CountUnanswered) -> replies.Unanswered:
        return replies.Unanswered(self._predictor.bad_ids, self._predictor.not_finite)
