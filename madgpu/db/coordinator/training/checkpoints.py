"""Checkpoints, from which a background job resumes after a failure or after yielding its GPUs."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import TypeVar

from madgpu.common.errors import MadgpuError
from madgpu.common.version import VERSION
from madgpu.db.coordinator.jobs.checkpoint_files import CheckpointFiles
from madgpu.db.coordinator.jobs.roles import Submission
from madgpu.db.coordinator.jobs.server_files import path_of
from madgpu.db.coordinator.jobs.worker_group import WorkerGroup
from madgpu.db.runtime.process import database_id, role_id
from madgpu.db.runtime.session import Session
from madgpu.model.description import Json
from madgpu.scorer.model_cache import name_for

# The gap after a checkpoint is this many times its duration, so that checkpoints take about 2% of
# the time.
_SPACING = 50
_SHORTEST_SECONDS, _AFTER_FAILURE_SECONDS = 1, 60
# Another database's checkpoints are removed at this age, since it may have lost its runner.
_ABANDONED_SECONDS = 30 * 86_400
_DIRECTORY, _PREPARATION = "checkpoints", "preparation"

# A part of a checkpoint is a function that fetches a model's state from the workers.
Part = Callable[[], AsyncIterator[bytes]]
Snapshot = Callable[[], tuple[Json, Mapping[str, Part]]]
Prepared = TypeVar("Prepared")
Result = TypeVar("Result")

# A statement may make the same call several times, so the calls are numbered. Each attempt has a
# new connection, and so counts from the start again.
_calls: Counter[str] = Counter()


class _Yielded(Exception):
    pass


class Checkpoints:
    """The checkpoints of one call. Only a call in a background job writes any."""

    def __init__(self, session: Session, *call: object) -> None:
        """`call` identifies the call. A later attempt resumes only if it gives the same values."""
        self._session = session
        self._files: CheckpointFiles | None = None
        self._due = 0.0
        # The contents of the checkpoint to resume from, or None if there is none.
        self.progress: Json | None = None
        self.preparation: Json | None = None
        if submission := Submission.this():
            name = name_for(VERSION, role_id(), submission.submitted_at, *call)
            _calls[name] += 1
            own = f"{database_id()}-{submission.id}-{name}-{_calls[name]}"
            try:
                self._files = CheckpointFiles(os.path.join(path_of(session, _DIRECTORY), own))
            except MadgpuError as error:
                session.warning(f"this job cannot checkpoint: {error}")
        self._open()

    @property
    def are_kept(self) -> bool:
        return self._files is not None

    @property
    def is_due(self) -> bool:
        return self.are_kept and time.monotonic() >= self._due

    def _open(self) -> None:
        self.progress = self.preparation = None
        try:
            if self._files and (progress := self._files.open()):
                (name,) = (each for each in self._files.parts if each.startswith(_PREPARATION))
                self.preparation = json.loads(b"".join(self._files.read(name)))
                self.progress = progress
        except (OSError, ValueError) as error:
            self.discard(f"its checkpoint is damaged ({error})")

    def discard(self, cause: str) -> None:
        self._session.warning(f"this job starts afresh, because {cause}")
        self.progress = self.preparation = None
        if self._files:
            self._files.clear()

    def move_on(self) -> None:
        """Forgets the first pass's checkpoint, which is of no use to the second pass."""
        self.progress = self.preparation = None

    async def state(self, name: str) -> AsyncIterator[bytes]:
        assert self._files
        for piece in self._files.read(name):
            yield piece

    async def run(
        self,
        group: WorkerGroup,
        prepared: Prepared,
        prepare: Callable[[], Awaitable[Prepared]],
        train: Callable[[Prepared], Awaitable[Result]],
    ) -> Result:
        """Runs `train`. After yielding its GPUs, the job is prepared and placed again, as a new
        attempt would be.
        """
        group.job.update(yields=self.are_kept)
        while True:
            with contextlib.suppress(_Yielded):
                return await train(prepared)
            if eviction := group.job.eviction():
                self._session.notice(f"this job moves, because {eviction}")
            else:
                self._session.notice(
                    "this job yields its GPUs to a job that is ahead in the queue, and will resume"
                )
            await group.give_way()
            self._open()
            prepared = await prepare()

    async def between_rounds(
        self, group: WorkerGroup, preparation: Json, snapshot: Snapshot | None, yields: bool
    ) -> None:
        """Saves a checkpoint if one is due, and then yields the GPUs if `yields` is set.

        `snapshot` is None if nothing has changed. A part is not fetched again if the last
        checkpoint has a part of the same name.
        """
        if self._files and snapshot and (yields or self.is_due):
            saved = await self._save(self._files, preparation, snapshot)
            # A job that cannot save a checkpoint does not yield, because it would lose its work.
            # An evicted one has no choice.
            group.job.update(yields=saved)
            yields = yields if saved else bool(group.job.eviction())
        if yields:
            raise _Yielded

    async def _save(self, files: CheckpointFiles, preparation: Json, snapshot: Snapshot) -> bool:
        async def described() -> AsyncIterator[bytes]:
            yield json.dumps(preparation).encode()

        started = time.monotonic()
        progress, states = snapshot()
        # The name includes the preparation's keys, which differ between the first and second pass.
        parts = {f"{_PREPARATION} {name_for(*sorted(preparation))}": described, **states}
        try:
            for name, part in parts.items():
                if name not in files.parts:
                    await files.add(name, part())
            files.commit(progress, parts)
        except OSError as error:
            files.tidy()
            self._session.warning(
                f"cannot write a checkpoint ({error}), so a fault would lose the work since the "
                f"last one; make room in {self._session.installation.cache_dir} on the coordinator"
            )
            self._due = time.monotonic() + _AFTER_FAILURE_SECONDS
            return False
        seconds = time.monotonic() - started
        self._session.debug(f"seconds for a checkpoint: {seconds:.4f}")
        self._due = time.monotonic() + max(_SHORTEST_SECONDS, _SPACING * seconds)
        return True


def sweep(session: Session, unfinished: Collection[int]) -> None:
    """Removes this database's checkpoints, except those of the `unfinished` submissions.

    It also removes other databases' checkpoints that look abandoned.
    """
    with contextlib.suppress(FileNotFoundError):
        for entry in list(os.scandir(path_of(session, _DIRECTORY))):
            database, submission = map(int, entry.name.split("-")[:2])
            if database == database_id():
                is_needed = submission in unfinished
            else:
                is_needed = time.time() - entry.stat().st_mtime < _ABANDONED_SECONDS
            if not is_needed:
                shutil.rmtree(entry.path, ignore_errors=True)
