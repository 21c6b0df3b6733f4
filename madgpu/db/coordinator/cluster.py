"""All that differs between Greenplum and PostgreSQL: the segments, and how to reach them."""

from __future__ import annotations

import abc
import contextlib
import json
import re
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence

import madgpu
from madgpu import errors, protocol
from madgpu.db.runtime.session import Session
from madgpu.db.segment.service import Orders, Replies, SegmentService
from madgpu.errors import MadgpuError
from madgpu.placement.cluster import Segment
from madgpu.placement.routing import Deal
from madgpu.protocol import Header

# The worker on the coordinator: it merges, samples trials and reads Keras files.
HELPER = -1

# Part of the address of this connection's workers, so that no other local user can guess it.
CREW = secrets.token_hex(16)

# These are about the request, not about the segment that happened to notice.
_USER_ERRORS = (errors.INVALID_PARAMETER, errors.BAD_DATA, errors.LIMIT_EXCEEDED)
_GREENPLUM_SUFFIX = re.compile(r"(\s+\(\w+\.c:\d+\)|\s+\(seg\d+ [^()]*\))+$")


class Cluster(abc.ABC):
    segments: list[Segment]
    coordinator: str
    # What a table that madgpu creates needs after its columns.
    distribution = ""

    def __init__(self, session: Session) -> None:
        self.session = session

    def call(self, op: str, to: Orders, arguments: Header, payload: bytes = b"") -> Replies:
        """Sends `arguments`, and each one's own from `to`, to workers, and waits for them all."""
        with self.naming_the_culprit():
            return self._call(op, to, arguments, payload) if to else {}

    def _call(self, op: str, to: Orders, arguments: Header, payload: bytes) -> Replies:
        orders = {worker: {**arguments, **own} for worker, own in to.items()}
        return SegmentService(self.session, CREW).serve(op, orders, payload)

    def describe(self, worker: int) -> str:
        if worker == HELPER:
            return f"the coordinator on host {self.coordinator}"
        hostname = next((s.hostname for s in self.segments if s.content == worker), "unknown")
        return f"segment {worker} on host {hostname}"

    @contextlib.contextmanager
    def naming_the_culprit(self) -> Iterator[None]:
        try:
            yield
        except MadgpuError as error:
            culprit = re.match(r"\[worker (-?\d+)\] ", str(error))
            cause = _GREENPLUM_SUFFIX.sub("", str(error)[culprit.end() if culprit else 0 :])
            culprit = culprit or re.search(r"\(seg(\d+) ", str(error))
            if culprit and error.sqlstate not in _USER_ERRORS:
                cause = f"{self.describe(int(culprit[1]))}: {cause}"
            raise MadgpuError(cause, error.sqlstate) from None

    def job_settings(self) -> dict[str, str]:
        return {
            # Labels and kept columns travel as text, which must read back as the same value.
            "extra_float_digits": "3",
            "DateStyle": "ISO",
            # A seed can only reproduce a result if every scan starts at the same row.
            "synchronize_seqscans": "off",
            **({"jit": "off"} if self.session.version >= 110000 else {}),
        }

    @abc.abstractmethod
    def feed(
        self,
        stream: Header,
        row: Sequence[str],
        source: str,
        workers: Sequence[int],
        deals: Deal | Mapping[int, Deal] | None,
    ) -> None:
        """Runs the aggregate over `source`.

        `deals` is None where rows stay on their segments, one deal for all, or one for each.
        """

    @abc.abstractmethod
    def on_each(self, workers: Sequence[int]) -> tuple[str, str]:
        """A FROM item with a row for each worker, evaluated where it runs, and the worker's id."""


class PostgreSQL(Cluster):
    def __init__(self, session: Session, workers: int) -> None:
        super().__init__(session)
        self.coordinator = socket.gethostname()
        self.segments = [Segment(content, self.coordinator) for content in range(workers)]

    def feed(
        self,
        stream: Header,
        row: Sequence[str],
        source: str,
        workers: Sequence[int],
        deals: Deal | Mapping[int, Deal] | None,
    ) -> None:
        sql = f"SELECT madgpu._feed($1, {', '.join(row)}) FROM {source}"
        self.session.scan(sql, json.dumps(stream))

    def on_each(self, workers: Sequence[int]) -> tuple[str, str]:
        return f"unnest(ARRAY[{', '.join(map(str, workers))}]) AS w(id)", "w.id"


