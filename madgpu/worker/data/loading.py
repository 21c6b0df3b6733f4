"""Takes rows in from the database process, checks them and turns them into shards."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from madgpu import protocol
from madgpu.errors import BAD_DATA, LIMIT_EXCEEDED, MadgpuError
from madgpu.model import limits
from madgpu.model.encoders.encoding import Encoding, Field
from madgpu.protocol import Header, Message
from madgpu.worker.data.shard import Rows, Shard
from madgpu.worker.data.spill_file import Cache, Spool
from madgpu.worker.job import Job

# Larger arrays, and those of several axes, are images or signals. Scaling their elements apart
# would blow up the ones that hardly vary, so they share one mean and deviation.
_LARGEST_SCALED_BY_ELEMENT = 256


class Intake:
    """One scan. `purpose` is train, evaluate or predict."""

    def __init__(self, cache: Cache, header: Header) -> None:
        self.name: str = header["dataset"]
        self.purpose: str = header["purpose"]
        self.skip_incomplete: bool = header["skip"]
        self.encoding = Encoding.from_json(header["encoding"])
        self.labelled = self.purpose != "predict"
        self.width = self.encoding.row_width(self.labelled)
        if self.width > limits.ROW_VALUES:
            raise MadgpuError(f"a row may have {limits.ROW_VALUES} values", LIMIT_EXCEEDED)
        self.slices = self.encoding.row_slices(self.labelled)
        self.spool = Spool(cache)
        self.text = None if self.labelled else Spool(cache)
        self.counts = {"received": 0, "incomplete": 0, "unseen": 0}
        self.fingerprints = bytearray()
        self._multipliers = np.random.default_rng(0).integers(2**64, size=self.width, dtype="u8")
        self._text_start = protocol.COUNTERS_BYTES + 4 * self.width * protocol.rows_per_buffer(
            self.width
        )
        self.buffer_file = cache.in_memory()
        self.buffer_file.truncate(self._text_start + protocol.TEXT_BYTES)
        self._buffer = mmap.mmap(self.buffer_file.fileno(), 0)

    def drain(self, more_text: bytes) -> None:
        counters = np.frombuffer(self._buffer, np.int64, 2)
        count, text_size = counters.tolist()
        rows: Rows = np.frombuffer(
            self._buffer, np.float32, count * self.width, protocol.COUNTERS_BYTES
        ).reshape(count, self.width)
        self.counts["received"] += count
        if self.counts["received"] >= 2**32:
            raise MadgpuError("a worker can take 4 billion rows; use more", LIMIT_EXCEEDED)
        rows = self._usable(rows)
        if self.text:
            self.text.append(self._buffer[self._text_start : self._text_start + text_size])
            self.text.append(more_text)
        if self.purpose == "train":
            self.fingerprints += np.einsum("ij,j", rows.view(np.uint32), self._multipliers).data
        self.spool.append(rows.reshape(-1).view(np.uint8).data)
        counters[:] = 0

    def _usable(self, rows: Rows) -> Rows:
        complete = np.isfinite(rows).all(axis=1)
        self.counts["incomplete"] += len(rows) - int(complete.sum())
        if not self.labelled:
            return rows
        if not self.skip_incomplete and not complete.all():
            raise MadgpuError("a row has a NULL, NaN or infinite value", BAD_DATA)
        usable = complete.copy()
        for label in self.encoding.labels:
            if label.values is not None:
                usable &= rows[:, self.slices[label.name].start] != protocol.UNSEEN_CODE
        self.counts["unseen"] += int(complete.sum() - usable.sum())
        return rows if usable.all() else rows[usable]


def open(job: Job, request: Message) -> Message:
    job.intake = Intake(job.cache, request.header)
    return Message({})


def stream(job: Job, request: Message) -> Message:
    """What the transition function needs to write rows into the shared buffer."""
    intake = job.intake
    fields = intake.encoding.row_fields(intake.labelled)
    header = {
        "width": intake.width,
        "vocabularies": [field.values for field in fields if field.values is not None],
        "has_text": not intake.labelled,
    }
    return Message(header, descriptors=[intake.buffer_file.fileno()])


def drain(job: Job, request: Message) -> Message:
    job.intake.drain(request.payload)
    return Message({})


def seal(job: Job, request: Message) -> Message:
    """Ends the scan, and describes the training rows."""
    intake, header = job.intake, request.header
    del job.intake
    intake.drain(b"")
    intake.buffer_file.close()
    shard = Shard.over(intake.spool, intake.width, intake.text)
    reply: Header = {**intake.counts, "held_out": 0, "spilled": intake.spool.spilled}
    if intake.purpose == "train":
        if header["shuffle"]:
            # Rows arrive in no fixed order. Ordered by their content, a seed gives one result.
            order = np.argsort(np.frombuffer(intake.fingerprints, np.uint64))
            intake.fingerprints.clear()
            shard.positions[:] = order
            del order
        if header["validation_split"]:
            shard, job.shards["validation"] = _split(shard, header)
            reply["held_out"] = len(job.shards["validation"].positions)
        reply.update(_describe(shard, intake, header["measure"]))
    job.shards[intake.name] = shard
    return Message({**reply, "rows": len(shard.positions)})


def _split(shard: Shard, header: Header) -> tuple[Shard, Shard]:
    count = len(shard.positions)
    held_out = min(max(1, round(count * header["validation_split"])), max(0, count - 1))
    chosen = np.random.default_rng(header["seed"]).permutation(count) < held_out
    return shard.select(shard.positions[~chosen]), shard.select(shard.positions[chosen])


def _describe(shard: Shard, intake: Intake, names: list[str]) -> Header:
    """The named columns' class counts, or their mean and variance."""
    fields = [field for field in intake.encoding.row_fields(True) if field.name in names]
    if not fields or not len(shard.positions):
        return {"columns": {}}
    counts = {f.name: np.zeros(len(f.values), np.int64) for f in fields if f.values is not None}
    # Sums are taken around the first row, so that a large mean does not swallow the variance.
    origin = shard.take(shard.positions[:1])[0].astype(np.float64)
    total, squares = np.zeros(intake.width), np.zeros(intake.width)
    for rows in shard.select(np.sort(shard.positions)).chunks(max(1, 2**17 // intake.width)):
        for name, tally in counts.items():
            codes = rows[:, intake.slices[name].start].astype(np.int64)
            tally += np.bincount(codes, minlength=len(tally))
        centred = rows - origin
        total += centred.sum(axis=0)
        squares += np.einsum("ij,ij->j", centred, centred)
    shift = total / len(shard.positions)
    mean, variance = origin + shift, np.maximum(squares / len(shard.positions) - shift**2, 0)
    columns: Header = {name: {"counts": tally.tolist()} for name, tally in counts.items()}
    for field in fields:
        if field.values is None:
            where = intake.slices[field.name]
            columns[field.name] = _moments(field, mean[where], variance[where])
    return {"columns": columns}


def _moments(field: Field, mean: NDArray[Any], variance: NDArray[Any]) -> Header:
    if len(field.shape or []) > 1 or field.size > _LARGEST_SCALED_BY_ELEMENT:
        return {"mean": [mean.mean()], "variance": [variance.mean() + mean.var()]}
    return {"mean": mean.tolist(), "variance": variance.tolist()}


def lend(job: Job, request: Message) -> Message:
    """Hands a shard to another worker on this host, which then reads the same pages."""
    shard = job.shards[request.header["dataset"]]
    header = {"width": shard.rows.shape[1], "spilled": shard.spool.spilled}
    return Message(header, shard.positions.tobytes(), [shard.spool.file.fileno()])


def adopt(job: Job, request: Message) -> Message:
    header = request.header
    spool = Spool(job.cache, job.cache.adopt(request.descriptors[0]), header["spilled"])
    positions = np.frombuffer(request.payload, np.uint32)
    job.shards[header["dataset"]] = Shard.over(spool, header["width"]).select(positions)
    return Message({})
