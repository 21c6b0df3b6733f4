"""All that differs between Greenplum and PostgreSQL: the segments, and how to reach them."""

from __future__ import annotations

import abc
import json
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional, cast

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.sources.source import Source
from madgpu.db.runtime import catalog
from madgpu.db.runtime.session import Parameter, Session
from madgpu.db.runtime.statements import DatabaseError
from madgpu.db.segment import dispatch
from madgpu.db.segment.addresses import HELPER, Owner, describe
from madgpu.db.segment.service import Loans, SegmentService
from madgpu.devices.placement.cluster import WORKER_ID_STEP, Segment, segment_of
from madgpu.devices.placement.routing import Split
from madgpu.protocol import Header
from madgpu.protocol.replies import Outbox
from madgpu.protocol.requests import Drain
from madgpu.protocol.row_buffer import batch_tag
from madgpu.protocol.typed import Answer, Reply, Request

# This is part of the address of each of this connection's workers.
SECRET = secrets.token_hex(16)

_PAGES_IN_A_BATCH = 32
# Wider rows are not scanned by pages, because one page may point to hundreds of large values.
_NARROW_ROW_BYTES = 4096

# How rows are dealt out to the workers: one split for all segments, or one for each. None leaves
# the rows on their own segments.
Splits = Optional[Sequence[Optional[Split]]]


class Scan(NamedTuple):
    # What a `Feeder` is made from.
    stream: Header
    # The SQL of a row's fields.
    fields: str
    source: Source
    splits: Splits
    # The rough size of a row's fields, or None if it has no bound.
    row_bytes: int | None
    # The SQL of a hash that chooses each row's segment, in place of `splits`.
    hashed: str | None = None


class _Hostnames(dict[int, str]):
    """Lists the segments' hosts, and also knows the host of each segment's further workers."""

    def __missing__(self, worker: int) -> str:
        if segment_of(worker) == worker:
            raise KeyError(worker)
        return self[segment_of(worker)]


class Cluster(abc.ABC):
    # The clause that follows the columns of a table that madgpu creates.
    distribution = ""

    def __init__(
        self, session: Session, owner: Owner, coordinator: str, segments: list[Segment]
    ) -> None:
        self.session = session
        self.coordinator = coordinator
        self.segments = segments
        self.hostnames = _Hostnames({HELPER: coordinator})
        self.hostnames.update({segment.content: segment.hostname for segment in segments})
        self._local = SegmentService(session, owner, self.hostnames)

    async def call(
        self, requests: Mapping[int, Request[Answer]], loans: Loans | None = None
    ) -> dict[int, Answer]:
        """Sends each worker its request, and waits for them all. See `dispatch.pack`."""
        replies = await self._call(requests, loans or {}) if requests else {}
        return cast("dict[int, Answer]", replies)

    async def _call(self, requests: Mapping[int, Request[Reply]], loans: Loans) -> dict[int, Reply]:
        # No statement runs for a local worker, so nothing else lets a cancel in.
        await self.session.pause()
        return await self._local.serve(requests, loans)

    async def relay(
        self, requests: Mapping[int, Request[Outbox]], loans: Loans | None = None
    ) -> None:
        """Like `call`, and takes the packets that the replies list to their workers' hosts."""
        raise NotImplementedError("all workers share one host")

    def describe(self, worker: int) -> str:
        return describe(worker, self.hostnames[worker])

    def _job_settings(self) -> dict[str, str]:
        return {
            # Labels and kept columns travel as text, which must read back as the same value.
            "extra_float_digits": "3",
            "DateStyle": "ISO",
            "IntervalStyle": "postgres",
            # A seed can only reproduce a result if every scan starts at the same row.
            "synchronize_seqscans": "off",
            **({"jit": "off"} if self.session.version >= 110000 else {}),
            # A range of pages must not become a scan of the whole table.
            **({"enable_tidscan": "on"} if self.session.version >= 140000 else {}),
        }

    def prepare_scans(self) -> None:
        self.session.use_settings(self._job_settings())

    async def lock_own_tables(self) -> None:
        """Locks madgpu's tables before a job starts, since it must not wait once it has a GPU."""
        await self.session.change("LOCK TABLE madgpu.host_settings IN ACCESS SHARE MODE")

    async def _scanned(self, sql: str, scan: Scan, *more: Parameter) -> Any:
        """The one value of a query that reads the source. Its $1 is the stream."""
        session, stream = self.session, json.dumps(scan.stream)
        (row,) = await session.rows(
            sql, stream, *more, settings=session.callers_path(), guarded=True
        )
        return next(iter(row.values()))

    @abc.abstractmethod
    async def feed(self, scan: Scan) -> None:
        """Gives each row to a worker."""

    @abc.abstractmethod
    def on_each(self, workers: Sequence[int]) -> tuple[str, str]:
        """A FROM item with a row for each worker, evaluated where it runs, and the worker's id."""


