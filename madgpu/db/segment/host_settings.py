"""This host's settings, as `configure_host` last stored them."""

from __future__ import annotations

import json

from madgpu.db.runtime.configuration import HOSTS, Settings
from madgpu.db.runtime.session import Session
from madgpu.devices.host.settings import HostSettings


async def host_settings(session: Session, hostname: str) -> HostSettings:
    return HostSettings.parse(settings_json(await HOSTS.latest(session), hostname))


def settings_json(stored: dict[str, Settings], hostname: str) -> str:
    """A host's own settings, laid over those of the host "*"."""
    return json.dumps({**stored.get("*", {}), **stored.get(hostname, {})})
