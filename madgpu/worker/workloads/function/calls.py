"""Calls the function for one group after another, and queues its results."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from typing import NoReturn

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.worker import failures
from madgpu.worker.spill_file import Cache, SpillFile
from madgpu.worker.workloads.function import column_types, results
from madgpu.worker.workloads.function.batches import Batches
from madgpu.worker.workloads.function.body import Body
from madgpu.worker.workloads.function.fields import Extent, Field, fields_from
from madgpu.worker.workloads.function.literals import row_literals
from madgpu.worker.workloads.function.messages import RunFunction
from madgpu.worker.workloads.function.progress import Progress
from madgpu.worker.workloads.function.row_store import Group, RowStore
from madgpu.worker.workloads.function.task import Task

# Beyond this size, the results of a group that may yet be skipped wait on disk.
_HELD_BYTES = 32 * 2**20


class _Raised(Exception):
    """The function raised an exception. The message follows the function's name in a sentence."""


class Calls:
    def __init__(
        self, body: Body, task: Task, store: RowStore, progress: Progress, request: RunFunction
    ) -> None:
        self._body, self._task, self._store, self._progress = body, task, store, progress
        self._request, self._pid = request, os.getpid()
        self._results = fields_from(request.results)
        self._extents = [Extent(*each) for each in request.extents]
        for field, extent in zip(store.columns, self._extents):
            column_types.require_one_rank(field, extent)
        self._arguments = {}
        for field, record in request.arguments:
            values = column_types.python_values(bytes.fromhex(record), [Field(*field)])
            self._arguments.update(values)

    def run(self, cache_dir: str) -> NoReturn:
        """It never returns, so a worker that has run a user's code is never used again."""
        while True:
            group = self._progress.next_group()
            try:
                self._run_group(group, cache_dir)
            except results.WrongResult as wrong:
                self._progress.fail(MadgpuError(f"{self._subject()} {wrong}", wrong.sqlstate))
            except _Raised as raised:
                message = f"{self._subject()} {raised}"
                # After a CUDA error the worker cannot use its GPU, so no later group would succeed.
                has_lost_gpu = failures.log_cuda_error(raised) and self._task.device == "cuda"
                if self._request.skips_errors and not has_lost_gpu:
                    self._progress.skip(message)
                else:
                    self._progress.fail(MadgpuError(message, errors.FUNCTION_FAILED))
            except Exception as error:
                self._progress.fail(failures.explain(error))

    def _subject(self) -> str:
        subject, task = f"function {quote(self._body.name)}", self._task
        if task.group:
            shared = ", ".join(f"{name} = {value!s:.60}" for name, value in task.group.items())
            return f"for the group {shared}, {subject}"
        return f"on rank {task.rank}, {subject}" if self._request.rendezvous else subject

    def _run_group(self, group: Group, cache_dir: str) -> None:
        self._task.group = column_types.python_values(group.key, self._store.keys)
        pieces = self._literals(group)
        for piece in _all_or_none(pieces, cache_dir) if self._request.skips_errors else pieces:
            self._progress.add_results(piece)

    def _literals(self, group: Group) -> Iterator[bytes]:
        for result in self._yielded(group):
            yield from row_literals(results.as_table(result, self._results), self._results)

    def _yielded(self, group: Group) -> Iterator[object]:
        first, *others = self._body.parameters
        batches = Batches(self._store, group, self._extents, self._request.batch_rows)
        # A call that changes a list must not change what the next group gets.
        arguments = {first: batches, **{n: copy.deepcopy(self._arguments[n]) for n in others}}
        try:
            for result in results.each_result(self._body.call(self._task, arguments)):
                if result is not None:
                    yield result
        except GeneratorExit:
            raise
        except BaseException as error:
            self._end_if_forked(error)
            raise _Raised(f"raised {self._body.explain(error)}") from None
        self._end_if_forked(SystemExit(0))

    def _end_if_forked(self, error: BaseException) -> None:
        """A child that the function has forked must not go on as if it were the worker."""
        if os.getpid() != self._pid:
            code = (error.code or 0) if isinstance(error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else 1)


def _all_or_none(pieces: Iterator[bytes], cache_dir: str) -> Iterator[bytes]:
    """Yields the pieces only once the last one has been made."""
    cache, sizes = Cache(cache_dir, _HELD_BYTES), []
    try:
        held = SpillFile(cache)
        for piece in pieces:
            held.append(piece)
            sizes.append(len(piece))
        held.file.seek(0)
        yield from map(held.file.read, sizes)
    finally:
        cache.close()
