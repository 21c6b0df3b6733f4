"""Asks NVML about a card's health. Only the probe and the monitor import this module.

A query that the card or its driver does not support gives None, and is no fault.
"""

from __future__ import annotations

from typing import Any, Callable

import pynvml

# The errors of NVML that say that the card itself has failed.
FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost: the driver cannot reach it; reset it or reboot",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the driver says that it needs a reset; reset it or reboot",
}
# A program's own mistakes cause these Xid events. NVIDIA's plug-in for Kubernetes ignores them too.
_APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)
_EVENTS_AT_A_TIME = 100
# The bits of nvmlClocksEventReasons that slow a card down. The other bits mean that it is idle, or
# that someone has set its clocks.
_THROTTLING = {"power cap": 0x4, "hardware slowdown": 0x8, "heat": 0x20 | 0x40, "power brake": 0x80}


def read(handle: Any) -> dict[str, Any]:
    """Returns the fields of `Gpu` that describe its health. Raises only the errors in FAULTS."""
    milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
    _, remapped, pending, failed = _ask(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
    fault = ""
    if failed:
        fault = "it has failed to remap a row of its memory; replace it"
    elif pending:
        fault = "a remap of a row of its memory is pending; reset it or reboot"
    elif _ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle):
        fault = "the retirement of a page of its memory is pending; reset it or reboot"
    # The volatile counter starts again when the driver is loaded. The aggregate one would still
    # count errors that were repaired years ago.
    counter = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    return {
        "temperature": _temperature(handle),
        "power_watts": None if milliwatts is None else milliwatts / 1000,
        "ecc_errors": _ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *counter),
        "remapped_rows": remapped,
        "throttling": _throttling(handle),
        "fault": fault,
    }


class XidEvents:
    """The critical Xid events of one card, from the time when this object is made."""

    def __init__(self, handle: Any) -> None:
        self._set = _ask(pynvml.nvmlEventSetCreate)
        if self._set is not None:
            kind = pynvml.nvmlEventTypeXidCriticalError
            _ask(pynvml.nvmlDeviceRegisterEvents, handle, kind, self._set)

    def fault(self) -> str | None:
        """Takes the events that have arrived, and describes the first that is the card's fault."""
        for _ in range(0 if self._set is None else _EVENTS_AT_A_TIME):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._set, 0)
            except pynvml.NVMLError:
                # A timeout means that no event is left. Even GPU_IS_LOST says nothing about this
                # card, because this call gives it when any card is lost.
                break
            is_xid = event.eventType == pynvml.nvmlEventTypeXidCriticalError
            if is_xid and event.eventData not in _APPLICATION_XIDS:
                return f"the driver reported Xid {event.eventData}; see the host's kernel log"
        return None


def _temperature(handle: Any) -> int | None:
    names = "nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"
    return _ask_either(names, handle, pynvml.NVML_TEMPERATURE_GPU)


def _throttling(handle: Any) -> str:
    names = "nvmlDeviceGetCurrentClocksThrottleReasons", "nvmlDeviceGetCurrentClocksEventReasons"
    reasons = _ask_either(names, handle) or 0
    return ", ".join(name for name, bits in _THROTTLING.items() if reasons & bits)


def _ask_either(names: tuple[str, str], *arguments: Any) -> int | None:
    """Makes a query that NVIDIA has renamed. The driver and pynvml may each lack either name."""
    answers = (_ask(getattr(pynvml, name), *arguments) for name in names if hasattr(pynvml, name))
    return next((int(answer) for answer in answers if answer is not None), None)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in FAULTS:
            raise
        return None
