"""A background job's checkpoint, from which it goes on after a fault or after yielding its GPUs."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import TypeVar

import madgpu
from madgpu.db.coordinator.roles import Submission
from madgpu.db.coordinator.server_files import path_of
from madgpu.db.coordinator.worker_group import WorkerGroup
from madgpu.db.runtime.process import database_id, role_id
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.host.checkpoint_files import CheckpointFiles
from madgpu.host.model_cache import name_for
from madgpu.model.description import Json

# The next checkpoint waits this many times as long as the last one took.
_SPACING = 50
_SHORTEST_SECONDS, _AFTER_FAILURE_SECONDS = 1, 60
# Those of a database that has lost its runner.
_ABANDONED_SECONDS = 30 * 86_400
_DIRECTORY, _PREPARATION = "checkpoints", "preparation"

# Fetches a model's state from the workers.
Part = Callable[[], AsyncIterator[bytes]]
Snapshot = Callable[[], tuple[Json, Mapping[str, Part]]]
Prepared = TypeVar("Prepared")
Result = TypeVar("Result")

# A statement may make one call several times. Each attempt has a new connection.
_calls: Counter[str] = Counter()


class _Yielded(Exception):
    pass


class Checkpoints:
    """In the foreground there are none."""

    def __init__(self, session: Session, *call: object) -> None:
        """`call` is all that a later attempt must share with this one."""
        self._session = session
        self._files: CheckpointFiles | None = None
        self._due = 0.0
        # The checkpoint to go on from, if there is one.
        self.progress: Json | None = None
        self.preparation: Json | None = None
        if submission := Submission.this():
            name = name_for(madgpu.__version__, role_id(), submission.submitted_at, *call)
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
                self.preparation = json.loads(b"".join(self._files.read(_PREPARATION)))
                self.progress = progress
        except (OSError, ValueError) as error:
            self.discard(f"its checkpoint is damaged ({error})")

    def discard(self, cause: str) -> None:
        self._session.warning(f"this job starts afresh, because {cause}")
        self.progress = self.preparation = None
        if self._files:
            self._files.clear()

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
        """After yielding, the job is prepared and placed again, as a new attempt would be."""
        group.job.update(yields=self.are_kept)
        while True:
            with contextlib.suppress(_Yielded):
                return await train(prepared)
            self._session.notice("this job yields its GPUs to one that goes first, and will resume")
            await group.give_way()
            self._open()
            prepared = await prepare()

    async def between_rounds(
        self, group: WorkerGroup, preparation: Json, snapshot: Snapshot | None, yields: bool
    ) -> None:
        """Saves a checkpoint if one is due. No `snapshot` means that nothing has changed.

        A part whose name the last checkpoint has is not fetched again.
        """
        if self._files and snapshot and (yields or self.is_due):
            saved = await self._save(self._files, preparation, snapshot)
            # Yielding would otherwise lose its work.
            group.job.update(yields=saved)
            yields = yields and saved
        if yields:
            raise _Yielded

    async def _save(self, files: CheckpointFiles, preparation: Json, snapshot: Snapshot) -> bool:
        async def described() -> AsyncIterator[bytes]:
            yield json.dumps(preparation).encode()

        started = time.monotonic()
        progress, states = snapshot()
        parts = {_PREPARATION: described, **states}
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
    """Removes the checkpoints of all of this database's other submissions."""
    with contextlib.suppress(FileNotFoundError):
        for entry in list(os.scandir(path_of(session, _DIRECTORY))):
            database, submission = map(int, entry.name.split("-")[:2])
            if database == database_id():
                is_needed = submission in unfinished
            else:
                is_needed = time.time() - entry.stat().st_mtime < _ABANDONED_SECONDS
            if not is_needed:
                shutil.rmtree(entry.path, ignore_errors=True)
