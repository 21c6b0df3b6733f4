"""Shares of this host's GPUs, by UUID, across connections and databases."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from madgpu.host.ledger import Ledger
from madgpu.placement import shares
from madgpu.placement.cluster import Gpu, Host, fits


class Lease:
    """Lasts until the last copy of its descriptor closes. Pass one to the worker."""

    def __init__(self, ledger: Ledger, record: io.FileIO, fields: dict[str, Any]) -> None:
        self._ledger = ledger
        self._record = record
        self._fields = fields

    def name_worker(self, pid: int) -> None:
        with self._ledger.locked() as ledger:
            ledger.write(self._record, {**self._fields, "worker_pid": pid})

    def fileno(self) -> int:
        return self._record.fileno()

    def close(self) -> None:
        # No unlock: the worker's copy is the same open file, and would lose the lock too.
        self._record.close()


class Leases:
    def __init__(self, run_dir: str) -> None:
        self._ledger = Ledger(run_dir, "lease")

    def take(self, uuid: str, fraction: float, job_id: int, **holder: object) -> Lease | None:
        """A share of a GPU, or None if it has no room. `holder` is for people to read."""
        with self._ledger.locked() as ledger:
            if not fits(_loads(ledger.read()).get(uuid, 0.0), fraction):
                return None
            fields = {**holder, "uuid": uuid, "fraction": fraction, "job_id": job_id}
            return Lease(self._ledger, ledger.add(fields), fields)

    def take_of(self, gpu: Gpu, fraction: float, job_id: int, **holder: object) -> Lease | None:
        """Like `take`, and notes what `are_settling` needs."""
        if not gpu.simulated:
            holder["remembered"] = gpu.uuid, gpu.outside_mb
        return self.take(gpu.uuid, fraction, job_id, **holder)

    def are_settling(self, host: Host) -> bool:
        """Whether memory that looks like another program's may be that of a lease just ended.

        The kernel drops a worker's lock before the driver has freed its memory.
        """
        with self._ledger.locked() as ledger:
            before = dict(ledger.remembered())
        return any(
            gpu.outside_mb - before[gpu.uuid] >= shares.NOTABLE_OUTSIDE_MB
            for gpu in host.gpus
            if gpu.uuid in before
        )

    def live(self) -> list[dict[str, Any]]:
        return sorted(self._ledger.read(), key=lambda record: record["job_id"])

    def loads(self) -> dict[str, float]:
        """The sum of the leased fractions of each GPU that has any."""
        return _loads(self._ledger.read())

    def holders(self) -> dict[str, list[int]]:
        """The ids of the jobs on each GPU that has any."""
        job_ids = defaultdict(set)
        for record in self._ledger.read():
            job_ids[record["uuid"]].add(record["job_id"])
        return {uuid: sorted(ids) for uuid, ids in job_ids.items()}

    def sweep(self) -> None:
        """Removes the files of leases that have ended."""
        self._ledger.read()


def _loads(records: Iterable[dict[str, Any]]) -> dict[str, float]:
    fractions = defaultdict(list)
    for record in records:
        fractions[record["uuid"]].append(record["fraction"])
    return {uuid: round(math.fsum(own), 12) for uuid, own in fractions.items()}
