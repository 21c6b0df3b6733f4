"""What a submission takes along from the session that submits it."""

from __future__ import annotations

import re

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.common.sql_names import quote
from madgpu.db.runtime import process
from madgpu.db.runtime.session import Session

# These describe a connection or a transaction, and the attempt has its own.
_LEFT_BEHIND = re.compile(
    r"application_name|client_.*|tcp_.*|transaction_.*|default_transaction_read_only|.*_timeout"
    r"|gp_role|gp_session_role|search_path|madgpu\..*"
)
# The role that a submission runs as may have other defaults for these than the submitter's login.
_ALWAYS_TAKEN = ("TimeZone", "DateStyle", "IntervalStyle")


async def callers_settings(session: Session) -> dict[str, str]:
    """By name, the settings that the caller, its client or its role has chosen."""
    rows = await session.rows(
        "SELECT name, setting FROM pg_settings WHERE context = ANY ($1::text[])"
        " AND (source IN ('session', 'client', 'user', 'database user')"
        " OR name = ANY ($2::text[]))"
        " UNION ALL SELECT name, current_setting(name) FROM unnest($3::text[]) AS custom(name)",
        ["user", "superuser"] if process.is_superuser() else ["user"],
        _ALWAYS_TAKEN,
        process.custom_setting_names(),
    )
    found = {row["name"]: row["setting"] for row in rows}
    found.update(session.overridden_settings())
    return {name: value for name, value in found.items() if not _LEFT_BEHIND.fullmatch(name)}


async def refuse_temporary_names(session: Session, statement: str) -> None:
    """Refuses a statement that names a temporary table which hides a permanent one.

    The submission's own connection would silently read the permanent table.
    """
    for row in await session.rows(
        "SELECT t.relname, nspname FROM pg_class t JOIN pg_class c ON c.relname = t.relname"
        " JOIN pg_namespace n ON n.oid = c.relnamespace WHERE t.relnamespace = pg_my_temp_schema()"
        " AND t.relkind IN ('r', 'v', 'p') AND c.oid <> t.oid AND nspname = ANY ($1::name[])",
        session.schemas,
    ):
        name = row["relname"]
        if re.search(rf'(?<![\w."])"?{re.escape(name)}(?![\w.])', statement, re.IGNORECASE):
            raise MadgpuError(
                f"{quote(name)} is a temporary table here, which a submission cannot see; store it "
                f"under another name, or write {quote(row['nspname'], name)} if you mean that",
                errors.NOT_SUPPORTED,
            )
