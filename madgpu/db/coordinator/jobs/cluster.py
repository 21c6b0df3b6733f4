"""All that differs between Greenplum and PostgreSQL: the segments, and how to reach them."""

from __future__ import annotations

import abc
import contextlib
import itertools
import json
import secrets
import socket
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Optional, cast

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.coordinator.jobs import request_files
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
# Rows are dealt out by a hash of their first fields if a sample of this size, or of this size for
# each worker, is nearly free of repeats.
_HASHED_FIELDS = 32
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_WORKER, _DISTINCT_SHARE = 2048, 100, 0.9

# How rows are dealt out to the workers: one split for all segments, or one for each. None leaves
# the rows on their own segments.
Splits = Optional[Sequence[Optional[Split]]]


def joined(function: str, parts: Sequence[str]) -> str:
    """In pairs, so that each part is copied a few times, and not once for every part after it."""
    while len(parts) > 1:
        pairs = itertools.zip_longest(parts[::2], parts[1::2])
        parts = [f"pg_catalog.{function}({a}, {b})" if b else a for a, b in pairs]
    return parts[0]


class Scan(NamedTuple):
    # What a `Feeder` is made from.
    stream: Header
    # The SQL of each of a row's fields.
    fields: Sequence[str]
    source: Source
    splits: Splits
    # The rough size of a row's fields, or None if it has no bound.
    row_bytes: int | None
    # The SQL of a hash that chooses each row's segment, in place of `splits`.
    hashed: str | None = None
    # Whether an even split must be exact, and not only as even as chance makes it.
    is_exact: bool = False

    @property
    def row(self) -> str:
        return joined("byteacat", self.fields)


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
        self._owner = owner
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
        self,
        requests: Mapping[int, Request[Outbox]],
        to: Collection[int],
        loans: Loans | None = None,
    ) -> None:
        """Like `call`, and takes the packets that the replies list to their workers among `to`."""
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
        source, fields = scan.source, scan.row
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
            f"SELECT pg_catalog.string_agg({scan.row}, NULL) FROM {scan.source.sql}"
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


