"""Fetches a worker's predictions for the statement that stores them."""

from __future__ import annotations

from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.host import workers
from madgpu.protocol import requests


async def next_lines(session: Session, secret: str, worker: int, keeps: bool) -> list[str]:
    """Some of the output table's rows, as literals. None are left once this is empty."""
    address = (await Owner.of(session, secret)).address(worker)
    with blaming(worker):
        lines = (await workers.ask(address, requests.Predict(keeps), session.pause)).payload
    return lines.decode().split("\0") if lines else []
