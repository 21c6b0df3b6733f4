"""The GPUs of this host that are out of service. They are kept in a file that survives a reboot."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from madgpu.common import private_directory
from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.ledger import Ledger
from madgpu.devices.placement.cluster import FAULTY

# An outage has `gpu_uuid`, `state`, `reason`, `started_at`, and the `machine` that it began on. One
# that is over also has `finished_at`.
Outage = dict[str, Any]


@dataclass
class ServiceState:
    # The present outages, by the UUID of a card or of one MIG instance.
    outages: dict[str, Outage] = field(default_factory=dict)
    # The drains of whole hosts, by hostname. Each has its `reason`, the `machine` that it was made
    # on, and the `cards` that it has been applied to.
    host_drains: dict[str, dict[str, Any]] = field(default_factory=dict)
    # What each card last reported, by UUID: its `place`, `ecc_errors` and `remapped_rows`.
    cards: dict[str, dict[str, Any]] = field(default_factory=dict)

    def outage_of(self, *uuids: str) -> Outage | None:
        return next((self.outages[uuid] for uuid in uuids if uuid in self.outages), None)

    def take_out(self, uuid: str, state: str, reason: str | None) -> None:
        """A fault replaces a drain. Nothing replaces a fault, so its first cause is kept."""
        before = self.outages.get(uuid)
        if before is None or (state == FAULTY != before["state"]):
            outage = {"gpu_uuid": uuid, "state": state, "reason": reason, "started_at": time.time()}
            self.outages[uuid] = {**outage, "machine": socket.gethostname()}
        elif reason and before["state"] != FAULTY:
            before["reason"] = reason

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @property
    def signature(self) -> str:
        """A text that changes whenever a GPU leaves service or returns to it."""
        return " ".join(sorted([*self.outages, *self.host_drains]))


class Outages:
    def __init__(self, installation: Installation) -> None:
        parent = installation.state_dir or installation.cache_dir
        self._directory = os.path.join(parent, f"madgpu-state-{os.geteuid()}")
        self._present = os.path.join(self._directory, "gpus.json")
        self._past = os.path.join(self._directory, "past-outages.jsonl")

    def read(self) -> ServiceState:
        if not os.path.exists(self._present):
            return ServiceState()
        with self._usable(), open(self._present) as file:
            try:
                return ServiceState(**json.load(file))
            except (ValueError, TypeError):
                raise MadgpuError(
                    f"{self._present} is damaged; remove it, and drain again the GPUs that must "
                    "stay out of service",
                    NOT_READY,
                ) from None

    def update(self, change: Callable[[ServiceState], object]) -> ServiceState:
        """Applies `change`, which may be called twice, and stores the result if it differs."""
        state = self.read()
        before = state.to_json()
        change(state)
        if state.to_json() == before:
            return state
        # The directory must exist before it is locked. The lock would blame an error inside it on
        # the run directory, so such an error is explained first.
        with self._usable(), Ledger(self._directory, "outage").locked(), self._usable():
            state = self.read()
            earlier = dict(state.outages)
            change(state)
            self._write(state)
            ended = [each for uuid, each in earlier.items() if state.outages.get(uuid) is not each]
            with open(self._past, "a") as file:
                for outage in ended:
                    file.write("\n" + json.dumps({**outage, "finished_at": time.time()}))
        return state

    def history(self) -> list[Outage]:
        """All outages, past and present."""
        past = []
        if os.path.exists(self._past):
            with self._usable(), open(self._past) as file:
                for line in file:
                    with contextlib.suppress(ValueError):
                        past.append(json.loads(line))
        return [*past, *self.read().outages.values()]

    def _write(self, state: ServiceState) -> None:
        with open(f"{self._present}.next", "w") as file:
            file.write(state.to_json())
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self._present)
        # A drain is often followed by a power cut, which the new name must survive too.
        directory = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    @contextlib.contextmanager
    def _usable(self) -> Iterator[None]:
        """Makes the directory, and explains an error in using it."""
        try:
            if not (fault := private_directory.make(self._directory)):
                yield
        except OSError as error:
            fault = (
                f"cannot be used: {error.strerror}; let the server's user write there, or give "
                "madgpu install another --state-dir"
            )
        if fault:
            raise MadgpuError(f"madgpu's state directory {self._directory} {fault}", NOT_READY)
