"""Fetches a worker's result rows for the statement that stores them."""

from __future__ import annotations

from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.devices.host import workers
from madgpu.protocol import requests


async def next_lines(session: Session, secret: str, worker: int) -> list[str]:
    """The next result rows, as literals. The list is empty when none are left."""
    address = (await Owner.of(session, secret)).address(worker)
    with blaming(worker):
        lines = (await workers.ask(address, requests.FetchRows(), session.pause)).payload
    return lines.decode().split("\0") if lines else []
