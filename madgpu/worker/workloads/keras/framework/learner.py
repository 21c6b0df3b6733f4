"""A worker's model. Any request may bring its state, and ask for it back."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from madgpu.errors import DIVERGED, MadgpuError
from madgpu.model.encoders.encoding import Encoding
from madgpu.protocol import Header, replies, requests
from madgpu.protocol.replies import Tally
from madgpu.worker import literals
from madgpu.worker.answers import answers_for
from madgpu.worker.buffers import Buffers
from madgpu.worker.data.batches import Batcher, Truths, prefetched
from madgpu.worker.data.shard import Rows, Shard
from madgpu.worker.failures import is_out_of_memory
from madgpu.worker.keras import state
from madgpu.worker.keras.donors import Donors
from madgpu.worker.keras.network import Network, network_for
from madgpu.worker.keras.staging import Stager
from madgpu.worker.keras.steps import Batches, Steps
from madgpu.worker.metrics.scorer import Scorer
from madgpu.worker.predictor import Predictor


def _as_array(class_weights: list[float] | None) -> Rows | None:
    return np.array(class_weights, np.float32) if class_weights else None


class Learner:
    network: Network
    batcher: Batcher
    _scorer: Scorer
    _predictor: Predictor

    def __init__(
        self, buffers: Buffers, shards: Mapping[str, Shard], stager: Stager, on_gpu: bool
    ) -> None:
        self._stager, self._on_gpu = stager, on_gpu
        # The network and batch size that last trained without running out of memory.
        self._proven: tuple[Network, int] | None = None
        self._buffers = buffers
        self._shards = shards
        self._remembered = bytearray()
        self._donors = Donors()
        self._predictions: Iterator[bytes] | None = None
        self._embedding: tuple[Steps, literals.Form] | None = None
        self._pieces, self._finished = 0, False

    @property
    def scorer(self) -> Scorer:
        return self._scorer

    def _prepare(self, recipe: Header | None, last_piece: bytes) -> None:
        data = self._buffers.incoming(last_piece)
        if recipe:
            encoding, architecture = Encoding.from_json(recipe["encoding"]), recipe["architecture"]
            shapes, compiled = encoding.shapes_for(architecture), recipe["compile"]
            network = network_for(
                architecture,
                shapes,
                compiled,
                encoding.labels,
                recipe["seed"],
                recipe["restart"],
                self._on_gpu,
            )
            answers = answers_for(encoding, architecture, compiled, network.output_shapes)
            self.batcher = Batcher(encoding, architecture, network.ids, answers)
            self.network, self._scorer = network, Scorer(compiled, answers)
        if data:
            self.network.load(data)
        # This comes last, because in a warm start it replaces part of the stored state.
        if recipe and recipe["restart"] and self._donors.give(network.model, architecture):
            network.refresh()

    def _put_out(self, send: requests.Send, buffer: str = requests.OUTGOING) -> None:
        if send != "nothing":
            variables = self.network.variables if send == "all" else self.network.weights
            state.read_into(self._buffers.create(buffer, state.size_of(variables)), variables)

    def build(self, request: requests.Build) -> replies.Built:
        self._prepare(request.recipe, request.payload)
        network = self.network
        if request.rehearse:
            network.steps.rehearse(self.batcher.no_examples(request.rehearse == "weighted"))
        self._put_out(request.send)
        layout = state.merge_layout(network.model, network.variables)
        return replies.Built(
            state.size_of(network.weights),
            state.size_of(network.variables),
            layout,
            self._donors.fresh,
        )

    def donate(self, request: requests.Donate) -> replies.Done:
        data = self._buffers.incoming(request.payload)
        self._donors.add(request, data)
        return replies.Done()

    def _pass(
        self,
        shard: Shard,
        order: NDArray[np.uint32],
        batch_size: int,
        training: bool = False,
        class_weights: Rows | None = None,
    ) -> Tally:
        """One thread stages the next rows and one tallies the last, so the device never waits."""
        steps, scorer = self.network.steps, self._scorer

        def add(tally: Tally, truths: Truths, every: list[Batches], known: list[Batches]) -> Tally:
            loss, outputs = steps.read(every)
            loss = loss if known is every else steps.read(known).loss
            return scorer.merge([tally, scorer.tally(truths, loss, outputs)])

        tally = scorer.begin()
        adding: Future[Tally] | None = None
        feed = self._stager.feed(shard, order, batch_size, self.batcher, steps, class_weights)
        with ThreadPoolExecutor(1) as thread:
            for examples, rows, truths in feed:
                every = known = steps.run(examples, rows, batch_size, training)
                if not truths.known.all():
                    # A row of a class that the model does not have is predicted, but has no loss.
                    known = steps.run(examples, rows[truths.known], batch_size, False)
                tally = adding.result() if adding else tally
                if training and not math.isfinite(tally["loss"]):
                    break
                adding = thread.submit(add, tally, truths, every, known)
        return adding.result() if adding else tally

    def _with_room(self, work: Callable[[], Tally], undo: bytearray | None = None) -> Tally:
        """Rows that were kept on the device make way if the model needs their memory."""
        try:
            return work()
        except Exception as error:  # Each framework has its own class.
            if not (is_out_of_memory(error) and self._stager.give_up()):
                raise
        if undo:
            self.network.load(undo)
        return work()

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
        order = np.arange(len(shard.positions), dtype=np.uint32)
        if request.shuffle:
            np.random.default_rng(round_seed).shuffle(order)
        batches = math.ceil(len(order) / batch_size)
        if request.even_batches and batches:
            batch_size = math.ceil(len(order) / batches)
        first, last = (
            batch_size * math.ceil(batches * part / request.parts)
            for part in (request.part, request.part + 1)
        )
        weights = _as_array(request.class_weights)
        if request.learning_rate is not None:
            network.set_learning_rate(request.learning_rate)

        def work() -> Tally:
            network.reseed(np.random.default_rng([*round_seed, request.part + 1]))
            return self._pass(shard, order[first:last], batch_size, True, weights)

        if self._stager.keeps_rows and self._proven != (network, batch_size):
            tally = self._with_room(work, undo=state.read(network.variables))
            self._proven = network, batch_size
        else:
            tally = work()
        if not (math.isfinite(tally["loss"]) and network.steps.weights_are_finite()):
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
        if request.shuffled:
            shard = shard.shuffling(request.shuffled, request.seed)
        order, weights = (
            np.arange(len(shard.positions), dtype=np.uint32),
            _as_array(request.class_weights),
        )
        tally = self._with_room(
            lambda: self._pass(shard, order, network.inference_batch, False, weights)
        )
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

    def embed(self, request: requests.Embed) -> replies.Embedding:
        steps, size = self.network.embedding(request.layer)
        self._embedding = steps, literals.Embeddings(size, request.as_vector)
        return replies.Embedding(size)

    def predict(self, request: requests.Predict) -> replies.Lines:
        if self._predictions is None:
            steps, form = self._embedding or (
                self.network.steps,
                literals.Predictions(self.batcher.answers),
            )
            batch = self.network.inference_batch
            self._predictor = Predictor(lambda inputs: steps.predict(inputs, batch), self.batcher)
            lines = literals.lines(self._predictor, form, self._shards["predict"], request.keeps)
            self._predictions = prefetched(literals.pieces(lines))
        piece = next(self._predictions, b"")
        self._pieces, self._finished = self._pieces + 1, not piece
        return replies.Lines(piece)

    def count_unanswered(self, request: requests.CountUnanswered) -> replies.Unanswered:
        if self._predictions is None:
            return replies.Unanswered({}, 0, 0, False)
        bad_ids, not_finite = self._predictor.bad_ids, self._predictor.not_finite
        return replies.Unanswered(bad_ids, not_finite, self._pieces, self._finished)
