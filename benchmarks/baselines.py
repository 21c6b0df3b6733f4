"""The alternatives to madgpu. Each runs as a process of its own, and prints its phases as JSON.

python -m benchmarks.baselines export|expert|floor|copy|predict WORKLOAD DSN DIRECTORY
"""

from __future__ import annotations

import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import psycopg

from benchmarks.harness import megabytes, timed
from benchmarks.workloads import COPY_HEADER, WORKLOADS, Data, Workload, copy_format
from madgpu.db.coordinator.training.phases import Phases
from madgpu.devices.host.cores import usable_cores
from madgpu.model.architecture.step_size import training_threads
from madgpu.worker.workloads.keras.framework import imports


def copy_bytes(dsn: str, workload: Workload) -> bytearray:
    data = bytearray()
    with (
        psycopg.connect(dsn) as connection,
        connection.cursor().copy(f"COPY {workload.table} TO STDOUT (FORMAT binary)") as copy,
    ):
        for block in copy:
            data += block
    return data


def copy_out(dsn: str, workload: Workload) -> Data:
    data = copy_bytes(dsn, workload)
    layout = copy_format(int(np.prod(workload.shape)), workload.scalar_columns)
    rows = np.frombuffer(memoryview(data)[len(COPY_HEADER) : -2], layout)
    return rows["x"]["value"].astype("f4").reshape(-1, *workload.shape), rows["y"].astype("i4")


def _build(workload: Workload) -> Any:
    import keras

    layers = [
        getattr(keras.layers, each["class_name"])(**each["config"]) for each in workload.layers
    ]
    return keras.Sequential([keras.Input(workload.shape), *layers])


def export(workload: Workload, dsn: str, directory: Path, watch: Phases) -> Any:
    """What a user would write: binary COPY, and Keras with its defaults."""
    model = _build(workload)
    watch.lap("start")
    x, y = copy_out(dsn, workload)
    watch.lap("load")
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, workload.batch_size, workload.epochs, verbose=0)
    return model


def expert(workload: Workload, dsn: str, directory: Path, watch: Phases) -> Any:
    from benchmarks.expert import train

    watch.lap("start")
    x, y = copy_out(dsn, workload)
    watch.lap("load")
    units = [layer["config"]["units"] for layer in workload.layers]
    weights, model = train(x, y, units, workload.batch_size, workload.epochs)
    (directory / "weights.pickle").write_bytes(pickle.dumps(weights))
    return model


def floor(workload: Workload, dsn: str, directory: Path, watch: Phases) -> Any:
    """Trains as fast as Keras allows.

    It uses no database and no metrics, runs each epoch as one graph, and has madgpu's
    optimizations.
    """
    with imports.only("tensorflow"):
        import keras
        import tensorflow as tf

        from madgpu.worker.workloads.keras.framework import fused_adam

    step = workload.architecture, int(np.prod(workload.shape)), workload.batch_size
    threads = training_threads(*step, cores=usable_cores())
    tf.config.threading.set_inter_op_parallelism_threads(min(2, threads))
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    model, optimizer = _build(workload), keras.optimizers.Adam()
    fused_adam.fuse(optimizer)
    optimizer.build(model.trainable_variables)
    loss, size = keras.losses.SparseCategoricalCrossentropy(), workload.batch_size
    watch.lap("start")
    x = tf.constant(np.load(directory / "x.npy").reshape(-1, *workload.shape))
    y = tf.constant(np.load(directory / "y.npy"))
    watch.lap("load")

    def epoch(x: Any, y: Any, order: Any) -> None:
        def step(start: Any) -> list[Any]:
            batch = order[start : start + size]
            with tf.GradientTape() as tape:
                value = loss(tf.gather(y, batch), model(tf.gather(x, batch), training=True))
            optimizer.apply(tape.gradient(value, model.trainable_variables))
            return [start + size]

        tf.while_loop(lambda start: start < order.shape[0], step, [0], parallel_iterations=1)

    graph = tf.function(epoch, autograph=False)
    for _ in range(workload.epochs):
        graph(x, y, tf.constant(np.random.permutation(len(y))))
    return model


def predict(workload: Workload, dsn: str) -> dict[str, Any]:
    """A binary COPY out and a batched model.predict, with the framework already warm."""
    model = _build(workload)
    model.predict(np.zeros((4096 + 1, *workload.shape), "f4"), batch_size=4096, verbose=0)
    watch = Phases()
    x, _ = copy_out(dsn, workload)
    watch.lap("copy")
    model.predict(x, batch_size=4096, verbose=0)
    watch.lap("predict")
    return {"seconds": sum(watch.seconds.values()), "phases": watch.seconds}


def train(kind: str, workload: Workload, dsn: str, directory: Path) -> dict[str, Any]:
    watch = Phases()
    model = {"export": export, "expert": expert, "floor": floor}[kind](
        workload, dsn, directory, watch
    )
    watch.lap("train")
    if kind != "expert":
        model.save(directory / "model.keras")
    watch.lap("store")
    peak_mb = megabytes(Path("/proc/self"), "VmHWM")
    x, y = np.load(directory / "test_x.npy"), np.load(directory / "test_y.npy")
    accuracy = np.mean(np.argmax(model(x.reshape(-1, *workload.shape)), axis=1) == y)
    seconds = sum(watch.seconds.values())
    return {"seconds": seconds, "phases": watch.seconds, "peak_mb": peak_mb, "accuracy": accuracy}


def main(kind: str, name: str, dsn: str, directory: str) -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    workload = WORKLOADS[name]
    if kind == "predict":
        print(json.dumps(predict(workload, dsn)))
    elif kind == "copy":
        print(json.dumps({"seconds": timed(lambda: copy_bytes(dsn, workload))}))
    else:
        print(json.dumps(train(kind, workload, dsn, Path(directory))))


if __name__ == "__main__":
    main(*sys.argv[1:])