def _by_content(scan: Scan) -> tuple[str, str, str]:
    """A FROM item that evaluates each field once, and over it the SQL of a row and of its hash.

    The hash leaves out the markers, so that a row goes to the same worker in every scan.
    """
    first, rest = scan.fields[:_HASHED_FIELDS], scan.fields[_HASHED_FIELDS:]
    values = [*first, *([joined("byteacat", rest)] if rest else [])]
    names = [f"field_{number}" for number in range(len(values))]
    query = f"SELECT {', '.join(values)} FROM {scan.source.sql} OFFSET 0"
    start = len(bytes.fromhex(scan.stream["marker"])) + 1
    # Each field has an odd factor of its own, so that equal values do not cancel each other out.
    hashes = [
        f"pg_catalog.int48mul(madgpu._hash(pg_catalog.substr({name}, {start})), {2 * number + 1})"
        for number, name in enumerate(names[:_HASHED_FIELDS])
    ]
    hashed = f"pg_catalog.hashint8({joined('int8pl', hashes)})"
    return f"({query}) AS f({', '.join(names)})", joined("byteacat", names), hashed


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

    @contextlib.asynccontextmanager
    async def _sending(
        self,
        requests: Mapping[int, Request[Reply]],
        loans: Loans,
        keys: Mapping[int, int] | None = None,
    ) -> AsyncIterator[tuple[str, str, str]]:
        """Gives the SQL of a segment's envelope, the FROM clause that it needs, and their $1."""
        own = dispatch.envelopes(SECRET, requests, self.hostnames, loans, keys, len(self.segments))
        if isinstance(own, str):
            yield "$1", "gp_dist_random('gp_id')", own
            return
        envelopes = {await self._key(segment): envelope for segment, envelope in own.items()}
        if len(envelopes) == 1:
            # Greenplum dispatches this to that one segment.
            ((key, envelope),) = envelopes.items()
            yield "$1", f"madgpu._routes WHERE key = {key}", envelope
        else:
            # Without gp_dist_random, gp_id is the coordinator's own table of one row.
            rows = (
                "SELECT (pair ->> 0)::int4, pair ->> 1 FROM (SELECT"
                " json_array_elements(madgpu._own_requests($1)) FROM gp_id OFFSET 0) AS own(pair)"
            )
            with request_files.offered(self.session, self._owner, envelopes):
                yield "r.envelope", _moved_to_keys(rows, "envelope"), SECRET

    async def _call(self, requests: Mapping[int, Request[Reply]], loans: Loans) -> dict[int, Reply]:
        if HELPER in requests:
            return await super()._call(requests, loans)
        payload = next(iter(requests.values())).to_message().payload
        async with self._sending(requests, loans) as (envelope, where, parameter):
            sql = f"SELECT madgpu._segment({envelope}, $4) FROM {where}"
            replies = dispatch.unpack(await self.session.blobs(sql, parameter, data=payload))
        if missing := requests.keys() - replies.keys():
            raise MadgpuError(
                f"the query plan took no request to {self.describe(min(missing))}; reset the "
                "planner's settings",
                errors.NOT_SUPPORTED,
            )
        return replies

    async def relay(
        self,
        requests: Mapping[int, Request[Outbox]],
        to: Collection[int],
        loans: Loans | None = None,
    ) -> None:
        keys = {segment_of(worker): await self._key(worker) for worker in to}
        async with self._sending(requests, loans or {}, keys) as (envelope, where, parameter):
            await self._move_packets(f"madgpu._fill_outbox({envelope})", where, parameter)

    async def _move_packets(self, outbox: str, where: str, parameter: str) -> None:
        packets = (
            "SELECT (packet ->> 0)::int4, madgpu._take_packet($2, packet) FROM"
            f" (SELECT json_array_elements({outbox}) FROM {where} OFFSET 0) AS listed(packet)"
        )
        # The query returns no rows. An aggregate could do the same, but the planner might move it
        # to the coordinator, and all the packets with it.
        sql = (
            "SELECT 1 FROM (SELECT madgpu._deliver_packet($2, r.data)"
            f" FROM {_moved_to_keys(packets, 'data')} OFFSET 0) AS t(failed) WHERE failed"
        )
        await self.session.rows(sql, parameter, SECRET)

    async def _hash_spreads(self, scan: Scan) -> bool:
        """Whether a hash of the rows would split them evenly. It keeps equal rows together."""
        if scan.is_exact or scan.splits != [{"among": len(scan.stream["workers"])}]:
            return False
        rows = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_WORKER * len(scan.stream["workers"]))
        source, _, hashed = _by_content(scan)
        sample = f"(SELECT {hashed} FROM {source} LIMIT {rows}) AS t(hash)"
        distinct = await self._scanned(
            f"SELECT pg_catalog.count(DISTINCT hash) FROM {sample}", scan
        )
        return bool(distinct >= _DISTINCT_SHARE * rows)

    async def _placed(self, scan: Scan) -> tuple[str, str, str]:
        """A FROM item, and over it the SQL of a row and of its worker's place in the stream."""
        source, row, hashed = scan.source.sql, scan.row, scan.hashed
        workers = len(scan.stream["workers"])
        if workers == 1:
            # The planner moves a view's rows only by a volatile key, so this cannot be a constant.
            hashed = "madgpu._hash('')"
        elif not hashed and await self._hash_spreads(scan):
            source, row, hashed = _by_content(scan)
        if hashed:
            return source, row, f"({hashed} & {2**31 - 1}) % {workers} + 1"
        # SQL cannot count rows without gathering them in one place, so Python takes the turns.
        split = "gp_segment_id + 1" if len(scan.splits or ()) > 1 else "1"
        return source, row, f"madgpu._destination(($2::text[])[{split}])"

    async def feed(self, scan: Scan) -> None:
        stream, splits = scan.stream, scan.splits
        last, source, more = f"madgpu._feed($1, {scan.row})", scan.source.sql, []
        if splits is not None:
            keys = ",".join([str(await self._key(worker)) for worker in stream["workers"]])
            source, row, place = await self._placed(scan)
            key = f"('{{{keys}}}'::int4[])[{place}]"
            source = _moved_to_keys(f"SELECT {key}, {row} FROM {source}", "fields")
            last = "madgpu._feed($1, r.fields) FILTER (WHERE r.key IS NOT NULL)"
            more = [[json.dumps([stream["marker"], each]) for each in splits]]
        sql = f"SELECT pg_catalog.encode({last}, 'hex') FROM {source}"
        batches = bytes.fromhex(await self._scanned(sql, scan, *more) or "")
        # An aggregate ends on the coordinator, so each segment's last few rows are sent back.
        marker = bytes.fromhex(stream["marker"])
        for batch in batches.split(batch_tag(marker))[1:]:
            worker, found, rest = batch.partition(marker)
            if found:
                await self.call({int(worker): Drain(found + rest)})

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
