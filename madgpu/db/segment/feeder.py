"""Puts batches of rows into memory that their worker shares. The worker takes them apart."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from madgpu.common import limits
from madgpu.common.errors import NOT_SUPPORTED, MadgpuError
from madgpu.db.runtime.direct import DirectDriver
from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.devices.host import workers
from madgpu.devices.placement.cluster import segment_of
from madgpu.devices.placement.routing import destinations
from madgpu.protocol import requests
from madgpu.protocol.row_buffer import RowBuffer, batch_tag, split_rows
from madgpu.protocol.typed import Answer, Request

Guard = Callable[[], AbstractContextManager[None]]


class Feeder:
    def __init__(
        self, session: Session, driver: DirectDriver, stream_json: str, guard: Guard
    ) -> None:
        stream, content = json.loads(stream_json), session.process.content
        own = [worker for worker in stream["workers"] if segment_of(worker) == content]
        if session.greenplum and not own:
            raise MadgpuError(
                f"the query plan sent rows to segment {content}, which has no worker; copy the "
                "rows into a table with CREATE TABLE AS, and use that",
                NOT_SUPPORTED,
            )
        self._session, self._driver, self._guard = session, driver, guard
        self._owner = driver.run(Owner.of(session, stream["secret"]))
        self._marker, self._fields = bytes.fromhex(stream["marker"]), stream["fields"]
        self._tag = batch_tag(self._marker) + b"%d" % own[0] if session.greenplum else b""
        self._workers = own[:1] if session.greenplum else stream["workers"][: limits.WORKERS]
        self._turns = destinations({"among": len(self._workers)})
        self._buffers = {worker: self._buffer_of(worker) for worker in self._workers}

    def _ask(self, worker: int, request: Request[Answer]) -> Answer:
        with blaming(worker):
            address = self._owner.address(worker)
            return self._driver.run(workers.ask(address, request, self._session.pause))

    def _buffer_of(self, worker: int) -> RowBuffer:
        (descriptor,) = self._ask(worker, requests.Stream()).descriptors
        try:
            return RowBuffer(descriptor)
        finally:
            os.close(descriptor)

    def _dealt(self, batch: bytes) -> list[bytes]:
        if len(self._workers) == 1:
            return [batch]
        shares = [[b""] for _ in self._workers]
        for row, turn in zip(split_rows(batch, self._marker, self._fields), self._turns):
            shares[turn] += row
        return list(map(self._marker.join, shares))

    def feed(self, batch: bytes) -> bytes:
        """Gives the batch to the workers, and returns an empty batch to go on with."""
        for worker, share in zip(self._workers, self._dealt(batch.removeprefix(self._tag))):
            buffer = self._buffers[worker]
            if not buffer.add(share):
                with self._guard():
                    self._ask(worker, requests.Drain())
                    if not buffer.add(share):
                        self._ask(worker, requests.Drain(share))
        return self._tag
