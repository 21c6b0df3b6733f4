"""This host's settings, as `configure_host` last stored them."""

from __future__ import annotations

import json

from madgpu.db.runtime.configuration import HOSTS
from madgpu.db.runtime.session import Session
from madgpu.devices.host.settings import HostSettings


async def host_settings(session: Session, hostname: str) -> HostSettings:
    stored = await HOSTS.latest(session)
    return HostSettings.parse(json.dumps({**stored.get("*", {}), **stored.get(hostname, {})}))
