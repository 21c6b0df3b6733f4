"""Trains and applies a worker's model. A request may replace its state, or ask for it back."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from madgpu.common.errors import DIVERGED, MadgpuError
from madgpu.model.architecture.ensemble import with_member_count
from madgpu.model.encoding import Encoding
from madgpu.protocol import Header, replies, requests
from madgpu.worker.buffers import Buffers
from madgpu.worker.failures import is_out_of_memory
from madgpu.worker.workloads.keras import literals
from madgpu.worker.workloads.keras.data.answers import answers_for
from madgpu.worker.workloads.keras.data.batches import Batcher, Truths
from madgpu.worker.workloads.keras.data.folds import HELD_OUT_BY
from madgpu.worker.workloads.keras.data.shard import Rows, Shard
from madgpu.worker.workloads.keras.framework import member_states, state
from madgpu.worker.workloads.keras.framework.custom_scores import CustomMetric
from madgpu.worker.workloads.keras.framework.initial_weights import SourceModels
from madgpu.worker.workloads.keras.framework.network import Network, network_for
from madgpu.worker.workloads.keras.framework.staging import Stager
from madgpu.worker.workloads.keras.framework.steps import Batches, Steps
from madgpu.worker.workloads.keras.messages.inference import (
    CountUnanswered,
    Embed,
    Embedding,
    Predict,
    Unanswered,
)
from madgpu.worker.workloads.keras.messages.training import (
    Build,
    Built,
    Evaluate,
    PassResult,
    Recall,
    Remember,
    Score,
    Scores,
    Send,
    SetInitialWeights,
    Tally,
    Train,
)
from madgpu.worker.workloads.keras.metrics.evaluator import Evaluator
from madgpu.worker.workloads.keras.predictor import Predictor


def _as_array(class_weights: list[float] | None) -> Rows | None:
    return np.array(class_weights, np.float32) if class_weights else None


class Learner:
    network: Network
    batcher: Batcher
    _evaluator: Evaluator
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
        self._source_models = SourceModels()
        self._embedding: tuple[Steps, literals.Form] | None = None

    @property
    def evaluator(self) -> Evaluator:
        return self._evaluator

    def _prepare(self, recipe: Header | None, last_piece: bytes) -> None:
        data = self._buffers.incoming(last_piece)
        if recipe:
            encoding, architecture = Encoding.from_json(recipe["encoding"]), recipe["architecture"]
            shapes, compiled = encoding.shapes_for(architecture), recipe["compile"]
            self._architecture = architecture
            self._network_for = functools.partial(
                network_for,
                shapes=shapes,
                compiled=compiled,
                labels=encoding.labels,
                seed=recipe["seed"],
                on_gpu=self._on_gpu,
            )
            network = self._network_for(architecture, restart=recipe["restart"])
            answers = answers_for(encoding, architecture, compiled, network.output_shapes)
            self.batcher = Batcher(encoding, architecture, network.ids, answers)
            self.network, self._evaluator = network, Evaluator(compiled, answers, CustomMetric)
        if data:
            self.network.load(data)
        # This comes last, because in a warm start it replaces part of the stored state.
        if recipe and recipe["restart"] and self._source_models.give(network.model, architecture):
            network.refresh()

    def _put_out(self, send: Send, buffer: str = requests.OUTGOING) -> None:
        if send != "nothing":
            variables = self.network.variables if send == "all" else self.network.weights
            state.read_into(self._buffers.create(buffer, state.size_of(variables)), variables)

    def build(self, request: Build) -> Built:
        if request.recipe and request.recipe["restart"]:
            self._remembered = bytearray()
            self._stager.forget()
        self._prepare(request.recipe, request.payload)
        network = self.network
        if request.rehearse:
            network.steps.rehearse(self.batcher.no_examples(request.rehearse == "weighted"))
        self._put_out(request.send)
        layout = state.merge_layout(network.model, network.variables)
        return Built(
            state.size_of(network.weights),
            state.size_of(network.variables),
            layout,
            self._source_models.fresh,
        )

    def set_initial_weights(self, request: SetInitialWeights) -> replies.Done:
        data = self._buffers.incoming(request.payload)
        self._source_models.add(request, data)
        return replies.Done()

    def _pass(
        self,
        network: Network,
        shard: Shard,
        order: NDArray[np.uint32],
        batch_size: int,
        training: bool = False,
        class_weights: Rows | None = None,
    ) -> Tally:
        """Runs the model over the rows, and returns their tally.

        One thread stages the next chunk and another tallies the previous one, so the device never
        waits.
        """
        evaluator = self._evaluator
        steps = network.fold_steps if HELD_OUT_BY in shard.layout.slices else network.steps

        def add(tally: Tally, truths: Truths, every: list[Batches], known: list[Batches]) -> Tally:
            loss, outputs = steps.read(every)
            loss = loss if known is every else steps.read(known).loss
            return evaluator.merge([tally, evaluator.tally(truths, loss, outputs)])

        tally = evaluator.begin()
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

    def _with_room(
        self, work: Callable[[], Tally], undo: Callable[[], None] | None = None
    ) -> Tally:
        """Runs `work`. If it runs out of memory, drops the rows from the device and runs it again.

        `undo` restores the state before the second try.
        """
        try:
            return work()
        except Exception as error:  # Each framework has its own exception class.
            if not (is_out_of_memory(error) and self._stager.give_up()):
                raise
        if undo:
            undo()
        return work()

    def _passed(self, tally: Tally, seconds: float, earlier: list[Tally] | None) -> PassResult:
        rows, scores = tally["rows"], Scores(None, {})
        if earlier is not None:
            # A trial carries its tally from shard to shard, and its model may not stay here.
            tally = self._evaluator.merge([*earlier, tally])
            scores = self._evaluator.scores(tally)
        size = state.size_of(self.network.weights)
        return PassResult(rows, tally, seconds, size, scores.loss, scores.metrics)

    def train(self, request: Train) -> PassResult:
        self._prepare(request.recipe, request.payload)
        network, started = self.network, time.monotonic()
        if members := request.members:
            fewer = with_member_count(self._architecture, members[1] - members[0])
            network = self._network_for(fewer, restart=False)
            member_states.take(self.network, network, members)
        shard, batch_size = self._shards[request.dataset], request.batch_size
        round_seed = [request.seed, request.epoch, request.shard]
        if members:
            # If groups met a row in quick succession, a shared embedding would still remember its
            # label, and the later groups would learn to trust that.
            round_seed.append(members[0])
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
            return self._pass(network, shard, order[first:last], batch_size, True, weights)

        if self._stager.keeps_rows and self._proven != (network, batch_size):
            tally = self._with_room(
                work, undo=functools.partial(network.load, state.read(network.variables))
            )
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
        if members:
            buffer = self._buffers.create(request.buffer, state.size_of(self.network.variables))
            member_states.put_out(self.network, network, members, buffer)
        else:
            self._put_out(request.send, request.buffer)
        return self._passed(tally, seconds, request.earlier)

    def evaluate(self, request: Evaluate) -> PassResult:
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
            lambda: self._pass(network, shard, order, network.inference_batch, False, weights)
        )
        seconds = time.monotonic() - started
        return self._passed(tally, seconds, request.earlier)

    def score(self, request: Score) -> Scores:
        return self._evaluator.scores(self._evaluator.merge(request.tallies))

    def remember(self, request: Remember) -> replies.Done:
        self._prepare(None, request.payload)
        self._remembered = state.read(self.network.variables)
        return replies.Done()

    def recall(self, request: Recall) -> replies.Done:
        self._prepare(None, request.payload)
        if self._remembered:
            self._buffers.create(requests.OUTGOING, len(self._remembered))[:] = self._remembered
        else:
            self._put_out("all")
        return replies.Done()

    def embed(self, request: Embed) -> Embedding:
        steps, size = self.network.embedding(request.layer)
        self._embedding = steps, literals.Embeddings(size, request.as_vector)
        return Embedding(size)

    def predictions(self, request: Predict) -> Iterator[bytes]:
        steps, form = self._embedding or (
            self.network.steps,
            literals.Predictions(self.batcher.answers),
        )
        batch = self.network.inference_batch
        self._predictor = Predictor(lambda inputs: steps.predict(inputs, batch), self.batcher)
        return literals.lines(self._predictor, form, self._shards["predict"], request.keeps)

    def count_unanswered(self, request: CountUnanswered) -> Unanswered:
        return Unanswered(self._predictor.bad_ids, self._predictor.not_finite)
