"""The public SQL functions, a module for each family."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any

from madgpu import errors
from madgpu.db.api import (
    background,
    exchange,
    few_rows,
    fit,
    hosts,
    inference,
    reports,
    shares,
    tune,
    understanding,
)
from madgpu.db.api.results import as_row
from madgpu.db.runtime.session import Session
from madgpu.errors import MadgpuError

# Python writes and reads arrays, bytes and names in the server's default forms.
_DEFAULT_FORMS = {"array_nulls": "on", "bytea_output": "hex", "quote_all_identifiers": "off"}
# By the name of the SQL function, whose arguments each takes by name.
_FUNCTIONS: dict[str, Callable[..., Awaitable[Any]]] = {
    "autofit": fit.autofit,
    "cancel": background.cancel,
    "class_report": understanding.class_report,
    "configure_host": hosts.configure_host,
    "configure_role": shares.configure_role,
    "confusion_matrix": understanding.confusion_matrix,
    "device_map": hosts.device_map,
    "devices_used": reports.devices_used,
    "doctor": hosts.doctor,
    "evaluate": inference.evaluate,
    "export_model": exchange.export_model,
    "export_onnx": exchange.export_onnx,
    "feature_importance": understanding.feature_importance,
    "features": reports.features,
    "fit": fit.fit,
    "history": reports.history,
    "trial_history": reports.trial_history,
    "import_madlib_model": exchange.import_madlib_model,
    "import_model": exchange.import_model,
    "predict": inference.predict,
    "embed": inference.embed,
    "submit": background.submit,
    "thresholds": understanding.thresholds,
    "trials": reports.trials,
    "tune": tune.tune,
    "wait": background.wait,
    "_begin_attempt": background.begin_attempt,
    "_gpus": hosts.gpus,
    "_hosts": hosts.hosts,
    "_jobs": hosts.jobs,
    "_models": reports.models,
    "_predict_rows": few_rows.predict_rows,
    "_sweep": background.sweep,
    "_usage": shares.usage,
}


async def _require_privilege(session: Session, name: str) -> None:
    """Whoever may call one function may call the driver, so that must heed a REVOKE as well."""
    allowed = await session.value(
        "SELECT bool_and(has_function_privilege(p.oid, 'EXECUTE')) FROM pg_proc p"
        " JOIN pg_namespace n ON n.oid = pronamespace"
        " WHERE nspname = 'madgpu' AND proname = $1::name",
        name,
    )
    if not allowed:
        raise MadgpuError(f"permission denied for function {name}", errors.NO_PRIVILEGE)


async def call(session: Session, name: str, arguments_json: str, data: bytes | None) -> Any:
    """`data` is the function's argument of type bytea, if it has one."""
    if name == "plan_devices":
        return hosts.plan_devices(**json.loads(arguments_json))
    if session.greenplum and not session.process.dispatches:
        # There its own queries would see one instance, and give wrong rows with no error.
        raise MadgpuError(
            f"Greenplum has planned {name.lstrip('_')} away from the coordinator's session; call "
            "it in a statement of its own",
            errors.NOT_SUPPORTED,
        )
    await session.pin_search_path()
    session.use_settings(_DEFAULT_FORMS)
    if session.greenplum:
        session.use_settings({"optimizer": "off"})
    await _require_privilege(session, name)
    binary = () if data is None else (data,)
    value = await _FUNCTIONS[name](session, *binary, **json.loads(arguments_json))
    await session.restore_settings()
    return [as_row(record) for record in value] if isinstance(value, list) else value
