"""`make light-client` installs the client alone, and uses it against the test server.

`make test` leaves this file out, because it needs a package index.
"""

import bz2
import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# Python imports this at start-up. It takes away what Windows does not have.
WITHOUT_UNIX = """
import os, sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
del os.fork, os.getuid, os.geteuid, os.killpg
"""
PROGRAM = """
import importlib.util, sys
import madgpu, pandas
frame = pandas.DataFrame({"x": [-2.0, -1.0, 1.0, 2.0], "y": ["a", "a", "b", "b"]})
frame.to_parquet("rows.parquet")
with madgpu.connect(sys.argv[1]) as db:
    print(db.load("rows.parquet", "light_parquet")["rows"])
    guesses = db.predict("light_model", frame)
print(type(guesses).__name__, len(guesses))
heavy = ["tensorflow", "keras", "onnx", "onnxruntime", "optuna", "scipy"]
print([name for name in heavy if importlib.util.find_spec(name)])
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("light")
    venv.create(directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", CHECKOUT / "client"], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    (packages / "without_unix.py").write_text(WITHOUT_UNIX)
    (packages / "without_unix.pth").write_text("import without_unix\n")
    return directory


@pytest.fixture
def run(environment, tmp_path):
    def run(program, *arguments, code=0):
        command = [environment / "bin" / program, *arguments]
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert finished.returncode == code, finished.stderr
        return finished.stderr if code else finished.stdout

    return run


def test_it_takes_less_than_350_mb(environment):
    size = sum(path.lstat().st_size for path in (environment / "lib").rglob("*"))
    print(f"The light client takes {size / 1e6:.0f} MB.")
    assert size < 350e6


def test_it_loads_fits_and_predicts_without_a_framework_or_unix(run, dsn, tmp_path):
    assert "fcntl" in run("python", "-c", "import fcntl", code=1)
    (tmp_path / "rows.csv.bz2").write_bytes(bz2.compress(b"x;y\n-2,5;a\n-1;a\n1;b\n2,5;b\n"))
    assert "Loaded 4 rows" in run("madgpu", "--dsn", dsn, "load", "rows.csv.bz2", "light_rows")
    fit = ["fit", "light_model", "light_rows", "--label", "y", "--epochs", "2", "--json"]
    assert json.loads(run("madgpu", "--dsn", dsn, *fit))["epochs"] == 2
    assert run("python", "-c", PROGRAM, dsn) == "4\nDataFrame 4\n[]\n"
    assert "./client[plots]" in run("madgpu", "--dsn", dsn, "plot", "light_model", code=1)


@pytest.mark.parametrize("command", [["install"], ["up", "--dir", "server"], ["demo"]])
def test_a_command_for_servers_names_what_to_install(run, command):
    assert '"pip install ."' in run("madgpu", *command, code=1)
