"""The streams of rows into a worker and out of it. The workload gives their bytes a meaning."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from madgpu.common.errors import MadgpuError
from madgpu.protocol import PIECE_BYTES, replies, requests
from madgpu.protocol.row_buffer import RowBuffer
from madgpu.worker.prefetching import prefetched
from madgpu.worker.spill_file import Cache

# While the main thread computes, the consumer gets little of the interpreter, and batches pile up.
_BACKLOG_BYTES = 64 * 2**20
# This is few enough that the database stores one piece while the worker makes the next.
_ROWS_PER_PIECE = 32_768

# It takes a batch of whole rows: see `protocol/row_buffer.py`.
Consumer = Callable[[bytes], None]


class _Scan:
    def __init__(self, cache: Cache, consume: Consumer) -> None:
        self.consume = consume
        self.file = cache.in_memory()
        self.file.truncate(RowBuffer.FILE_SIZE)
        self.buffer = RowBuffer(self.file.fileno())
        self.thread = ThreadPoolExecutor(1)
        # Each batch that has not been consumed yet, with its size.
        self.backlog: deque[tuple[Future[None], int]] = deque()

    def wait(self, allowed_bytes: int) -> None:
        backlog = self.backlog
        while backlog and (backlog[0][0].done() or sum(n for _, n in backlog) > allowed_bytes):
            backlog[0][0].result()
            backlog.popleft()


class RowInput:
    """Hands the batches of one scan at a time to a consumer, in order, in a thread of its own."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._current: _Scan | None = None
        # A consumer that takes long over one batch should look at this, and give up.
        self.is_stopped = False

    @property
    def _scan(self) -> _Scan:
        if self._current is None:
            raise MadgpuError("the worker was sent rows, but no scan is open")
        return self._current

    def open(self, consume: Consumer) -> None:
        self.stop()
        self._current, self.is_stopped = _Scan(self._cache, consume), False

    def stream(self, request: requests.Stream) -> replies.RowChannel:
        return replies.RowChannel([self._scan.file.fileno()])

    def drain(self, more: bytes = b"") -> None:
        """The scan goes on while these rows are consumed, so a later call raises their error."""
        scan = self._scan
        batch = scan.buffer.take() + more
        scan.wait(min(_BACKLOG_BYTES, self._cache.room // 16))
        scan.backlog.append((scan.thread.submit(scan.consume, batch), len(batch)))

    def finish(self) -> None:
        """Ends the scan, once the consumer has had every row."""
        self.drain()
        self._scan.wait(-1)
        self.stop()

    def stop(self) -> None:
        scan, self._current, self.is_stopped = self._current, None, True
        if scan:
            scan.thread.shutdown(cancel_futures=True)
            scan.file.close()


class RowOutput:
    """A job's result rows, which the database fetches a piece at a time."""

    def __init__(self) -> None:
        self._pieces: Iterator[bytes] | None = None
        self._fetched, self._finished = 0, False

    def open(self, literals: Iterable[bytes]) -> None:
        """Each is a literal of the result's row type in UTF-8. They are made as they are needed."""
        self._pieces, self._fetched, self._finished = prefetched(pieces(literals)), 0, False

    def fetch(self, request: requests.FetchRows) -> replies.Lines:
        if self._pieces is None:
            raise MadgpuError("the worker was asked for result rows, but it has none")
        piece = next(self._pieces, b"")
        self._fetched, self._finished = self._fetched + 1, not piece
        return replies.Lines(piece)

    def count_fetched(self, request: requests.CountFetched) -> replies.Fetched:
        return replies.Fetched(self._fetched, self._finished)


def pieces(literals: Iterable[bytes]) -> Iterator[bytes]:
    """Joins literals into pieces of a bounded size. A larger literal is a piece by itself."""
    piece: list[bytes] = []
    size = 0
    for literal in literals:
        if piece and (size + len(literal) > PIECE_BYTES or len(piece) == _ROWS_PER_PIECE):
            yield b"\0".join(piece)
            piece, size = [], 0
        piece.append(literal)
        size += len(literal) + 1
    if piece:
        yield b"\0".join(piece)