class PostgreSQL(Cluster):
    async def feed(self, scan: Scan) -> None:
        source, fields = scan.source, scan.fields
        if scan.row_bytes is None:
            # The faster ways below make batches of a fixed number of rows, which could then be too
            # large.
            sql = f"SELECT madgpu._feed_batch($1, madgpu._feed($1, {fields})) FROM {source.sql}"
            await self._scanned(sql, scan)
        elif pages := await self._pages(source, scan.row_bytes):
            await self._feed_by_pages(scan, pages)
        else:
            query = f"SELECT {fields} AS fields FROM {source.sql}"
            if error := await self._scanned("SELECT madgpu._feed_from($1, $2)", scan, query):
                raise DatabaseError(*error)

    async def _pages(self, source: Source, row_bytes: int) -> int | None:
        if source.relation != source.table.sql or row_bytes > _NARROW_ROW_BYTES:
            return None
        return await catalog.pages_to_scan(self.session, source.table)

    async def _feed_by_pages(self, scan: Scan, pages: int) -> None:
        """Has SQL join the rows of a few pages into each batch, so Python handles no single row.

        Pages that were added after the snapshot are left out, as they have no row that it can see.
        """
        first, end = (
            f"pg_catalog.format('(%s,0)', {page})::pg_catalog.tid"
            for page in ("r.page", f"r.page + {_PAGES_IN_A_BATCH}::int8")
        )
        batch = (
            f"SELECT pg_catalog.string_agg({scan.fields}, NULL) FROM {scan.source.sql}"
            f" WHERE s.ctid >= {first} AND s.ctid < {end}"
        )
        sql = (
            f"SELECT pg_catalog.count(madgpu._feed_batch($1, ({batch}))) FROM"
            f" pg_catalog.generate_series(0::int8, {pages - 1}, {_PAGES_IN_A_BATCH}) AS r(page)"
        )
        await self._scanned(sql, scan)

    def on_each(self, workers: Sequence[int]) -> tuple[str, str]:
        return f"pg_catalog.unnest(ARRAY[{', '.join(map(str, workers))}]) AS w(id)", "w.id"


def _moved_to_keys(query: str, columns: str) -> str:
    """A FROM item r with the query's rows, each on the segment of the key in its first column."""
    # The planner cannot broadcast either side of a full join, so it must redistribute the rows.
    return (
        f"({query} OFFSET 0) AS r(key, {columns})"
        " FULL JOIN (SELECT key FROM madgpu._routes WHERE key < 0) AS n ON n.key = r.key"
    )


