"""Checks `madgpu.apply` with PyTorch functions on the GPU."""

from __future__ import annotations

import importlib.util

import psycopg

from madgpu.common.errors import FUNCTION_FAILED, OUT_OF_MEMORY
from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Report

# The bundle has no room for these.
_PACKAGES = ("pandas", "pyarrow", "threadpoolctl", "torch")
_COMPUTES = """
    import torch
    x = torch.tensor(batches.to_arrow()["n"].to_numpy(), dtype=torch.float64, device=task.device)
    is_real = task.device == "cuda"
    return {
        "total": (x @ x).item(),
        "gpus": torch.cuda.device_count(),
        "uuid": f"GPU-{torch.cuda.get_device_properties(0).uuid}" if is_real else task.gpu_uuid,
    }
"""
_REDUCES = """
    import torch
    torch.distributed.init_process_group("nccl" if task.device == "cuda" else "gloo")
    total = torch.tensor([batches.num_rows], device=task.device)
    torch.distributed.all_reduce(total)
    return {"total": total.item(), "gpus": task.world_size, "uuid": task.gpu_uuid}
"""
_EXCEEDS_THE_CAP = """
    import torch
    torch.empty(int(task.memory_mb * 1.1) << 20, dtype=torch.uint8, device="cuda")
"""
# The driver's own allocator knows nothing of PyTorch's cap.
_EVADES_THE_CAP = """
    import ctypes, time, torch
    torch.zeros(1, device="cuda")
    size = ctypes.c_size_t(torch.cuda.get_device_properties(0).total_memory // 2)
    assert not ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), size)
    time.sleep(5)
"""
_SQUARES = sum(n * n for n in range(1, 1001))


def _apply(database: Database, body: str, group_by: str | None = None, **options: object) -> Row:
    database.rows(
        "CREATE OR REPLACE FUNCTION checked(batches madgpu.batches)"
        f" RETURNS TABLE (total float8, gpus int, uuid text) LANGUAGE plpython3u AS $${body}$$"
    )
    database.rows(
        "SELECT madgpu.apply('checked', 'counted', 'checked', '{}', %s, %s)",
        group_by,
        {"device": "gpu", "replace": True, **options},
    )
    (found,) = database.rows(
        "SELECT sum(total) AS total, max(gpus) AS gpus, array_agg(uuid) AS uuids FROM checked"
    )
    return found


def _refusal(database: Database, body: str) -> tuple[str | None, str]:
    try:
        _apply(database, body, gpu_fraction=0.25)
    except psycopg.Error as error:
        return error.sqlstate, (error.diag.message_primary or "")[:200]
    return None, "the function got more than its share"


def check(database: Database, report: Report, gpu: Row, simulated: bool) -> None:
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        return report.note("skip", "functions", f"they need {', '.join(missing)}")
    database.rows("CREATE TABLE counted AS SELECT n, n % 2 AS half FROM generate_series(1, 1000) n")
    with report.attempt("a PyTorch function"):
        found = _apply(database, _COMPUTES, "half", gpu_fraction=0.5)
        expected = {"total": _SQUARES, "gpus": int(not simulated), "uuids": [gpu["gpu_uuid"]] * 2}
        report.check("a PyTorch function", found == expected, f"two at a time gave {found}")
    with report.attempt("a distributed function"):
        found = _apply(database, _REDUCES, distributed=True)
        report.check("a distributed function", found["total"] == 1000, f"all_reduce gave {found}")
    if not simulated:
        code, message = _refusal(database, _EXCEEDS_THE_CAP)
        is_capped = code == FUNCTION_FAILED and "OutOfMemory" in message
        report.check("a function's memory cap", is_capped, message)
        code, message = _refusal(database, _EVADES_THE_CAP)
        report.check("a function beyond its share", code == OUT_OF_MEMORY, message)