class Greenplum(Cluster):
    distribution = " DISTRIBUTED RANDOMLY"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        rows = session.rows(
            "SELECT content, hostname FROM gp_segment_configuration WHERE role = 'p' ORDER BY 1"
        )
        self.coordinator = rows[0]["hostname"]
        self.segments = [Segment(row["content"], row["hostname"]) for row in rows[1:]]
        self._keys: dict[int, int] = {}

    def job_settings(self) -> dict[str, str]:
        # The aggregate must run on the segments, in two stages, whatever its estimated cost.
        planner = {"optimizer": "off", "gp_enable_multiphase_agg": "on", "enable_hashjoin": "on"}
        return {**super().job_settings(), **planner}

    def _key(self, segment: int) -> int:
        """A value that Greenplum's hash sends to this segment."""
        if not self._keys:
            sql = "SELECT gp_segment_id AS id, min(key) AS key FROM madgpu._routes GROUP BY 1"
            self._keys = {row["id"]: row["key"] for row in self.session.rows(sql)}
        if segment not in self._keys:
            raise MadgpuError(
                f"segment {segment} is newer than the extension; finish the cluster's expansion, "
                "or run ALTER TABLE madgpu._routes EXPAND TABLE",
                errors.NOT_READY,
            )
        return self._keys[segment]

    def _call(self, op: str, to: Orders, arguments: Header, payload: bytes) -> Replies:
        if HELPER in to:
            return super()._call(op, to, arguments, payload)
        request = {"version": madgpu.__version__, "crew": CREW, "op": op, "arguments": arguments}
        where = "gp_dist_random('gp_id')"
        if len(to) == 1 and payload:
            # Dispatched to that segment alone, so the others do not receive the payload.
            where = f"madgpu._routes WHERE key = {self._key(*to)}"
        rows = self.session.rows(
            f"SELECT gp_segment_id AS id, madgpu._segment($1, $2) AS reply FROM {where}",
            json.dumps({**request, "to": to}),
            payload,
        )
        return {row["id"]: protocol.decode(row["reply"]) for row in rows if row["reply"]}

    def feed(
        self,
        stream: Header,
        row: Sequence[str],
        source: str,
        workers: Sequence[int],
        deals: Deal | Mapping[int, Deal] | None,
    ) -> None:
        if deals is None:
            sql = f"SELECT madgpu._feed($1, {', '.join(row)}) FROM {source}"
            self.session.scan(sql, json.dumps(stream))
            return
        by_segment = {segment: deal for segment, deal in deals.items() if segment != "among"}
        chosen = "gp_segment_id + 1" if by_segment else "1"
        listed = [by_segment.get(s) for s in range(len(self.segments))] if by_segment else [deals]
        keys = ",".join(str(self._key(worker)) for worker in workers)
        # A full join cannot be planned as a broadcast: rows must move to their key's segment.
        self.session.scan(
            "SELECT madgpu._feed($1, r.a, r.b, r.c) FILTER (WHERE r.key IS NOT NULL) FROM ("
            f" SELECT ('{{{keys}}}'::int4[])[madgpu._deal($2[{chosen}])], {', '.join(row)}"
            f" FROM {source} OFFSET 0) AS r(key, a, b, c)"
            " FULL JOIN (SELECT key FROM madgpu._routes WHERE key < 0) AS n ON n.key = r.key",
            json.dumps(stream),
            [json.dumps([stream["scan"], deal]) for deal in listed],
        )

    def on_each(self, workers: Sequence[int]) -> tuple[str, str]:
        chosen = ", ".join(map(str, workers))
        return f"gp_dist_random('gp_id') WHERE gp_segment_id IN ({chosen})", "gp_segment_id"


def cluster_for(session: Session, workers: int = 1) -> Cluster:
    if not session.greenplum:
        return PostgreSQL(session, workers)
    if workers != 1:
        raise MadgpuError(
            '"workers" is for PostgreSQL; on Greenplum each segment is a worker, so leave it out'
        )
    return Greenplum(session)
