"""The limits of the caller's role, and the submission that the call belongs to."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.common import submissions
from madgpu.common.errors import NO_PRIVILEGE, MadgpuError
from madgpu.common.options import parse_options
from madgpu.db.runtime import process
from madgpu.db.runtime.configuration import ROLES
from madgpu.db.runtime.session import Session
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.roles import Allowance

_submitting_login: list[int] = []


def require_superuser(action: str) -> None:
    # This runs no query, because a caller who steps the driver by hand could falsify its result.
    if not process.is_superuser():
        raise MadgpuError(f"only a superuser may {action}", NO_PRIVILEGE)


def charge_to(login: int) -> None:
    """Charges this connection's jobs to the login whose submission it runs."""
    _submitting_login[:] = [login]


@dataclass(frozen=True)
class Caller:
    # The role that is charged. It is the one that logged in, so that SET ROLE escapes no limit. A
    # superuser's jobs are charged to the role that it acts as.
    login: str
    login_id: int
    # The role that the call runs as, which is current_user.
    acting: str

    @classmethod
    async def of(cls, session: Session) -> Caller:
        login = _submitting_login[0] if _submitting_login else process.login_id()
        (row,) = await session.rows(
            "SELECT rolname, oid::int8, current_user FROM pg_roles"
            f" WHERE oid = {login} AND NOT rolsuper OR rolname = current_user"
            f" ORDER BY oid = {login} DESC LIMIT 1"
        )
        return cls(*row.values())

    async def allowance(self, session: Session) -> Allowance:
        return Allowance.of(await ROLES.latest(session), self.login, self.acting)


async def within_cap(session: Session, placement: Placement) -> Placement:
    caller = await Caller.of(session)
    return (await caller.allowance(session)).applied_to(placement)


@dataclass(frozen=True)
class Submission:
    id: int = 0
    # None means the role's own priority.
    priority: int | None = None
    submitted_at: int = 0

    @classmethod
    def this(cls) -> Submission | None:
        """The submission that this connection runs, or None for an ordinary call."""
        text = process.setting(submissions.SETTING)
        return cls(**parse_options(text, submissions.SETTING_RULES, "setting")) if text else None


def job_priority(allowance: Allowance) -> int:
    submission = Submission.this()
    if submission is None or submission.priority is None:
        return allowance.priority
    return min(allowance.priority, submission.priority)