class Greenplum(Cluster):
    distribution = " DISTRIBUTED RANDOMLY"
    _keys: Mapping[int, int] = {}

    def _job_settings(self) -> dict[str, str]:
        # The aggregate must run on the segments, in two stages, whatever its estimated cost.
        planner = {"gp_enable_multiphase_agg": "on", "enable_hashjoin": "on"}
        if self.session.version >= 120000:
            planner["gp_eager_two_phase_agg"] = "on"
        return {**super()._job_settings(), **planner}

    async def lock_own_tables(self) -> None:
        await self.session.change(
            "LOCK TABLE madgpu.host_settings, madgpu._routes IN ACCESS SHARE MODE"
        )

    async def _key(self, worker: int) -> int:
        """A value that Greenplum's hash sends to this worker's segment."""
        if not self._keys:
            sql = "SELECT gp_segment_id AS id, min(key) AS key FROM madgpu._routes GROUP BY 1"
            self._keys = {row["id"]: row["key"] for row in await self.session.rows(sql)}
        return self._keys[segment_of(worker)]

    async def _call(self, requests: Mapping[int, Request[Reply]], loans: Loans) -> dict[int, Reply]:
        if HELPER in requests:
            return await super()._call(requests, loans)
        envelope, payload = dispatch.pack(SECRET, requests, self.hostnames, loans)
        where = "gp_dist_random('gp_id')"
        if len(requests) == 1 and payload:
            # This is dispatched to that one segment, so the others do not receive the payload.
            where = f"madgpu._routes WHERE key = {await self._key(*requests)}"
        sql = f"SELECT madgpu._segment($1, $4) FROM {where}"
        return dispatch.unpack(await self.session.blobs(sql, envelope, data=payload))

    async def relay(
        self, requests: Mapping[int, Request[Outbox]], loans: Loans | None = None
    ) -> None:
        envelope, _ = dispatch.pack(SECRET, requests, self.hostnames, loans or {})
        keys = [str(await self._key(segment.content)) for segment in self.segments]
        packets = (
            "SELECT ($3::int4[])[(packet ->> 0)::int4 + 1], madgpu._take_packet($2, packet) FROM ("
            " SELECT json_array_elements(madgpu._fill_outbox($1)) FROM gp_dist_random('gp_id')"
            " OFFSET 0) AS listed(packet)"
        )
        # The query returns no rows. An aggregate could do the same, but the planner might move it
        # to the coordinator, and all the packets with it.
        sql = (
            "SELECT 1 FROM (SELECT madgpu._deliver_packet($2, r.data)"
            f" FROM {_moved_to_keys(packets, 'data')} OFFSET 0) AS t(failed) WHERE failed"
        )
        await self.session.rows(sql, envelope, SECRET, keys)

    async def feed(self, scan: Scan) -> None:
        stream, splits = scan.stream, scan.splits
        last, source, more = f"madgpu._feed($1, {scan.fields})", scan.source.sql, []
        if splits is not None:
            keys = ",".join([str(await self._key(worker)) for worker in stream["workers"]])
            split = f"($2::text[])[{'gp_segment_id + 1' if len(splits) > 1 else '1'}]"
            place = f"madgpu._destination({split})"
            if scan.hashed:
                place = f"({scan.hashed} & {2**31 - 1}) % {len(stream['workers'])} + 1"
            key = f"('{{{keys}}}'::int4[])[{place}]"
            source = _moved_to_keys(f"SELECT {key}, {scan.fields} FROM {source}", "fields")
            last = "madgpu._feed($1, r.fields) FILTER (WHERE r.key IS NOT NULL)"
            more = [[json.dumps([stream["marker"], each]) for each in splits]]
        sql = f"SELECT pg_catalog.encode({last}, 'hex') FROM {source}"
        batches = bytes.fromhex(await self._scanned(sql, scan, *more) or "")
        # An aggregate ends on the coordinator, so each segment's last few rows are sent back.
        marker = bytes.fromhex(stream["marker"])
        for batch in batches.split(batch_tag(marker))[1:]:
            segment, found, rest = batch.partition(marker)
            if found:
                await self.call({int(segment): Drain(found + rest)})

    def on_each(self, workers: Sequence[int]) -> tuple[str, str]:
        chosen = ", ".join(map(str, workers))
        each = (
            f"SELECT pg_catalog.unnest(ARRAY[{chosen}]), gp_segment_id FROM gp_dist_random('gp_id')"
        )
        return f"({each} OFFSET 0) AS w(id, here) WHERE w.id % {WORKER_ID_STEP} = w.here", "w.id"


async def _require_expanded(session: Session, segments: int) -> None:
    """Refuses to run until an expansion has reached madgpu's tables.

    A new segment would otherwise ignore its host's settings, and could not be sent any rows.
    """
    for row in await session.rows(
        "SELECT localoid::regclass::text AS name FROM gp_distribution_policy"
        " WHERE localoid IN ('madgpu.host_settings'::regclass, 'madgpu._routes'::regclass)"
        f" AND numsegments < {segments}"
    ):
        raise MadgpuError(
            f"the cluster has segments that {row['name']} does not reach; finish its expansion, "
            f"or run ALTER TABLE {row['name']} EXPAND TABLE",
            errors.NOT_READY,
        )


async def cluster_for(session: Session, workers: int = 1) -> Cluster:
    owner = await Owner.of(session, SECRET)
    if not session.greenplum:
        here = socket.gethostname()
        return PostgreSQL(session, owner, here, [Segment(n, here) for n in range(workers)])
    if workers != 1:
        raise MadgpuError(
            '"workers" is for PostgreSQL; on Greenplum each segment is a worker, so leave it out'
        )
    rows = await session.rows(
        "SELECT content, hostname FROM gp_segment_configuration WHERE role = 'p' ORDER BY 1"
    )
    coordinator, *segments = (Segment(row["content"], row["hostname"]) for row in rows)
    await _require_expanded(session, len(segments))
    return Greenplum(session, owner, coordinator.hostname, segments)
