"""Leases on fractions of this host's GPUs. All connections and databases see the same leases."""

from __future__ import annotations

import io
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from madgpu.devices.host.installation import Installation
from madgpu.devices.host.ledger import Ledger, run_directory
from madgpu.devices.host.outages import Outages
from madgpu.devices.placement import gpu_memory
from madgpu.devices.placement.cluster import Gpu, Host, fits

# A GPU that awaits its self-test takes no new job for this long, so that it can become idle. If
# other jobs still run on it after that, it is shared again until the last of them has ended.
SUSPECT_SECONDS = 30


class Lease:
    """A lease lasts until the last copy of its descriptor closes. The worker is given a copy."""

    def __init__(self, ledger: Ledger, record: io.FileIO, fields: dict[str, Any]) -> None:
        self._ledger = ledger
        self._record = record
        self._fields = fields
        # This is set if the lease was taken with `take_of`.
        self.gpu: Gpu | None = None

    def name_worker(self, pid: int) -> None:
        with self._ledger.locked() as ledger:
            ledger.write(self._record, {**self._fields, "worker_pid": pid})

    def fileno(self) -> int:
        return self._record.fileno()

    def close(self) -> None:
        # The file is not unlocked, because the worker's copy shares the lock and would lose it too.
        self._record.close()


class Leases:
    def __init__(self, run_dir: str, outages: Outages | None = None) -> None:
        self._ledger = Ledger(run_dir, "lease")
        self._outages = outages

    @classmethod
    def of(cls, installation: Installation) -> Leases:
        return cls(run_directory(installation), Outages(installation))

    def take(self, uuid: str, fraction: float, job_id: int, **holder: object) -> Lease | None:
        """Leases a fraction of a GPU, or returns None if it has no room or is out of service.

        `holder` describes who holds the lease, and is only shown to users.
        """
        with self._ledger.locked() as ledger:
            if not fits(_loads(ledger.read()).get(uuid, 0.0), fraction):
                return None
            # This is read under the lock, so either it shows a new drain, or that drain sees this
            # lease.
            if self._outages and self._outages.read().outage_of(uuid, str(holder.get("card"))):
                return None
            fields = {**holder, "uuid": uuid, "fraction": fraction, "job_id": job_id}
            return Lease(self._ledger, ledger.add(fields), fields)

    def take_of(self, gpu: Gpu, fraction: float, job_id: int, **holder: object) -> Lease | None:
        """Like `take`, but also records how much memory other programs use, for `are_settling`."""
        if not gpu.simulated:
            holder["remembered"] = gpu.uuid, gpu.outside_mb
        if lease := self.take(gpu.uuid, fraction, job_id, card=gpu.card, **holder):
            lease.gpu = gpu
        return lease

    def suspect(self, gpu: Gpu) -> io.FileIO:
        """Keeps new jobs off a GPU that awaits its self-test, until the result is closed."""
        with self._ledger.locked() as ledger:
            fields = {"uuid": gpu.uuid, "card": gpu.card, "fraction": 0, "job_id": 0}
            return ledger.add({**fields, "suspected_at": time.time()})

    def awaits_verdict(self, job_id: int, uuids: Collection[str]) -> bool:
        """Whether a monitor is about to say if one of these GPUs, which the job held, is broken."""
        records = [e for e in self._ledger.read() if {e["uuid"], e.get("card")} & set(uuids)]
        return bool(_kept_for_tests(records)) or any(e["job_id"] == job_id for e in records)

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
        return sorted(_of_jobs(self._ledger.read()), key=lambda record: record["job_id"])

    def loads(self) -> dict[str, float]:
        """The sum of the leased fractions of each GPU that has any. A self-test counts as 1."""
        return _loads(self._ledger.read())

    def holders(self) -> dict[str, list[int]]:
        """The ids of the jobs on each GPU that has any."""
        job_ids = defaultdict(set)
        for record in self.live():
            job_ids[record["uuid"]].add(record["job_id"])
        return {uuid: sorted(ids) for uuid, ids in job_ids.items()}

    def sweep(self) -> None:
        """Removes the files of leases that have ended."""
        self._ledger.read()


def _of_jobs(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return [record for record in records if "suspected_at" not in record]


def _kept_for_tests(records: Collection[dict[str, Any]]) -> set[str]:
    held = {record["uuid"] for record in _of_jobs(records)}
    return {
        record["uuid"]
        for record in records
        if "suspected_at" in record
        and (record["uuid"] not in held or time.time() - record["suspected_at"] < SUSPECT_SECONDS)
    }


def _loads(records: Collection[dict[str, Any]]) -> dict[str, float]:
    fractions = defaultdict(list)
    for record in _of_jobs(records):
        fractions[record["uuid"]].append(record["fraction"])
    loads = {uuid: round(math.fsum(own), 12) for uuid, own in fractions.items()}
    return {**loads, **dict.fromkeys(_kept_for_tests(records), 1.0)}
