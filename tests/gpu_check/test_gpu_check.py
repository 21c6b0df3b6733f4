import os
import subprocess
import sys

import pytest

from tests.helpers import nvml_stand_in


def gpu_check(directory, *arguments, **environment):
    command = [sys.executable, "-m", "madgpu.gpu_check", "--backend", "tensorflow", *arguments]
    return subprocess.run(
        command, cwd=directory, env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_a_gpu_that_only_nvml_knows_fails_the_check(tmp_path):
    nvml_stand_in.write_scenario(tmp_path / "scenario", nvml_stand_in.Device("GPU-phantom"))
    variables = nvml_stand_in.environment(nvml_stand_in.build(tmp_path), tmp_path / "scenario")
    done = gpu_check(tmp_path, "--time", **variables)
    assert done.returncode == 1
    assert "ok   discovery: Tesla T4 (GPU-phantom" in done.stdout and "FAIL pinning" in done.stdout


@pytest.mark.long
def test_a_rehearsal_trains_through_a_worker(tmp_path):
    done = gpu_check(tmp_path, "--simulated", "--time", "perceptron", "embedder")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rows/s, plain Keras" in done.stdout
    assert "texts/s, the bare library" in done.stdout or "skip embedder: it needs" in done.stdout
    assert (tmp_path / "gpu-report.txt").read_text() == done.stdout
    passed = {line[5:].partition(":")[0] for line in done.stdout.splitlines() if line[:2] == "ok"}
    assert passed >= {"pinning", "convolution", "attention", "two at half", "queue", "cancel"}
    assert passed >= {"reserve", "madgpu run", "a kill of madgpu run", "a lost reservation"}
    assert passed >= {"device_map", "out of memory", "memory's return"}
    assert passed >= {"recurrent", "predict and expressions", "convolutions on both devices"}
