"""The jobs that this host coordinates, live from any connection."""

from __future__ import annotations

import copy
import io
import time
from typing import Any

from madgpu.host.ledger import Ledger, remove

_UPDATABLE = frozenset({"state", "epoch", "epochs", "loss", "gpu_uuids", "reason", "claim"})
_FOR_THE_QUEUE = ("claim", "updated")


class Job:
    """Listed until it is closed or its process ends."""

    def __init__(self, ledger: Ledger, record: io.FileIO, fields: dict[str, Any]) -> None:
        self.job_id: int = fields["job_id"]
        self.path = str(record.name)
        self._ledger = ledger
        self._record = record
        self._fields = fields

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._record.closed:
            remove(self._record)

    def update(self, **fields: Any) -> None:
        if unknown := fields.keys() - _UPDATABLE:
            raise TypeError(f"a job cannot update {', '.join(sorted(unknown))}")
        updated = {**self._fields, **copy.deepcopy(fields)}
        if updated == self._fields:
            return
        with self._ledger.locked() as ledger:
            # Read under the lock, this clock orders the updates of all the host's processes.
            updated["updated"] = time.monotonic()
            ledger.write(self._record, updated)
        self._fields = updated


class Jobs:
    def __init__(self, run_dir: str) -> None:
        self._ledger = Ledger(run_dir, "job")

    def register(
        self,
        server: str,
        pid: int,
        username: str,
        database: str,
        model: str | None,
        epochs: int | None,
    ) -> Job:
        with self._ledger.locked() as ledger:
            # The live ids keep the order even if a cleaner of /tmp has removed the counter.
            newest = max((record["job_id"] for record in ledger.read()), default=0)
            fields: dict[str, Any] = {
                "job_id": ledger.next_number(above=newest),
                "server": server,
                "pid": pid,
                "username": username,
                "database": database,
                "model": model,
                "state": "waiting",
                "epoch": None,
                "epochs": epochs,
                "loss": None,
                "gpu_uuids": [],
                "reason": None,
                "started_at": time.time(),
                "claim": None,
                "updated": time.monotonic(),
            }
            return Job(self._ledger, ledger.add(fields), fields)

    def live(self) -> list[dict[str, Any]]:
        """The jobs of every server that shares the run directory, in order of arrival."""
        return [
            {key: value for key, value in job.items() if key not in _FOR_THE_QUEUE}
            for job in self.with_claims()
        ]

    def with_claims(self) -> list[dict[str, Any]]:
        """As live(), with what each job has told the queue ("claim") and when ("updated")."""
        return sorted(self._ledger.read(), key=lambda record: record["job_id"])
