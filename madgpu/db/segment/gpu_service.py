"""A segment's answers about its host's GPUs: which there are, and which are out of service."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any, ClassVar

from madgpu.common.errors import NO_PRIVILEGE, MadgpuError
from madgpu.db.runtime import process
from madgpu.db.runtime.session import Session
from madgpu.db.segment.host_settings import host_settings
from madgpu.devices.host import drains, health
from madgpu.devices.host.cores import cpu_percent
from madgpu.devices.host.inventory import settled_inventory, take_inventory
from madgpu.devices.host.leases import Leases
from madgpu.devices.host.outages import Outages
from madgpu.devices.host.settings import HostSettings
from madgpu.devices.placement.cluster import FAULTY, Host
from madgpu.protocol import Header, replies, requests
from madgpu.protocol.typed import Reply

_inventories: dict[tuple[str, HostSettings], tuple[float, Host]] = {}


class GpuService:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._installation = session.installation
        self._outages = Outages(session.installation)

    async def answer(self, request: requests.GpuRequest[Reply]) -> Reply:
        # The segment checks this itself, because a member can send it any request by hand.
        if isinstance(request, requests.SuperuserRequest) and not process.is_superuser():
            raise MadgpuError("only a superuser may drain or undrain a GPU", NO_PRIVILEGE)
        return await self._HANDLERS[type(request)](self, request)

    async def host(self, hostname: str, max_age: float = 0) -> Host:
        """The inventory. NVML's part may be `max_age` seconds old, but the outages never are."""
        settings = await host_settings(self._session, hostname)
        return health.with_outages(
            self._outages, hostname, self._probed(hostname, settings, max_age)
        )

    def _probed(self, hostname: str, settings: HostSettings, max_age: float = 0) -> Host:
        taken, host = _inventories.get(key := (hostname, settings), (0.0, None))
        if host is None or time.monotonic() - taken >= max_age:
            pause = self._session.check_cancel
            host = settled_inventory(self._installation, *key, self._leases(), pause)
            host = health.record_faults(self._outages, host)
            _inventories.clear()
            _inventories[key] = time.monotonic(), host
        return host

    def _leases(self) -> Leases:
        return Leases.of(self._installation)

    def _leases_on(self, uuids: Collection[str]) -> list[Header]:
        return [lease for lease in self._leases().live() if lease["uuid"] in uuids]

    async def _inventory(self, request: requests.Inventory) -> replies.HostReport:
        if request.cores_only:
            settings = await host_settings(self._session, request.hostname)
            settings = replace(settings, simulated_gpus=0)
            host = take_inventory(self._installation, "", settings, {}, self._session.check_cancel)
            return replies.HostReport(replace(host, reason="").to_json(), [])
        percent = cpu_percent() if request.cpu_percent else None
        host = await self.host(request.hostname)
        return replies.HostReport(host.to_json(), self._leases().live(), percent)

    async def _try_settings(self, request: requests.TrySettings) -> replies.HostReport:
        host = self._probed(request.hostname, HostSettings.parse(request.settings))
        return replies.HostReport(host.to_json(), [])

    async def _loads(self, request: requests.Loads) -> replies.GpuLoads:
        return replies.GpuLoads(self._leases().loads(), self._outages.read().signature)

    async def _take_out(self, request: requests.TakeOut) -> replies.Holders:
        host = await self.host(request.hostname)
        uuids = drains.drain(self._outages, request.hostname, host, request.gpu, request.reason)
        # The leases are read after the drain is stored, so none can be missing from them.
        if request.gpu is None:
            # Another database may see other GPUs on this host, such as simulated ones.
            leases = self._leases().live()
            uuids += [each["uuid"] for each in leases if each.get("hostname") == request.hostname]
        return replies.Holders(uuids, self._leases_on(uuids))

    async def _put_back(self, request: requests.PutBack) -> replies.Holders:
        host = await self.host(request.hostname)
        uuids = drains.undrain(self._outages, request.hostname, host, request.gpu)
        return replies.Holders(uuids, self._leases_on(uuids))

    async def _end_workers(self, request: requests.EndWorkers) -> replies.Holders:
        leases = [e for e in self._leases_on(request.uuids) if e["job_id"] not in request.spared]
        drains.end_workers(leases)
        return replies.Holders(request.uuids, leases)

    async def _ask_faults(self, request: requests.AskFaults) -> replies.Faults:
        # The leases come first, because a monitor stores a fault before it lets go of the card.
        is_pending = self._leases().awaits_verdict(request.job_id, request.uuids)
        outages = self._outages.read().outages
        faulty = [outages[uuid] for uuid in request.uuids if uuid in outages]
        reasons = {each["gpu_uuid"]: each["reason"] for each in faulty if each["state"] == FAULTY}
        return replies.Faults(reasons, is_pending)

    async def _list_outages(self, request: requests.ListOutages) -> replies.OutageList:
        return replies.OutageList(self._outages.history())

    _HANDLERS: ClassVar[dict[type, Callable[[GpuService, Any], Awaitable[Reply]]]] = {
        requests.Inventory: _inventory,
        requests.TrySettings: _try_settings,
        requests.Loads: _loads,
        requests.TakeOut: _take_out,
        requests.PutBack: _put_back,
        requests.EndWorkers: _end_workers,
        requests.AskFaults: _ask_faults,
        requests.ListOutages: _list_outages,
    }
