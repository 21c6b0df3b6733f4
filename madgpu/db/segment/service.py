"""What a segment does when the coordinator asks: probe its host, and run its worker.

Whoever may call `fit` may also send these requests by hand, so none is trusted. A worker's
address includes the connection and the role, which keeps each out of the others' workers.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace

import madgpu
from madgpu import errors
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError
from madgpu.host import checks, workers
from madgpu.host.cores import cpu_percent
from madgpu.host.inventory import take_inventory
from madgpu.host.leases import Leases
from madgpu.host.ledger import run_directory
from madgpu.host.settings import HostSettings
from madgpu.model.options import integer
from madgpu.placement.cluster import Host
from madgpu.placement.options import PLACEMENT_RULES
from madgpu.protocol import Header, Launch, Message

Replies = dict[int, Message]
Orders = Mapping[int, Header]

# These carry descriptors or decide a worker's life, so only this module sends them.
_NOT_FORWARDED = ("claim", "release", "quit", "stream", "lend", "adopt")
_INVENTORY_SECONDS = 10

_inventories: dict[tuple[str, HostSettings], tuple[float, Host]] = {}


def addresses(session: Session, crew: str) -> Callable[[int], str]:
    connection = "current_setting('gp_session_id')" if session.greenplum else "pg_backend_pid()"
    (row,) = session.rows(f"SELECT pg_catalog.{connection} AS connection, current_user AS role")
    owner = [crew, row["connection"], row["role"]]
    return lambda worker: (
        "madgpu-" + hashlib.sha256(json.dumps([*owner, worker]).encode()).hexdigest()[:32]
    )


@contextlib.contextmanager
def blaming(worker: int) -> Iterator[None]:
    """Marks an error with its worker, which the coordinator turns into a segment and a host."""
    try:
        yield
    except MadgpuError as error:
        raise MadgpuError(f"[worker {worker}] {error}", error.sqlstate) from None


def host_settings(session: Session, hostname: str) -> HostSettings:
    rows = session.rows("SELECT hostname, settings::pg_catalog.text FROM madgpu.host_settings")
    stored = {row["hostname"]: json.loads(row["settings"]) for row in rows}
    return HostSettings.parse(json.dumps({**stored.get("*", {}), **stored.get(hostname, {})}))


class SegmentService:
    """Serves one request, for this segment's worker or, on PostgreSQL, for several."""

    def __init__(self, session: Session, crew: str) -> None:
        self._session = session
        self._installation = session.installation
        self._address = addresses(session, crew)

    def serve(self, op: str, orders: Orders, payload: bytes) -> Replies:
        for_each = {
            "inventory": self._inventory,
            "loads": self._loads,
            "start": self._start,
            "share": self._share,
            "examine": self._examine,
        }
        if op == "stop":
            return self._stop(orders)
        if op not in for_each:
            return self._forward(op, orders, payload)
        replies = {}
        for worker, order in orders.items():
            with blaming(worker):
                replies[worker] = Message(for_each[op](worker, order))
        return replies

    def _forward(self, op: str, orders: Orders, payload: bytes) -> Replies:
        if op in _NOT_FORWARDED:
            raise MadgpuError(f"{op} cannot be sent to a worker", errors.NO_PRIVILEGE)
        by_address = {self._address(worker): worker for worker in orders}
        requests = {
            address: Message({"shard": worker, **orders[worker], "op": op}, payload)
            for address, worker in by_address.items()
        }
        try:
            replies = workers.exchange(requests, self._session.pause)
        except workers.WorkerLost as lost:
            with blaming(by_address[lost.address]):
                raise
        for address, reply in replies.items():
            with blaming(by_address[address]):
                reply.raise_if_error()
        return {by_address[address]: reply for address, reply in replies.items()}

    def _leases(self) -> Leases:
        return Leases(run_directory(self._installation))

    def _host(self, hostname: str, max_age: float = 0) -> Host:
        key = hostname, host_settings(self._session, hostname)
        taken, host = _inventories.get(key, (0.0, None))
        if host is None or time.monotonic() - taken >= max_age:
            loads = self._leases().loads()
            host = take_inventory(self._installation, *key, loads, self._session.pause)
            _inventories.clear()
            _inventories[key] = time.monotonic(), host
        return host

    def _inventory(self, worker: int, order: Header) -> Header:
        if order.get("cores_only"):
            settings = replace(host_settings(self._session, order["hostname"]), simulated_gpus=0)
            host = take_inventory(self._installation, "", settings, {}, self._session.pause)
            return {"host": replace(host, reason="").to_json()}
        percent = cpu_percent() if order.get("cpu_percent") else None
        return {"host": self._host(order["hostname"]).to_json(), "cpu_percent": percent}

    def _loads(self, worker: int, order: Header) -> Header:
        return {"loads": self._leases().loads()}

    def _start(self, worker: int, order: Header) -> Header:
        settings = host_settings(self._session, order["hostname"])
        backend = order["backend"]
        launch = Launch(
            backend=backend and PLACEMENT_RULES["backend"]("backend", backend),
            threads=integer(1, os.cpu_count() or 1)("threads", order["threads"]),
            cache_dir=self._installation.cache_dir,
            cache_mb=settings.cache_mb,
            idle_seconds=settings.idle_seconds,
        )
        address = self._address(worker)
        if order["gpu_uuid"]:
            return {"started": self._start_on_gpu(address, launch, order)}
        with contextlib.suppress(workers.WorkerLost):
            for threads in filter(None, (launch.threads, order.get("or_threads"))):
                claim = Message({"op": "claim", "launch": {**asdict(launch), "threads": threads}})
                if workers.ask(address, claim, self._session.pause).header["claimed"]:
                    return {"started": True}
        workers.start(self._installation, address, launch, None)
        return {"started": True}

    def _start_on_gpu(self, address: str, launch: Launch, order: Header) -> bool:
        host = self._host(order["hostname"], _INVENTORY_SECONDS)
        gpu = next((g for g in host.gpus if g.usable and g.uuid == order["gpu_uuid"]), None)
        if gpu is None:
            raise MadgpuError(
                f"{order['gpu_uuid']} is not among this segment's usable GPUs; see madgpu.gpus, "
                "and give all the segments of a host the same CUDA_VISIBLE_DEVICES",
                errors.NO_RESOURCES,
            )
        fraction = PLACEMENT_RULES["gpu_fraction"]("gpu_fraction", order["fraction"])
        most = int(fraction * gpu.memory_mb)
        launch = replace(
            launch,
            gpu_uuid=gpu.uuid,
            simulated=gpu.simulated,
            memory_mb=gpu.memory_mb,
            memory_limit_mb=integer(1, most)("memory_limit_mb", order["memory_limit_mb"]),
        )
        lease = self._leases().take(gpu.uuid, fraction, int(order["job_id"]))
        if lease is None:
            return False
        with contextlib.closing(lease):
            workers.start(self._installation, address, launch, lease.fileno())
        return True

    def _stop(self, orders: Orders) -> Replies:
        """Ends the workers, but for those that may, and can, wait for the next job."""
        release = {
            self._address(w): Message({"op": "release"}) for w in orders if orders[w]["keep"]
        }
        kept = set()
        try:
            with contextlib.suppress(workers.WorkerLost):
                replies = workers.exchange(release, self._session.pause)
                kept = {address for address, reply in replies.items() if reply.header.get("kept")}
        finally:
            workers.stop({self._address(worker) for worker in orders} - kept)
            self._leases().sweep()
        return {}

    def _share(self, worker: int, order: Header) -> Header:
        dataset = {"dataset": order["dataset"]}
        pause = self._session.pause
        lent = workers.ask(
            self._address(order["lender"]), Message({**dataset, "op": "lend"}), pause
        )
        try:
            lent.header.update(dataset, op="adopt")
            return workers.ask(self._address(worker), lent, pause).header
        finally:
            os.close(lent.descriptors[0])

    def _examine(self, worker: int, order: Header) -> Header:
        host = self._host(order["hostname"]) if order["computes"] else None
        backend = PLACEMENT_RULES["backend"]("backend", order["backend"])
        address = f"madgpu-{secrets.token_hex(16)}"
        found = checks.examine(self._installation, host, backend, address, self._session.pause)
        return {"checks": [asdict(check) for check in found]}


def serve_dispatched(session: Session, request_json: str, payload: bytes | None) -> Message | None:
    """The coordinator's request as Greenplum delivers it: to all segments, meant for some."""
    request = json.loads(request_json)
    own = request["to"].get(str(session.content))
    if own is None:
        return None
    if request["version"] != madgpu.__version__:
        raise MadgpuError(
            f"the coordinator has madgpu {request['version']} but this host has "
            f"{madgpu.__version__}; run madgpu install on every host, and reconnect",
            errors.NOT_READY,
        )
    orders = {session.content: {**request["arguments"], **own}}
    replies = SegmentService(session, request["crew"]).serve(request["op"], orders, payload or b"")
    return replies.get(session.content)
