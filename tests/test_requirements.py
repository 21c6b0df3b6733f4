"""What pyproject.toml allows. `make install-check` shows what pip and uv then choose."""

import re
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CHECKOUT = Path(__file__).parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def required(*extras):
    listed = list(PROJECT["dependencies"])
    listed += [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    return {each.name: each for each in map(Requirement, listed)}


@pytest.mark.parametrize(
    ("name", "version"),
    [("pillow", "10.0.1"), ("tensorflow", "2.20.0"), ("cuda-toolkit", "13.0.2")],
)
def test_a_release_that_would_not_work_is_ruled_out(name, version):
    assert version not in required("cuda")[name].specifier


def test_ci_tests_a_pytorch_that_the_extra_allows():
    (version,) = re.findall(r"torch==([\d.]+)", (CHECKOUT / ".ci/run").read_text())
    assert version in required("torch")["torch"].specifier


def test_the_cluster_with_gpus_gets_jax_for_them():
    compose = (CHECKOUT / "docker-compose.gpu.yml").read_text()
    (extras,) = re.findall(r"MADGPU_EXTRAS: (\S+)", compose)
    assert required(*extras.split(","))["jax"].extras == {"cuda12"}


def test_the_light_client_is_the_same_package_with_fewer_requirements():
    client = tomllib.loads((CHECKOUT / "client/pyproject.toml").read_text())["project"]
    listed = client["dependencies"] + client["optional-dependencies"]["plots"]
    assert PROJECT["dependencies"][: len(listed)] == listed
    assert PROJECT["dependencies"][len(listed)] == "h5py", "the server's own list starts here"
    for key in ("name", "license", "requires-python", "scripts"):
        assert client[key] == PROJECT[key]
