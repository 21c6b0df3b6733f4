"""What the caller's role may have, and the submission that the call belongs to."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from madgpu.db.runtime import process
from madgpu.db.runtime.session import Session
from madgpu.errors import NO_PRIVILEGE, MadgpuError
from madgpu.model import submissions
from madgpu.model.options import parse_options
from madgpu.placement.options import Placement
from madgpu.placement.roles import RoleSettings


def require_superuser(action: str) -> None:
    # No query, whose result a caller who runs the driver by hand could falsify.
    if not process.is_superuser():
        raise MadgpuError(f"only a superuser may {action}", NO_PRIVILEGE)


async def role_settings(session: Session) -> RoleSettings:
    rows = await session.rows(
        "SELECT role, settings FROM madgpu.role_settings WHERE role IN ('*', current_user::text)"
        " ORDER BY role <> '*'"
    )
    merged = {key: value for row in rows for key, value in row["settings"].items()}
    return RoleSettings.parse(json.dumps(merged))


async def within_cap(session: Session, placement: Placement) -> Placement:
    return replace(placement, role_max_gpus=(await role_settings(session)).max_gpus)


@dataclass(frozen=True)
class Submission:
    id: int = 0
    priority: int = 0
    submitted_at: int = 0

    @classmethod
    def this(cls) -> Submission | None:
        """None in the foreground."""
        text = process.setting(submissions.SETTING)
        return cls(**parse_options(text, submissions.SETTING_RULES, "setting")) if text else None
