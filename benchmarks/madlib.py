"""A workload through MADlib's public SQL functions."""

from __future__ import annotations

import json
from typing import Any

import psycopg

from benchmarks import workloads
from benchmarks.harness import timed, value
from benchmarks.workloads import Workload

_BUFFER_VALUES = 2_000_000


def _keras_2(workload: Workload) -> str:
    first, *rest = workload.layers
    shaped = {**first, "config": {**first["config"], "batch_input_shape": [None, *workload.shape]}}
    return json.dumps(
        {"class_name": "Sequential", "config": {"name": "m", "layers": [shaped, *rest]}}
    )


def run(dsn: str, workload: Workload) -> dict[str, Any]:
    """The workload must have flat arrays, because MADlib takes no scalar columns and does not
    reshape rows.
    """
    train, test = workload.data()
    with psycopg.connect(dsn, autocommit=True) as connection:
        connection.execute("CREATE SCHEMA madgpu_bench; SET search_path = madgpu_bench, public")
        try:
            workloads.load(connection, "train", train)
            workloads.load(connection, "test", test)
            connection.execute(
                "SELECT madlib.load_keras_model('arch', %s::json)", [_keras_2(workload)]
            )
            pack = "SELECT madlib.training_preprocessor_dl('train', 'packed', 'y', 'x', %s)"
            fit = "SELECT madlib.madlib_keras_fit('packed', 'model', 'arch', 1, %s, %s, %s)"
            compiled = "loss='categorical_crossentropy', optimizer='adam', metrics=['accuracy']"
            arguments = [compiled, f"batch_size={workload.batch_size}, epochs=1", workload.epochs]
            phases = {
                "load": timed(
                    lambda: connection.execute(pack, [_BUFFER_VALUES // workload.shape[0]])
                ),
                "train": timed(lambda: connection.execute(fit, arguments)),
            }
            connection.execute(
                "SELECT madlib.validation_preprocessor_dl('test', 'held', 'y', 'x', 'packed');"
                "SELECT madlib.madlib_keras_evaluate('model', 'held', 'scores')"
            )
            accuracy = value(connection, "SELECT metric FROM scores")
        finally:
            connection.execute("DROP SCHEMA madgpu_bench CASCADE")
    return {"seconds": sum(phases.values()), "phases": phases, "accuracy": accuracy, "peak_mb": 0}
