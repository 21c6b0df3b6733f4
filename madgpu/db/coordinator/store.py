"""A model's table: row 0 describes it, and the rows after it hold its state in pieces."""

from __future__ import annotations

import json
import secrets
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from madgpu import errors
from madgpu.db.runtime import catalog
from madgpu.db.runtime.catalog import Table
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.model.description import Model

FORMAT = 1
_COLUMNS = "madgpu_format integer, piece integer, revision text, info json, data bytea"
_LOCK_CLASS = 0x6D616467


def model_tables(session: Session, only: Table | None = None) -> list[Table]:
    """Plain tables with a model's columns.

    Reading anything else could run its author's code with the reader's rights. That includes the
    expressions of indexes, constraints and statistics, which the planner evaluates.
    """
    plain = (
        "c.relchecks = 0 AND NOT EXISTS (SELECT 1 FROM pg_index WHERE indrelid = c.oid"
        " AND (indexprs IS NOT NULL OR indpred IS NOT NULL))"
    )
    if session.version < 90500:
        plain += " AND c.relstorage <> 'x'"
    else:
        plain += (
            " AND NOT c.relrowsecurity AND NOT c.relispartition"
            " AND NOT EXISTS (SELECT 1 FROM pg_statistic_ext WHERE stxrelid = c.oid)"
            " AND NOT EXISTS (SELECT 1 FROM pg_attrdef WHERE adrelid = c.oid)"
        )
    rows = session.rows(
        "SELECT n.nspname, c.relname, c.oid::int8 AS id FROM pg_attribute m"
        " JOIN pg_class c ON c.oid = m.attrelid JOIN pg_namespace n ON n.oid = c.relnamespace"
        f" WHERE m.attname = 'madgpu_format' AND c.relkind = 'r' AND {plain}"
        + (
            f" AND c.oid = {only.oid}"
            if only
            else " AND has_table_privilege(c.oid, 'SELECT')"
            " AND has_schema_privilege(n.oid, 'USAGE') AND NOT pg_is_other_temp_schema(n.oid)"
        )
        + " AND (SELECT count(*) FROM pg_attribute a WHERE a.attrelid = c.oid"
        "   AND a.attname || ' ' || format_type(a.atttypid, -1) = ANY ($1)) = 5 ORDER BY 1, 2",
        _COLUMNS.split(", "),
    )
    return [Table(row["nspname"], row["relname"], row["id"], "r") for row in rows]


def _require_model(session: Session, table: Table) -> None:
    if not model_tables(session, table):
        raise MadgpuError(
            f"{table.sql} is not a madgpu model, or has gained a constraint, a policy or an index "
            "on an expression; see madgpu.models, or choose another name",
            errors.WRONG_OBJECT,
        )


