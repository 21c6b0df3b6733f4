"""Entry point of a worker: `python -m madgpu.worker VERSION BACKEND_PID ORDERS`."""

from __future__ import annotations

import json
import socket
import sys
from typing import NoReturn

from madgpu.protocol import Launch
from madgpu.worker import life


def main(version: str, backend_pid: str, orders_json: str) -> NoReturn:
    """The process id is there for `ps` to show."""
    orders = json.loads(orders_json)
    life.spare_the_server()
    life.exit_with_peer(orders["backend"])
    life.require_version(version)
    # Imported last: NumPy takes a while, and the backend may die meanwhile.
    from madgpu.worker.server import Server

    listener = socket.socket(fileno=orders["listener"])
    Server(Launch(**orders["launch"]), orders["lease"]).serve(listener)


if __name__ == "__main__":
    main(*sys.argv[1:])
