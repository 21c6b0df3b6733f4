"""Leases on fractions of this host's GPUs. All connections and databases see the same leases."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from madgpu.devices.host.ledger import Ledger
from madgpu.devices.placement import gpu_memory
from madgpu.devices.placement.cluster import Gpu, Host, fits


class Lease:
    """A lease lasts until the last copy of its descriptor closes. The worker is given a copy."""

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
        # The file is not unlocked, because the worker's copy shares the lock and would lose it too.
        self._record.close()


class Leases:
    def __init__(self, run_dir: str) -> None:
        self._ledger = Ledger(run_dir, "lease")

    def take(self, uuid: str, fraction: float, job_id: int, **holder: object) -> Lease | None:
        """Leases a fraction of a GPU, or returns None if it has no room.

        `holder` describes who holds the lease, and is only shown to users.
        """
        with self._ledger.locked() as ledger:
            if not fits(_loads(ledger.read()).get(uuid, 0.0), fraction):
                return None
            fields = {**holder, "uuid": uuid, "fraction": fraction, "job_id": job_id}
            return Lease(self._ledger, ledger.add(fields), fields)

    def take_of(self, gpu: Gpu, fraction: float, job_id: int, **holder: object) -> Lease | None:
        """Like `take`, but also records how much memory other programs use, for `are_settling`."""
        if not gpu.simulated:
            holder["remembered"] = gpu.uuid, gpu.outside_mb
        return self.take(gpu.uuid, fraction, job_id, **holder)

    def are_settling(self, host: Host) -> bool:
        """Whether memory that seems to be another program's may belong to a lease that just ended.

        The kernel drops a worker's lock before the driver has freed its memory.
        """
        with self._ledger.locked() as ledger:
            before = dict(ledger.remembered())
        return any(
            gpu.outside_mb - before[gpu.uuid] >= gpu_memory.NOTABLE_OUTSIDE_MB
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
