"""A host's settings, and its record of which role may score which version of a model."""

from __future__ import annotations

import json

from madgpu.db.runtime.configuration import HOSTS
from madgpu.db.runtime.process import database_id, role_id
from madgpu.db.runtime.session import Session
from madgpu.host.memory import Memory
from madgpu.host.model_cache import ModelCache, Receipt, name_for
from madgpu.host.settings import HostSettings


async def host_settings(session: Session, hostname: str) -> HostSettings:
    stored = await HOSTS.latest(session)
    return HostSettings.parse(json.dumps({**stored.get("*", {}), **stored.get(hostname, {})}))


def receipt_name(ticket: str) -> str:
    return name_for(database_id(), role_id(), ticket)


async def issue(session: Session, hostname: str, ticket: str, digest: str) -> None:
    settings = await host_settings(session, hostname)
    receipt = Receipt(digest, Memory.of_host().scoring_mb(settings), settings.scoring_idle_seconds)
    ModelCache(session.installation.cache_dir).add_receipt(receipt_name(ticket), receipt)
