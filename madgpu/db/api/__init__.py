"""The public SQL functions. Each module holds one family of them."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any

from madgpu.common import errors
from madgpu.common.errors import MadgpuError
from madgpu.db.api import (
    apply,
    background,
    drains,
    exchange,
    few_rows,
    fit,
    hosts,
    inference,
    model_info,
    model_reports,
    pretrained,
    reserve,
    roles,
    tune,
)
from madgpu.db.api.results import as_row
from madgpu.db.runtime.session import Session

# Python writes and reads arrays, bytes and names in the server's default forms.
_DEFAULT_FORMS = {"array_nulls": "on", "bytea_output": "hex", "quote_all_identifiers": "off"}
# The Python function behind each SQL function. It receives the SQL arguments as keyword arguments.
_FUNCTIONS: dict[str, Callable[..., Awaitable[Any]]] = {
    "apply": apply.apply,
    "autofit": fit.autofit,
    "cancel": background.cancel,
    "class_report": model_reports.class_report,
    "configure_host": hosts.configure_host,
    "configure_role": roles.configure_role,
    "confusion_matrix": model_reports.confusion_matrix,
    "device_map": hosts.device_map,
    "devices_used": model_info.devices_used,
    "doctor": hosts.doctor,
    "drain": drains.drain,
    "evaluate": inference.evaluate,
    "export_model": exchange.export_model,
    "export_onnx": exchange.export_onnx,
    "feature_importance": model_reports.feature_importance,
    "features": model_info.features,
    "fit": fit.fit,
    "history": model_info.history,
    "trial_history": model_info.trial_history,
    "import_madlib_model": exchange.import_madlib_model,
    "import_model": exchange.import_model,
    "predict": inference.predict,
    "embed": inference.embed,
    "reserve": reserve.reserve,
    "submit": background.submit,
    "thresholds": model_reports.thresholds,
    "trials": model_info.trials,
    "tune": tune.tune,
    "undrain": drains.undrain,
    "wait": background.wait,
    "_begin_attempt": background.begin_attempt,
    "_begin_import": pretrained.begin_import,
    "_confirm_reservations": reserve.confirm,
    "_end_import": pretrained.end_import,
    "_gpu_timeline": drains.gpu_timeline,
    "_gpus": hosts.gpus,
    "_hosts": hosts.hosts,
    "_jobs": hosts.jobs,
    "_models": model_info.models,
    "_predict_rows": few_rows.predict_rows,
    "_release_reservations": reserve.release,
    "_sweep": background.sweep,
    "_usage": roles.usage,
}


async def _require_privilege(session: Session, name: str) -> None:
    """Raises an error unless the caller has EXECUTE on the SQL function of this name.

    A role that may call any of the functions may also call the driver directly, which would
    otherwise be a way around a REVOKE.
    """
    allowed = await session.value(
        "SELECT bool_and(has_function_privilege(p.oid, 'EXECUTE')) FROM pg_proc p"
        " JOIN pg_namespace n ON n.oid = pronamespace"
        " WHERE nspname = 'madgpu' AND proname = $1::name",
        name,
    )
    if not allowed:
        raise MadgpuError(f"permission denied for function {name}", errors.NO_PRIVILEGE)


async def call(session: Session, name: str, arguments_json: str, data: bytes | None) -> Any:
    """Runs the SQL function `name`. `data` is its argument of type bytea, if it has one."""
    if name == "plan_devices":
        return hosts.plan_devices(**json.loads(arguments_json))
    if session.greenplum and not session.process.dispatches:
        # In such a process the function's queries would see only one instance of the cluster, and
        # would give wrong rows with no error.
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
