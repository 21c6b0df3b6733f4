import os
import subprocess
import sys

from tests.host import nvml_stand_in


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "madgpu.gpu_check", "--backend", "tensorflow", *arguments]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_a_gpu_that_only_nvml_knows_fails_the_check(tmp_path):
    nvml_stand_in.write_scenario(tmp_path / "scenario", nvml_stand_in.Device("GPU-phantom"))
    done = gpu_check(
        **nvml_stand_in.environment(nvml_stand_in.build(tmp_path), tmp_path / "scenario")
    )
    assert done.returncode == 1
    assert "ok   discovery: Tesla T4 (GPU-phantom" in done.stdout and "FAIL pinning" in done.stdout


def test_a_rehearsal_trains_through_a_worker():
    done = gpu_check("--simulated")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rows/s, plain Keras" in done.stdout
