"""The SQL functions that set each role's limits and report what it has used."""

from __future__ import annotations

import json

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.db.coordinator.jobs import registry
from madgpu.db.coordinator.jobs.roles import require_superuser
from madgpu.db.runtime.configuration import ROLES
from madgpu.db.runtime.session import Row, Session
from madgpu.devices.host.timeline import gpu_uuids
from madgpu.devices.placement.roles import RoleSettings


async def configure_role(session: Session, role: str | None, settings: str | None) -> None:
    require_superuser("configure a role")
    RoleSettings.parse(settings)
    given = {k: v for k, v in (json.loads(settings or "null") or {}).items() if v is not None}
    known = ["*", *(row["rolname"] for row in await session.rows("SELECT rolname FROM pg_roles"))]
    if role is None or (given and role not in known):
        raise MadgpuError(f"there is no role {role!r}{suggestion(str(role), known)}")
    await ROLES.store(session, role, given)


async def usage(session: Session) -> list[Row]:
    jobs = await registry.ended(session)
    # A job that an earlier version recorded has no periods, so its GPUs are unknown.
    return [
        {**job, "gpu_uuids": gpu_uuids(job["periods"])} if "periods" in job else job for job in jobs
    ]
