"""Gets one version of a model from its table into the caches of the hosts that will score it."""

from __future__ import annotations

import socket
from collections.abc import AsyncIterator
from typing import NoReturn

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import parse_table_name
from madgpu.db.coordinator.jobs.cluster import Cluster, cluster_for
from madgpu.db.coordinator.jobs.hosts import ask_hosts
from madgpu.db.coordinator.store import model_table
from madgpu.db.coordinator.store.model_table import Stored, StoredPretrained
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.db.segment import model_permits
from madgpu.protocol import PIECE_BYTES, requests
from madgpu.scorer.model_cache import ModelCache, header_line


def _unseen(table: Table) -> MadgpuError:
    return MadgpuError(
        f"model {table.sql} is empty, or newer than this statement's snapshot; run this again in a "
        "new transaction, or restore the model's rows",
        errors.SERIALIZATION_FAILURE,
    )


async def refuse(session: Session, name: str) -> NoReturn:
    """Raises the error that explains why a model's name got no ticket."""
    table = await catalog.existing(session, name, "model")
    await model_table.require_model(session, table)
    if session.greenplum and not session.process.dispatches:
        raise MadgpuError(
            f"a segment cannot read model {table.sql}, as it must in a trigger or a function, or "
            f"if the name is no constant; run ALTER TABLE {table.sql} SET DISTRIBUTED REPLICATED",
            errors.NOT_SUPPORTED,
        )
    raise _unseen(table)


async def _read(session: Session, ticket: str) -> Stored | StoredPretrained:
    oid = int(ticket.partition("/")[0])
    # This finds the table's current name, which the catalog may not show under this snapshot.
    name = await session.value("SELECT $1::oid::regclass::text", str(oid))
    schema, own = parse_table_name(name, "model")
    table = Table(schema or "pg_temp", own, oid, "r")
    await model_table.require_model(session, table)
    if await session.value("SELECT madgpu._version($1::oid)", str(oid)) != ticket:
        raise _unseen(table)
    return await model_table.read_any(session, table)


async def _file(stored: Stored | StoredPretrained) -> AsyncIterator[bytes]:
    # The history is left out, so that equal models share one file and one scorer.
    described = stored.model.to_json()
    if isinstance(stored, Stored):
        yield header_line({key: described[key] for key in ("encoding", "architecture", "compile")})
        pieces = stored.state(weights_only=True)
    else:
        yield header_line({"pretrained": {**described, "tag": None, "created_at": 0}})
        pieces = stored.state()
    async for piece in pieces:
        yield piece


async def provide_here(session: Session, ticket: str) -> str:
    """Puts the model in this host's cache, issues the role's permit, and returns the digest."""
    cache = ModelCache(session.installation.cache_dir)
    if permit := cache.permit(model_permits.permit_name(ticket)):
        digest = permit.digest
    else:
        digest = await cache.add_model(_file(await _read(session, ticket)))
    hostname = socket.gethostname()
    if session.process.dispatches:
        hostname = (await cluster_for(session)).coordinator
    await model_permits.issue(session, hostname, ticket, digest)
    return digest


async def _offer(cluster: Cluster, ticket: str, digest: str) -> list[str]:
    """Offers the model to the hosts, and returns the names of those that lack it."""
    verdicts = await ask_hosts(cluster, lambda name: requests.OfferModel(name, ticket, digest))
    return [name for name, verdict in verdicts.items() if not verdict.yes]


async def provide_to_segments(session: Session, ticket: str, digest: str) -> None:
    cluster, cache = await cluster_for(session), ModelCache(session.installation.cache_dir)
    lacking = await _offer(cluster, ticket, digest)
    for hostname in lacking:
        segment = min(each.content for each in cluster.segments if each.hostname == hostname)
        with cache.open_model(digest) as file:
            while piece := file.read(PIECE_BYTES):
                await cluster.call({segment: requests.SendModel(file.tell() - len(piece), piece)})
    if lacking and (lacking := await _offer(cluster, ticket, digest)):
        raise MadgpuError(
            f"the model did not reach host {lacking[0]} whole; remove {cache.directory} on the "
            "coordinator's host, and run this again",
            errors.NOT_READY,
        )
