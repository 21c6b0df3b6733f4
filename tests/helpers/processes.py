"""Runs code in a process of its own, because Keras has one backend a process."""

import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import paths

BACKENDS = ["tensorflow", "jax", "torch"]
# For checks in which JAX compiles for a long time.
BACKENDS_WITH_LONG_JAX = ["tensorflow", pytest.param("jax", marks=pytest.mark.long), "torch"]


def run_on(backend, code, **variables):
    """Returns what it prints."""
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    environment = {**os.environ, "KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", **variables}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=environment,
        cwd=paths.ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