@dataclass
class Stored:
    session: Session
    table: Table
    model: Model
    revision: str
    pieces: int
    checksum: int

    @classmethod
    def named(cls, session: Session, name: str | None) -> Stored:
        table = catalog.existing(session, name, "model")
        _require_model(session, table)
        return cls.read(session, table)

    @classmethod
    def read(cls, session: Session, table: Table) -> Stored:
        rows = session.rows(
            f"SELECT madgpu_format, revision, info::text FROM ONLY {table.sql}"
            " WHERE piece = 0 LIMIT 2"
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
            model = Model.from_json(info["model"])
            return cls(
                session, table, model, row["revision"], int(info["pieces"]), info["checksum"]
            )
        except (
            MadgpuError,
            ArithmeticError,
            LookupError,
            TypeError,
            ValueError,
            RecursionError,
        ) as e:
            raise _damaged(table, f"its description is not valid ({e})") from None

    def state(self, weights_only: bool = False) -> Iterator[bytes]:
        """Every piece is read, so that the checksum vouches for the ones that are used."""
        checksum, left = 0, self.model.weights_bytes
        for number in range(1, self.pieces + 1):
            rows = self.session.rows(
                f"SELECT revision, data FROM ONLY {self.table.sql} WHERE piece = {number} LIMIT 2"
            )
            if rows and rows[0]["revision"] != self.revision:
                raise MadgpuError(
                    f"model {self.table.sql} was replaced during this statement; run it again",
                    errors.SERIALIZATION_FAILURE,
                )
            if len(rows) != 1 or not rows[0]["data"]:
                raise _damaged(self.table, f"piece {number} is missing or doubled")
            piece = rows[0]["data"]
            checksum = zlib.crc32(piece, checksum)
            if not weights_only or left > 0:
                yield piece[:left] if weights_only else piece
            left -= len(piece)
        if checksum != self.checksum or left > 0 or self.model.weights_bytes <= 0:
            raise _damaged(self.table, "its weights do not match their checksum")


def _damaged(table: Table, cause: str) -> MadgpuError:
    return MadgpuError(
        f"model {table.sql} is damaged: {cause}; restore its table, or train it again with replace",
        errors.WRONG_OBJECT,
    )


class Slot:
    """The place of a model that this statement will write. It is claimed before the work starts."""

    def __init__(
        self, session: Session, name: str | None, replace: bool = False, warm_start: bool = False
    ) -> None:
        if replace and warm_start:
            raise MadgpuError("give either replace, to start afresh, or warm_start, to go on")
        self._session = session
        place = catalog.existing if warm_start else catalog.target
        found = catalog.find(session, name, "model") if replace else None
        self.table = found or place(session, name, "model")
        self._lock()
        self.table = catalog.target(session, self.table.sql, "model")
        if self.table.oid is None:
            self._create()
            return
        _require_model(session, self.table)
        if not (replace or warm_start):
            raise MadgpuError(
                f'model {self.table.sql} already exists; give the option {{"replace": true}} to '
                'start afresh, or {"warm_start": true} to train it further',
                errors.DUPLICATE_TABLE,
            )
        if not session.value(
            "SELECT has_table_privilege($1::oid, 'INSERT')"
            " AND has_table_privilege($1::oid, 'DELETE')",
            self.table.oid,
        ):
            raise MadgpuError(
                f"changing model {self.table.sql} takes INSERT and DELETE on its table",
                errors.NO_PRIVILEGE,
            )

    def _lock(self) -> None:
        """Writers of one name take turns. Readers go on seeing the old model."""
        if self.table.schema.startswith("pg_temp"):
            return
        key = f"({_LOCK_CLASS}, hashtext($1::name || '.' || $2::name))"
        name = self.table.schema, self.table.name
        if not self._session.value(f"SELECT pg_try_advisory_xact_lock{key}", *name):
            self._session.notice(f"waiting for another transaction that writes {self.table.sql}")
            self._session.rows(f"SELECT pg_advisory_xact_lock{key}", *name)

    def _create(self) -> None:
        session = self._session
        # One piece is read at a time, and from a heap whatever the cluster's default storage.
        layout = " WITH (appendonly = false) DISTRIBUTED BY (piece)" * session.greenplum
        session.rows(f"CREATE TABLE {self.table.sql} ({_COLUMNS}){layout}")
        # Weights do not compress, and trying is slow.
        session.rows(f"ALTER TABLE {self.table.sql} ALTER data SET STORAGE EXTERNAL")
        self.table = catalog.existing(session, self.table.sql, "model")

    @property
    def name(self) -> str:
        return display_name(self._session, self.table)

    def write(self, model: Model, state: Iterable[bytes]) -> None:
        """Rewrites the rows in place, so that the table keeps its owner and its grants."""
        session, table, revision = self._session, self.table.sql, secrets.token_hex(8)
        insert = (
            f"INSERT INTO {table} (madgpu_format, piece, revision, info, data) VALUES ({FORMAT}"
        )
        session.rows(f"DELETE FROM ONLY {table}")
        checksum = pieces = 0
        for pieces, piece in enumerate(state, 1):
            checksum = zlib.crc32(piece, checksum)
            session.rows(f"{insert}, {pieces}, $1, NULL, $2)", revision, piece)
        info = {"model": model.to_json(), "pieces": pieces, "checksum": checksum}
        session.rows(f"{insert}, 0, $1, $2::json, NULL)", revision, json.dumps(info))


def display_name(session: Session, table: Table) -> str:
    sql = "SELECT quote_ident($1) || '.' || quote_ident($2)"
    return str(session.value(sql, table.schema, table.name))
