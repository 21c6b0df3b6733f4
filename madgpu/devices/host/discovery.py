"""Finds a host's real GPUs by running the NVML probe, which may hang or crash."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import time
from dataclasses import dataclass, field
from typing import Any, Callable

from madgpu.devices.host.installation import Installation, child_environment
from madgpu.devices.placement.cluster import FAULTY, Gpu

# Without persistence mode the driver takes seconds to wake a host's GPUs.
START_SECONDS = 15.0
GPU_SECONDS = 5.0
# After this long, a probe that failed on one GPU is not restarted for the rest.
TOTAL_SECONDS = 30.0
_PAUSE_MILLISECONDS = 50
# The name of a card that failed before it reported its UUID starts with this.
UNIDENTIFIED = "unknown-"


@dataclass(frozen=True)
class Card:
    """A physical GPU. Its devices are the card itself, or its MIG instances."""

    index: int
    # This is empty if the card failed before it reported its UUID.
    uuid: str
    devices: tuple[Gpu, ...]


@dataclass
class Discovery:
    cards: list[Card] = field(default_factory=list)
    driver: str = ""
    # The reason why no card was found.
    reason: str = ""


class _ProbeFailed(Exception):
    """The message completes a sentence that starts with "the NVML probe"."""


class _Probe:
    def __init__(self, installation: Installation, first: int, pause: Callable[[], None]) -> None:
        self._pause = pause
        self._unread = b""
        self._last_output = ""
        try:
            self._process = subprocess.Popen(
                installation.command("madgpu.devices.host.nvml_probe", str(first)),
                env=child_environment(),
                # Nothing is written to this pipe. The probe exits when the pipe closes, which
                # happens even if this process is killed.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # A cancel signals the backend's whole process group. If that killed the probe, the
                # GPU that it was reading would look lost.
                start_new_session=True,
            )
        except OSError as error:
            raise _ProbeFailed(f"could not start ({error})") from None

    def close(self) -> None:
        self._process.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe:
                pipe.close()
        self._reap()

    def receive(self, seconds: float) -> dict[str, Any]:
        assert self._process.stdout
        output = self._process.stdout.fileno()
        poller = select.poll()
        poller.register(output, select.POLLIN)
        deadline = time.monotonic() + seconds
        while (message := self._next_message()) is None:
            self._pause()
            if poller.poll(_PAUSE_MILLISECONDS):
                chunk = os.read(output, 65536)
                if not chunk:
                    raise _ProbeFailed(self._ending())
                self._unread += chunk
            elif time.monotonic() > deadline:
                raise _ProbeFailed(f"timed out after {seconds:g} s")
        return message

    def _next_message(self) -> dict[str, Any] | None:
        while b"\n" in self._unread:
            line, _, self._unread = self._unread.partition(b"\n")
            with contextlib.suppress(ValueError):
                message = json.loads(line)
                if isinstance(message, dict):
                    return message
            self._last_output = line.decode(errors="replace").strip()[:200] or self._last_output
        return None

    def _ending(self) -> str:
        status = self._reap()
        if status is not None and status < 0:
            return f"crashed (signal {-status})"
        return f"failed ({self._last_output or f'exit status {status}'})"

    def _reap(self) -> int | None:
        # A process that is stuck in the kernel survives SIGKILL. The subprocess module reaps it
        # later.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        return self._process.returncode


def discover(installation: Installation, hostname: str, pause: Callable[[], None]) -> Discovery:
    found = Discovery()
    count = 0
    deadline = time.monotonic() + TOTAL_SECONDS
    while True:
        try:
            with contextlib.closing(_Probe(installation, len(found.cards), pause)) as probe:
                greeting = probe.receive(START_SECONDS)
                if "failure" in greeting:
                    failure = greeting["failure"]
                    break
                count, found.driver = greeting["count"], greeting["driver"]
                _read_cards(probe, count, hostname, found.cards)
        except _ProbeFailed as error:
            failure = f"the NVML probe {error}; check nvidia-smi and the workers' interpreter"
            break
        if len(found.cards) >= count:
            failure = "the NVIDIA driver lists no GPU"
            break
        if time.monotonic() > deadline:
            failure = "the NVML probe ran out of time because other GPUs do not answer"
            break
    for index in range(len(found.cards), count):
        unread = {"usable": False, "reason": f"not examined: {failure}"}
        found.cards.append(_card(index, hostname, {}, [unread]))
    found.reason = "" if found.cards else failure
    return found


def _read_cards(probe: _Probe, count: int, hostname: str, cards: list[Card]) -> None:
    """Appends cards until there are `count`, or until the probe hangs or crashes on one."""
    for index in range(len(cards), count):
        identity = {}
        try:
            message = probe.receive(GPU_SECONDS)
            if "identity" in message:
                identity = message["identity"]
                message = probe.receive(GPU_SECONDS)
        except _ProbeFailed as error:
            reason = f"lost: the NVML probe {error} on it; reset it or reboot"
            lost = {"usable": False, "state": FAULTY, "reason": reason}
            cards.append(_card(index, hostname, identity, [lost]))
            return
        cards.append(_card(index, hostname, identity, message["devices"]))


def _card(
    index: int, hostname: str, identity: dict[str, Any], devices: list[dict[str, Any]]
) -> Card:
    uuid = f"{UNIDENTIFIED}{hostname}-{index}"
    known = {"uuid": uuid, "name": "unknown", "memory_mb": 0, **identity}
    gpus = tuple(Gpu(index, **{**known, **device}) for device in devices)
    return Card(index, identity.get("uuid", ""), gpus)
