"""What the SQL wrappers call."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from madgpu import errors, protocol
from madgpu.db.api import exchange, fit, hosts, inference, reports, tune
from madgpu.db.coordinator import jobs, madlib
from madgpu.db.runtime import process as backend
from madgpu.db.runtime.session import ERROR_PREFIX, Backend, Session
from madgpu.db.segment import feeder
from madgpu.db.segment.service import serve_dispatched
from madgpu.errors import MadgpuError
from madgpu.host.installation import Installation
from madgpu.placement.routing import dealer

_PUBLIC: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        exchange.export_model,
        exchange.import_madlib_model,
        exchange.import_model,
        fit.fit,
        hosts.configure_host,
        hosts.device_map,
        hosts.doctor,
        hosts.gpus,
        hosts.hosts,
        inference.evaluate,
        inference.predict,
        jobs.jobs,
        reports.devices_used,
        reports.history,
        reports.models,
        reports.trials,
        tune.tune,
    )
}


class _Latest(dict[str, Any]):
    """What a per-row function keeps between rows. A new scan's replaces the last one's."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make

    def __missing__(self, key: str) -> Any:
        self.clear()
        self[key] = self._make(key)
        return self[key]


class Extension:
    def __init__(self, plpy: Any, installation_path: str) -> None:
        self._plpy = plpy
        self._installation = Installation.read(installation_path)
        self._backend = Backend.of(plpy)
        self.resume_interrupts = backend.resume_interrupts
        # PL/Python starts the message with the class's name, and with its module unless built in.
        name = ERROR_PREFIX.rstrip(": ")
        self._sql_error = type(name, (plpy.SPIError,), {"__module__": "builtins"})
        self.feeds = _Latest(self._open_feed)
        self.dealers = _Latest(lambda deal: dealer(json.loads(deal)[1]))

    @contextlib.contextmanager
    def _errors_as_sql(self) -> Iterator[None]:
        try:
            yield
        except MadgpuError as error:
            converted = self._sql_error(
                str(error).replace("\0", "").encode(errors="replace").decode()
            )
            converted.sqlstate = error.sqlstate
            raise converted from None

    @contextlib.contextmanager
    def _session(self) -> Iterator[Session]:
        with backend.orderly_cancels(), self._errors_as_sql():
            yield Session(self._plpy, self._installation, self._backend)

    def call(self, name: str, arguments: list[Any]) -> Any:
        try:
            return self._call(name, arguments)
        except self._plpy.SPIError as error:
            # psql would print every frame under the message.
            raise error.with_traceback(None) from None

    def _call(self, name: str, arguments: list[Any]) -> Any:
        with self._session() as session:
            if name == "plan_devices":
                return hosts.plan_devices(*arguments)
            if session.greenplum and not session.dispatches:
                # There its own queries would see one instance, and give wrong rows with no error.
                raise MadgpuError(
                    f"Greenplum has planned {name} away from the coordinator's session; call it in "
                    "a statement of its own",
                    errors.NOT_SUPPORTED,
                )
            try:
                with session.pinned():
                    return _PUBLIC[name](session, *arguments)
            finally:
                self.feeds.clear()

    def segment(self, request: str, payload: bytes | None) -> bytes | None:
        self.feeds.clear()
        with self._session() as session:
            reply = serve_dispatched(session, request, payload)
            return protocol.encode(reply) if reply else None

    def _open_feed(self, stream: str) -> feeder.Feed:
        with self._session() as session:
            return feeder.open_feed(session, stream, self._errors_as_sql)

    def predictions(self, crew: str, worker: int, keeps: bool) -> Iterator[list[str]]:
        with self._errors_as_sql():
            session = Session(self._plpy, self._installation, self._backend)
            yield from inference.predictions(session, crew, worker, keeps)

    def unpack(self, name: str, arguments: list[Any]) -> Any:
        with self._errors_as_sql():
            return (madlib.unpack_classes if name == "classes" else madlib.unpack)(*arguments)
