"""Gets a psycopg connection from the argument of `connect`, and decides who closes it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo

from madgpu.client.spelling import either
from madgpu.common.errors import MadgpuError

CONNECTION_FAILURE = "08006"


@dataclass(frozen=True)
class Link:
    connection: psycopg.Connection[Any]
    # Ends the client's use of the connection. It does nothing if the connection is the caller's.
    close: Callable[[], None] = lambda: None
    # Runs before each use of the connection.
    before_use: Callable[[], None] = lambda: None


def chosen_dsn(dsn: str) -> str:
    # No PG* variable can hold a whole connection string, such as the one that `up` prints.
    return dsn or os.environ.get("MADGPU_DSN", "")


def open_connection(dsn: str) -> psycopg.Connection[Any]:
    try:
        return psycopg.connect(
            chosen_dsn(dsn),
            autocommit=True,
            client_encoding="utf8",
            fallback_application_name="madgpu",
        )
    except psycopg.Error as error:
        raise MadgpuError(
            f"cannot connect: {str(error).strip()}\nGive a connection string "
            f"{either('to connect()', 'with --dsn')}, or set MADGPU_DSN or the PG* variables; "
            "madgpu up starts a private server",
            CONNECTION_FAILURE,
        ) from error


def link_to(target: Any) -> Link:
    if isinstance(target, str):
        connection = open_connection(target)
        return Link(connection, close=connection.close)
    if isinstance(target, psycopg.Connection):
        return Link(target)
    if sqlalchemy := sys.modules.get("sqlalchemy"):
        try:
            if isinstance(target, sqlalchemy.engine.Engine):
                return _from_engine(target)
            if isinstance(target, sqlalchemy.engine.Connection):
                return _from_connection(target)
        except sqlalchemy.exc.SQLAlchemyError as error:
            raise MadgpuError(f"cannot connect: {error}", CONNECTION_FAILURE) from error
    kind = type(target)
    raise MadgpuError(
        f"cannot connect with a {kind.__module__}.{kind.__name__}; pass a connection string, "
        "a psycopg 3 Connection, or a SQLAlchemy Engine or Connection"
    )


def _from_engine(engine: Any) -> Link:
    if engine.driver == "psycopg":
        # SQLAlchemy undoes the isolation level when the connection returns to its pool.
        pooled = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        link = _from_connection(pooled)
        return Link(link.connection, close=pooled.close, before_use=link.before_use)
    if engine.driver == "psycopg2":
        # The URL alone would lack the engine's connect_args.
        with closing(engine.connect()) as pooled:
            info = pooled.connection.driver_connection.info
            dsn = make_conninfo(pooled.connection.driver_connection.dsn, password=info.password)
        return link_to(dsn)
    raise MadgpuError(
        f"the engine's driver is {engine.driver}; create it with a postgresql+psycopg:// URL"
    )


def _from_connection(outer: Any) -> Link:
    if outer.engine.driver != "psycopg":
        raise MadgpuError(
            f"the client cannot join a transaction of the driver {outer.engine.driver}; create the "
            "engine with a postgresql+psycopg:// URL, or pass the engine instead of its connection"
        )
    connection = outer.connection.driver_connection

    def before_use() -> None:
        # By now the pool may have given the psycopg connection to someone else.
        if outer.closed or outer.invalidated:
            raise MadgpuError(
                "the SQLAlchemy connection is closed; call madgpu.connect() with an open one",
                CONNECTION_FAILURE,
            )
        # SQLAlchemy's commit() does nothing unless it knows that a transaction has begun.
        if not connection.autocommit and not outer.in_transaction():
            outer.begin()

    return Link(connection, before_use=before_use)
