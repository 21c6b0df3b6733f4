"""A model's table: row 0 describes it, and the rows after it hold its state in pieces."""

from __future__ import annotations

import json
import secrets
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.model.description import Json, Model
from madgpu.model.pretrained.description import Pretrained
from madgpu.worker.workloads.keras.messages.training import Built

FORMAT = 3
_COLUMNS = "madgpu_format integer, piece integer, revision text, info json, data bytea"
_LOCK_CLASS = 0x6D616467
# On Greenplum each segment has a copy of a model up to this size, so that a trigger can read it.
_LARGEST_REPLICATED_BYTES = 8 * 2**20


async def model_tables(session: Session) -> list[Table]:
    """Returns the tables of the models that the caller can read."""
    rows = await session.rows(
        "SELECT n.nspname, c.relname, c.oid::int8 AS id FROM pg_attribute m"
        " JOIN pg_class c ON c.oid = m.attrelid JOIN pg_namespace n ON n.oid = c.relnamespace"
        " WHERE m.attname = 'madgpu_format' AND madgpu._is_model(m.attrelid)"
        " AND has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE')"
        " AND NOT pg_is_other_temp_schema(n.oid) ORDER BY 1, 2"
    )
    return [Table(row["nspname"], row["relname"], row["id"], "r") for row in rows]


async def require_model(session: Session, table: Table) -> None:
    if not await catalog.is_model(session, table):
        raise MadgpuError(
            f"{table.sql} is not a madgpu model, or has gained a constraint, a policy or an index "
            "on an expression; see madgpu.models, or choose another name",
            errors.WRONG_OBJECT,
        )


async def lock_model(session: Session, name: str | None) -> Table:
    """Locks the model's table, so that it cannot be dropped until the transaction ends.

    Other transactions may still replace its rows.
    """
    table = await catalog.existing(session, name, "model")
    return await _locked(session, table, "ACCESS SHARE")


async def _locked(session: Session, table: Table, mode: str) -> Table:
    await require_model(session, table)
    await session.change(f"LOCK TABLE ONLY {table.sql} IN {mode} MODE")
    # The transaction that last held the lock may have replaced the table with another one.
    await session.new_snapshot()
    table = await catalog.existing(session, table.sql, "model")
    await require_model(session, table)
    return table


@dataclass
class _State:
    """A model's state. It must be read under the same snapshot as the model's description."""

    session: Session
    table: Table
    pieces: int
    checksum: int

    async def require_unchanged(self) -> None:
        """Call it after a new snapshot, under which another transaction's model may be there."""
        if (await read_any(self.session, self.table)).checksum != self.checksum:
            raise MadgpuError(
                f"model {self.table.sql} was replaced while this statement started; run it again",
                errors.SERIALIZATION_FAILURE,
            )

    async def _state(self, weights_bytes: int, weights_only: bool) -> AsyncIterator[bytes]:
        """Yields the state in pieces, and then verifies its checksum.

        Every piece is read even with `weights_only`, because the checksum covers them all.
        """
        checksum, left = 0, weights_bytes
        for number in range(1, self.pieces + 1):
            found = await self.session.blobs(
                f"SELECT data FROM ONLY {self.table.sql} WHERE piece = {number} LIMIT 2"
            )
            if len(found) != 1 or not (piece := found[0]):
                raise _damaged(self.table, f"piece {number} is missing or doubled")
            checksum = zlib.crc32(piece, checksum)
            if not weights_only or left > 0:
                yield piece[:left] if weights_only else piece
            left -= len(piece)
        if checksum != self.checksum or left > 0 or weights_bytes < 0:
            raise _damaged(self.table, "its weights do not match their checksum")


@dataclass
class StoredPretrained(_State):
    model: Pretrained

    @property
    def version(self) -> object:
        """JSON that changes whenever the model's answers may."""
        return [self.checksum, self.model.revision, self.model.files, self.model.kind]

    def state(self) -> AsyncIterator[bytes]:
        return self._state(self.model.weights_bytes, weights_only=False)


@dataclass
class Stored(_State):
    """A Keras model."""

    model: Model

    @classmethod
    async def named(cls, session: Session, name: str | None) -> Stored:
        return await cls.read(session, await lock_model(session, name))

    @classmethod
    async def read(cls, session: Session, table: Table) -> Stored:
        stored = await read_any(session, table)
        if isinstance(stored, StoredPretrained):
            raise MadgpuError(
                f"model {table.sql} is a pretrained one, which cannot be trained further or "
                "exported; train a model on its vectors from embed, or move it with pg_dump",
                errors.NOT_SUPPORTED,
            )
        return stored

    @property
    def version(self) -> object:
        """JSON that changes whenever the model's answers may."""
        model = self.model
        return [self.checksum, model.encoding.to_json(), model.architecture, model.compile]

    def state(self, weights_only: bool = False) -> AsyncIterator[bytes]:
        return self._state(self.model.weights_bytes, weights_only)

    def require_weights_for(self, built: Built) -> None:
        """Refuses a model that lacks weights, since a worker would keep its random initial ones."""
        if built.weights_bytes and not self.model.weights_bytes:
            raise _damaged(self.table, "it has no weights, though its network needs some")


