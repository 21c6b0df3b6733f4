"""Lists the jobs that this host coordinates, for any connection, and records what they use."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from madgpu.devices.host import journal, timeline
from madgpu.devices.host.ledger import Ledger, LockedLedger, remove
from madgpu.devices.placement.fairness import HOLDING, QUEUED, Balance, Claim, Entry, Line, Phase

_UPDATABLE = {
    "state",
    "epoch",
    "epochs",
    "loss",
    "gpu_uuids",
    "reason",
    "yields",
    "priority",
    "submission_id",
}
_INTERNAL = ("claim", "updated", "since", "priority", "arrived", "yields", "meter", "journal")
_METERED = ("gpu_seconds", "cpu_seconds", "waited_seconds")
_FORGOTTEN_SECONDS = 7 * 86_400

Record = dict[str, Any]


def _entry(record: Record) -> Entry:
    claim = Claim(**{**record["claim"], "phase": Phase(record["claim"]["phase"])})
    role = f"{record['server']}\n{record['username']}"
    standing = {key: record[key] for key in ("priority", "arrived", "yields", "since")}
    acting = f"{record['server']}\n{record['acting_role']}" if "acting_role" in record else None
    return Entry(record["job_id"], role, claim=claim, acting_role=acting, **standing)


def _balances(ledger: LockedLedger) -> dict[str, Balance]:
    return {role: Balance(**fields) for role, fields in ledger.totals().items()}


def _charge(ledger: LockedLedger, entry: Entry, now: float) -> None:
    if entry.claim.phase in HOLDING:
        balances = {k: v for k, v in _balances(ledger).items() if now - v.at < _FORGOTTEN_SECONDS}
        balances[entry.role] = balances.get(entry.role, Balance()).charged(entry, now)
        ledger.write_totals({role: asdict(balance) for role, balance in balances.items()})


def _meter(record: Record, now: float) -> dict[str, float]:
    claim, meter = _entry(record).claim, record["meter"]
    rates: dict[str, float] = dict.fromkeys(_METERED, 0)
    if claim.phase in HOLDING:
        rates.update(gpu_seconds=sum(claim.gpus.values()), cpu_seconds=sum(claim.cpus.values()))
    elif claim.phase in QUEUED:
        rates.update(waited_seconds=1)
    seconds = max(0, now - meter["at"])
    return {"at": now, **{key: meter[key] + rate * seconds for key, rate in rates.items()}}


def _account(record: Record, state: str, now: float) -> None:
    if record["journal"]:
        meter = _meter(record, now)
        row = {key: record[key] for key in ("job_id", "username", "model", "started_at")}
        row["acting_role"] = record.get("acting_role")
        row["periods"] = timeline.continued(record.get("periods", ()), Claim(), now)
        row.update({key: round(meter[key], 3) for key in _METERED}, state=state, finished_at=now)
        journal.append(record["journal"], row)


def _on_death(ledger: LockedLedger, record: Record, when: float) -> None:
    _charge(ledger, _entry(record), when)
    _account(record, "failed", when)


class Queue(NamedTuple):
    """A snapshot of all jobs."""

    line: Line
    records: Mapping[int, Record]


def _queue(ledger: LockedLedger, own: Record) -> Queue:
    records = {each["job_id"]: each for each in (*ledger.read(), own)}
    return Queue(Line(map(_entry, records.values()), _balances(ledger), time.time()), records)


class Job:
    """A job's entry in the list of jobs. It stays there until it is closed or its process ends."""

    def __init__(
        self, ledger: Ledger, evictions: Ledger, record: io.FileIO, fields: Record
    ) -> None:
        self.job_id: int = fields["job_id"]
        self._ledger = ledger
        self._evictions = evictions
        self._record = record
        self._fields = fields

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close("failed" if any(exception) else "done")

    def fileno(self) -> int:
        return self._record.fileno()

    @property
    def entry(self) -> Entry:
        return _entry(self._fields)

    def close(self, state: str = "done") -> OSError | None:
        """Ends the job. Returns the error if its usage could not be recorded."""
        if self._record.closed:
            return None
        with contextlib.ExitStack() as stack:
            stack.callback(remove, self._record)
            self.forget_eviction()
            with self._ledger.locked() as ledger:
                try:
                    self._give_up(ledger, now := time.time())
                    _account(self._fields, state, now)
                except OSError as error:
                    return error
                finally:
                    stack.close()
        return None

    def abandon(self) -> None:
        """Drops a job that ended some time ago.

        The next process to read the ledger records its usage.
        """
        self._record.close()

    def _give_up(self, ledger: LockedLedger, now: float) -> None:
        # If the record's file is gone, another process has found the job dead and charged its role.
        if os.fstat(self.fileno()).st_nlink:
            _charge(ledger, self.entry, now)

    def _write(self, ledger: LockedLedger, fields: Mapping[str, Any]) -> None:
        # The clock is read under the lock, so it orders the updates of all the host's processes.
        updated = {**self._fields, **fields, "updated": time.monotonic()}
        ledger.write(self._record, updated)
        self._fields = updated

    def update(self, **fields: Any) -> None:
        if unknown := fields.keys() - _UPDATABLE:
            raise TypeError(f"a job cannot update {', '.join(sorted(unknown))}")
        if any(self._fields[key] != value for key, value in fields.items()):
            with self._ledger.locked() as ledger:
                self._write(ledger, copy.deepcopy(fields))

    def claim(self, claim: Claim, provided: Callable[[Line], bool] | None = None) -> bool:
        """Sets the job's claim, and returns False instead if the condition `provided` does not
        hold.

        Both happen under one lock, so no other job's claim can change in between.
        """
        before = self.entry.claim
        if claim == before:
            return True
        with self._ledger.locked() as ledger:
            if provided and not provided(_queue(ledger, self._fields).line):
                return False
            now = time.time()
            periods = timeline.continued(self._fields["periods"], claim, now)
            fields = {
                "claim": asdict(claim),
                "meter": _meter(self._fields, now),
                "periods": periods,
            }
            self._give_up(ledger, now)
            restarts = claim.phase in HOLDING or before.phase in HOLDING
            self._write(ledger, {**fields, "since": now} if restarts else fields)
        return True

    def hold_for(self, pid: int) -> None:
        """Marks the job as a reservation, which cannot end while that backend's call waits."""
        with self._ledger.locked() as ledger:
            self._write(ledger, {"held_for": pid})

    def queue(self) -> Queue:
        with self._ledger.locked() as ledger:
            return _queue(ledger, self._fields)

    def is_asked_to_yield(self) -> bool:
        if not (self._fields["yields"] and self._fields["claim"]["gpus"]):
            return False
        others = self.queue().line.by_id.values()
        return any(self.job_id in each.claim.evicts for each in others) or bool(self.eviction())

    def eviction(self) -> str | None:
        """Why the job must leave its GPUs, if a drain has evicted it."""
        with self._evictions.locked() as ledger:
            return ledger.totals().get(str(self.job_id))

    def forget_eviction(self) -> None:
        with self._evictions.locked() as ledger:
            causes = ledger.totals()
            if causes.pop(str(self.job_id), None):
                ledger.write_totals(causes)


