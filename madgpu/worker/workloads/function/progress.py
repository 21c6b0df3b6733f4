"""What the thread that runs the function shares with the threads that answer the database."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable

from madgpu.common.errors import MadgpuError
from madgpu.protocol import PIECE_BYTES
from madgpu.worker.workloads.function.messages import FETCHED_BYTES, Activity
from madgpu.worker.workloads.function.row_store import Group

# The function waits while this much of its results has not been stored.
_BACKLOG_BYTES = 4 * PIECE_BYTES
# It also waits while this many of its notices have not been sent.
_BACKLOG_NOTICES = 1000
_NOTICE_CHARACTERS = 4000


class Progress:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[Group] = deque()
        self._is_running = False
        self._done = 0
        self._results: deque[bytes] = deque()
        self._result_bytes = self._fetched = 0
        self._notices: list[str] = []
        self._skipped: list[str] = []
        self._failure: MadgpuError | None = None

    def enqueue(self, groups: Iterable[Group]) -> None:
        with self._changed:
            self._queue.extend(groups)
            self._changed.notify_all()

    def dequeue(self, most: int) -> list[Group]:
        """Takes groups that have not started, so that another worker can run them."""
        with self._changed:
            return [self._queue.popleft() for _ in range(min(most, len(self._queue)))]

    def next_group(self) -> Group:
        """Counts the last group as done, and waits for the next. After a failure none comes."""
        with self._changed:
            self._done, self._is_running = self._done + self._is_running, False
            if not self._queue:
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue and not self._failure)
            self._is_running = True
            return self._queue.popleft()

    def add_results(self, piece: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._result_bytes < _BACKLOG_BYTES)
            self._results.append(piece)
            self._result_bytes += len(piece)
            if self._result_bytes >= FETCHED_BYTES:
                self._changed.notify_all()

    def take_results(self) -> bytes:
        with self._changed:
            taken, size = [], 0
            while self._results and size < PIECE_BYTES // 2:
                taken.append(self._results.popleft())
                size += len(taken[-1])
            self._result_bytes, self._fetched = self._result_bytes - size, self._fetched + 1
            self._changed.notify_all()
        return b"".join(taken)

    def notice(self, text: object) -> None:
        shortened = str(text)[:_NOTICE_CHARACTERS]
        with self._changed:
            self._changed.wait_for(lambda: len(self._notices) < _BACKLOG_NOTICES)
            self._notices.append(shortened)

    def skip(self, reason: str) -> None:
        with self._changed:
            self._skipped.append(reason)

    def fail(self, error: MadgpuError) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _is_busy(self) -> bool:
        return self._is_running or bool(self._queue)

    def report(self, seconds: float) -> Activity:
        with self._changed:
            self._changed.wait_for(
                lambda: self._failure or self._result_bytes >= FETCHED_BYTES or not self._is_busy(),
                seconds,
            )
            # The notices that came before a failure may explain it, so they are sent first.
            if self._failure and not self._notices:
                raise self._failure
            notices, skipped, self._notices, self._skipped = self._notices, self._skipped, [], []
            self._changed.notify_all()
            return Activity(
                self._is_busy() or bool(self._failure),
                len(self._queue),
                self._done,
                self._result_bytes,
                self._fetched,
                notices,
                skipped,
            )
