"""Whether predictions on the GPU are those of the CPU, to the precision of float32."""

from __future__ import annotations

import math

from madgpu.gpu_check.database import Database, Row
from madgpu.gpu_check.report import Report
from madgpu.gpu_check.workloads import CLASSES, CONVOLUTION

_ROWS = 256
# Float32 arithmetic stays well within this tolerance, and TF32 does not.
_TOLERANCE = 1e-5
# The rows are noise, so the model stays unsure. A confident model would hide a loss of precision.
_NOISE = (
    "CREATE TABLE IF NOT EXISTS noise AS"
    f" SELECT id, array_agg(random())::real[] AS x, mod(id, {CLASSES}) AS y"
    f" FROM generate_series(1, {_ROWS}) id, generate_series(1, {math.prod(CONVOLUTION.shape)}) i"
    " GROUP BY id"
)


def _predicted(database: Database, backend: str, device: str) -> list[Row]:
    options = {"backend": backend, "device": device, "replace": True}
    database.rows("SELECT madgpu.predict('model', 'noise', 'predicted', 'id', %s)", options)
    return database.rows("SELECT probabilities FROM predicted ORDER BY id")


def _fit(database: Database, backend: str, network: Row | None) -> None:
    database.rows(_NOISE)
    database.rows(
        "SELECT * FROM madgpu.fit('model', 'noise', 'y', 'x', architecture := %s, epochs := 1,"
        " options := %s)",
        network,
        {"backend": backend, "device": "gpu", "replace": True, "seed": 1},
    )


def _compare(report: Report, name: str, on_gpu: list[Row], on_cpu: list[Row]) -> None:
    largest = max(
        abs(own - other)
        for first, second in zip(on_gpu, on_cpu, strict=True)
        for own, other in zip(first["probabilities"], second["probabilities"], strict=True)
    )
    detail = f"probabilities differ by up to {largest:.1e}, and the limit is {_TOLERANCE:g}"
    report.check(name, largest <= _TOLERANCE, detail)


def with_expressions(database: Database, report: Report, backend: str) -> None:
    """Uses the default network, which expressions can score where TensorFlow is not installed."""
    _fit(database, backend, None)
    sql = "SELECT madgpu.predict_vector('model', n) AS probabilities FROM noise n ORDER BY id"
    on_gpu = _predicted(database, backend, "gpu")
    _compare(report, "predict and expressions", on_gpu, database.rows(sql))


def of_convolutions(database: Database, report: Report, backend: str, network: Row) -> None:
    """Convolutions are checked separately, because cuDNN has its own precision setting."""
    _fit(database, backend, network)
    on_gpu, on_cpu = (_predicted(database, backend, device) for device in ("gpu", "cpu"))
    _compare(report, "convolutions on both devices", on_gpu, on_cpu)