class Jobs:
    def __init__(self, run_dir: str) -> None:
        self._ledger = Ledger(run_dir, "job", _on_death)
        # Only a job may write its own record. So the causes of evictions are kept apart, by job id.
        self._evictions = Ledger(run_dir, "eviction")

    def register(
        self,
        server: str,
        pid: int,
        username: str,
        database: str,
        model: str | None,
        epochs: int | None,
        priority: int = 0,
        arrived: float | None = None,
        journal_path: str | None = None,
        acting_role: str | None = None,
    ) -> Job:
        """Adds a job to the list.

        `arrived` is the time that sets its place in the queue, if that is earlier than now.
        `username` is the role that is charged. `acting_role` is the role that the job runs as, if
        it differs.
        """
        with self._ledger.locked() as ledger:
            # The live jobs' ids keep new ids rising even if a cleaner of /tmp has removed the
            # counter.
            newest = max((record["job_id"] for record in ledger.read()), default=0)
            now = time.time()
            fields: Record = {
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
                "submission_id": None,
                "periods": [],
                "started_at": now,
                "claim": asdict(Claim()),
                "updated": time.monotonic(),
                "since": now,
                "priority": priority,
                "arrived": min(now, arrived or now),
                "yields": False,
                "meter": {"at": now, **dict.fromkeys(_METERED, 0)},
                "journal": journal_path,
            }
            if acting_role:
                fields["acting_role"] = acting_role
            return Job(self._ledger, self._evictions, ledger.add(fields), fields)

    def live(self) -> list[Record]:
        """The jobs of every server that shares the run directory, in order of arrival."""
        return [
            {key: value for key, value in job.items() if key not in _INTERNAL}
            for job in sorted(self._ledger.read(), key=lambda record: record["job_id"])
        ]

    def claimants(self, uuids: Collection[str]) -> dict[int, Record]:
        """The records, by id, of the jobs that hold one of these GPUs or are just taking it."""
        return {
            job["job_id"]: job
            for job in self._ledger.read()
            if (claim := _entry(job).claim).phase in HOLDING and claim.gpus.keys() & uuids
        }

    def evict(self, job_ids: Collection[int], cause: str) -> None:
        """Tells these jobs why they must leave their GPUs."""
        live = {str(job["job_id"]) for job in self._ledger.read()}
        with self._evictions.locked() as ledger:
            causes = {**ledger.totals(), **dict.fromkeys(map(str, job_ids), cause)}
            ledger.write_totals({key: causes[key] for key in causes.keys() & live})

    def ended(self, journal_path: str) -> list[Record]:
        with self._ledger.locked() as ledger:
            ledger.read()
        return journal.read(journal_path)
