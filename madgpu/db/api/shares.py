"""What each role may have, and what it has used."""

from __future__ import annotations

import json

from madgpu.db.coordinator import jobs
from madgpu.db.coordinator.roles import require_superuser
from madgpu.db.runtime.session import Row, Session
from madgpu.errors import MadgpuError, suggestion
from madgpu.placement.roles import RoleSettings


async def configure_role(session: Session, role: str | None, settings: str | None) -> None:
    require_superuser("configure a role")
    RoleSettings.parse(settings)
    given = {k: v for k, v in (json.loads(settings or "null") or {}).items() if v is not None}
    known = ["*", *(row["rolname"] for row in await session.rows("SELECT rolname FROM pg_roles"))]
    if role is None or (given and role not in known):
        raise MadgpuError(f"there is no role {role!r}{suggestion(str(role), known)}")
    await session.change("LOCK madgpu.role_settings IN EXCLUSIVE MODE")
    await session.change("DELETE FROM madgpu.role_settings WHERE role = $1", role)
    if given:
        sql = "INSERT INTO madgpu.role_settings VALUES ($1, $2::jsonb)"
        await session.change(sql, role, json.dumps(given))


async def usage(session: Session) -> list[Row]:
    return await jobs.ended(session)