async def read_any(
    session: Session, table: Table, guarded: bool = False
) -> Stored | StoredPretrained:
    """Reads the description of a model of either kind."""
    rows = await session.rows(
        f"SELECT madgpu_format, info::text FROM ONLY {table.sql} WHERE piece = 0 LIMIT 2",
        guarded=guarded,
    )
    if rows and (rows[0]["madgpu_format"] or 0) > FORMAT:
        raise MadgpuError(
            f"model {table.sql} is in format {rows[0]['madgpu_format']}, but this madgpu reads "
            f"formats up to {FORMAT}; upgrade madgpu",
            errors.NOT_SUPPORTED,
        )
    try:
        (row,) = rows
        info = json.loads(row["info"])
        state = session, table, int(info["pieces"]), info["checksum"]
        if "pretrained" in info:
            return StoredPretrained(*state, Pretrained.from_json(info["pretrained"]))
        return Stored(*state, Model.from_json(info["model"]))
    except (MadgpuError, ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as e:
        raise _damaged(table, f"its description is not valid ({e})") from None


def _damaged(table: Table, cause: str) -> MadgpuError:
    return MadgpuError(
        f"model {table.sql} is damaged: {cause}; restore its table, or make it again with replace",
        errors.WRONG_OBJECT,
    )


@dataclass
class Slot:
    """The table to which this call will write a model.

    It is claimed before the work starts, so that the write neither fails nor waits for a lock.
    """

    session: Session
    table: Table
    name: str
    is_new: bool

    @classmethod
    async def claim(
        cls, session: Session, name: str | None, replace: bool = False, warm_start: bool = False
    ) -> Slot:
        if replace and warm_start:
            raise MadgpuError("give either replace, to start afresh, or warm_start, to go on")
        place = catalog.existing if warm_start else catalog.target
        found = await catalog.find(session, name, "model") if replace else None
        table = found or await place(session, name, "model")
        await catalog.require_writable(session, table)
        await _wait_for_other_writers(session, table)
        table = await place(session, table.sql, "model")
        if is_new := table.oid is None:
            await _create(session, table)
            await session.new_snapshot()
            table = await catalog.existing(session, table.sql, "model")
        else:
            await _require_replaceable(session, table, replace or warm_start)
            # Readers go on seeing the old model.
            table = await _locked(session, table, "EXCLUSIVE")
        return cls(session, table, await display_name(session, table), is_new)

    async def write(self, model: Model, state: AsyncIterable[bytes]) -> None:
        """Rewrites the rows in place, so that the table keeps its owner and its grants."""
        await self.empty(model.weights_bytes)
        revision, checksum, pieces = secrets.token_hex(8), 0, 0
        async for piece in state:
            checksum, pieces = zlib.crc32(piece, checksum), pieces + 1
            await self.session.change(self._insert(f"{pieces}, $1, NULL, $4"), revision, data=piece)
        await self.describe({"model": model.to_json()}, revision, pieces, checksum)

    def _insert(self, values: str) -> str:
        columns = "madgpu_format, piece, revision, info, data"
        return f"INSERT INTO {self.table.sql} ({columns}) VALUES ({FORMAT}, {values})"

    async def empty(self, weights_bytes: int) -> None:
        """Prepares the table for a model of this size."""
        session, table = self.session, self.table.sql
        if session.greenplum and self.is_new and weights_bytes > _LARGEST_REPLICATED_BYTES:
            await session.change(f"ALTER TABLE {table} SET DISTRIBUTED BY (piece)")
        await session.change(f"DELETE FROM ONLY {table}")

    async def describe(self, model: Json, revision: str, pieces: int, checksum: int) -> None:
        info = json.dumps({**model, "pieces": pieces, "checksum": checksum})
        await self.session.change(self._insert("0, $1, $2::json, NULL"), revision, info)


async def _wait_for_other_writers(session: Session, table: Table) -> None:
    """Makes transactions that write a model of one name take turns, even before it has a table."""
    if table.is_temporary:
        return
    key = f"({_LOCK_CLASS}, hashtext($1::name || '.' || $2::name))"
    if not await session.value(f"SELECT pg_try_advisory_xact_lock{key}", table.schema, table.name):
        session.notice(f"waiting for another transaction that writes {table.sql}")
        await session.rows(f"SELECT pg_advisory_xact_lock{key}::text", table.schema, table.name)
    await session.new_snapshot()


async def _create(session: Session, table: Table) -> None:
    # Pieces are read one at a time, so the table is a heap whatever the cluster's default storage.
    layout = " WITH (appendonly = false) DISTRIBUTED REPLICATED" if session.greenplum else ""
    await session.change(f"CREATE TABLE {table.sql} ({_COLUMNS}){layout}")
    # Weights do not compress, and trying is slow.
    await session.change(f"ALTER TABLE {table.sql} ALTER data SET STORAGE EXTERNAL")


async def _require_replaceable(session: Session, table: Table, asked: bool) -> None:
    await require_model(session, table)
    if not asked:
        raise MadgpuError(
            f'model {table.sql} already exists; give the option {{"replace": true}} to '
            'start afresh, or {"warm_start": true} to train it further',
            errors.DUPLICATE_TABLE,
        )
    if not await session.value(
        "SELECT has_table_privilege($1::oid, 'INSERT') AND has_table_privilege($1::oid, 'DELETE')",
        str(table.oid),
    ):
        raise MadgpuError(
            f"changing model {table.sql} takes INSERT and DELETE on its table", errors.NO_PRIVILEGE
        )


async def display_name(session: Session, table: Table) -> str:
    sql = "SELECT quote_ident($1) || '.' || quote_ident($2)"
    return str(await session.value(sql, table.schema, table.name))
