"""A host's record of which role may score which version of a model."""

from __future__ import annotations

from madgpu.db.runtime.process import database_id, role_id
from madgpu.db.runtime.session import Session
from madgpu.db.segment.host_settings import host_settings
from madgpu.devices.host.memory import Memory
from madgpu.scorer.model_cache import ModelCache, Permit, name_for


def permit_name(ticket: str) -> str:
    return name_for(database_id(), role_id(), ticket)


async def issue(session: Session, hostname: str, ticket: str, digest: str) -> None:
    settings = await host_settings(session, hostname)
    permit = Permit(digest, Memory.of_host().scoring_mb(settings), settings.scoring_idle_seconds)
    ModelCache(session.installation.cache_dir).add_permit(permit_name(ticket), permit)
