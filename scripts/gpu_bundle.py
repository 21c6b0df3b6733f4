"""`make gpu-bundle`: packs what `make gpu-check` needs on a machine with no network."""

import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent.parent / "dist" / "gpu-bundle.tar.xz"
PYTHON_VERSION = "3.12"
LARGEST_MIB = 60
# These come before the machine's own packages, whose Keras may be Keras 2.
OWN = ["keras>=3.12,<4", "nvidia-ml-py", "psycopg", "psycopg-binary"]
# These come after them, since the machine's framework may need other versions.
SHARED = ["absl-py", "h5py", "ml-dtypes", "namex", "numpy", "onnx", "optree", "packaging", "rich"]
# Keras on JAX imports scipy.sparse, which JAX no longer brings. The rest of SciPy would not fit.
SCIPY = ["_external", "_lib", "sparse"]
PROGRAMS = ["initdb", "pg_config", "pg_ctl", "postgres"]
MODULES = ["dict_snowball.so", "plpgsql.so", "plpython3.so"]
SHARE = ["*.*", "extension/pl*", "timezonesets", "tsearch_data", "zoneinfo"]
UNUSED = shutil.ignore_patterns(
    *("__pycache__", "config-3*", "ensurepip", "idlelib", "site-packages", "test", "tkinter"),
    *("_tkinter*", "_test*", "_sqlite3*", "_curses*", "readline*"),
)


def add_wheels(target, packages, *options):
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "2014")]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *platforms]
    command += ["--only-binary=:all:", f"--python-version={PYTHON_VERSION}", f"--target={target}"]
    subprocess.run([*command, "--no-warn-conflicts", *options, *packages], check=True)
    for tests in list(target.glob("*/**/tests")):
        shutil.rmtree(tests, ignore_errors=True)


def add_scipy(target, scratch):
    add_wheels(scratch, ["scipy"], "--no-deps")
    for part in (scratch / "scipy").iterdir():
        if part.is_dir() and part.name not in SCIPY:
            shutil.rmtree(part)
    shutil.rmtree(scratch / "scipy/sparse/linalg")
    shutil.rmtree(scratch / "scipy/sparse/csgraph")
    # JAX imports this, and uses it only to solve sparse equations.
    (scratch / "scipy/sparse/linalg.py").touch()
    shutil.move(scratch / "scipy", target)


def add_onnx_runtime(target, scratch):
    """Expressions need it. Its tools and its library for C programs would not fit."""
    add_wheels(scratch, ["onnxruntime>=1.18"], "--no-deps")
    shutil.rmtree(scratch / "bin", ignore_errors=True)
    unused = shutil.ignore_patterns("libonnxruntime.so*", "quantization", "tools", "transformers")
    shutil.copytree(scratch, target, ignore=unused, dirs_exist_ok=True)


def add_postgresql(target, prefix):
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not manager:
        sys.exit("make gpu-bundle needs micromamba, mamba or conda on PATH")
    command = [manager, "create", "--yes", "--quiet", "--prefix", prefix, "--override-channels"]
    subprocess.run([*command, "--channel", "conda-forge", "postgresql-plpython=18"], check=True)

    def keep(path):
        copy = target / path.relative_to(prefix)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy, ignore=UNUSED)
        else:
            shutil.copy2(path, copy)

    (library,) = {path.parent.resolve() for path in prefix.glob("lib/python3*/os.py")}
    shared = [path for pattern in SHARE for path in (prefix / "share").glob(pattern)]
    binaries = [prefix / "bin" / name for name in PROGRAMS] + [prefix / "lib" / n for n in MODULES]
    for path in (library, *shared, *binaries):
        keep(path)
    binaries += [prefix / path.relative_to(target) for path in target.glob("lib/*/lib-dynload/*")]
    listed = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=True).stdout
    for name in set(re.findall(rf"(\S+) => {re.escape(str(prefix))}/", listed)):
        keep(prefix / "lib" / name)
    # Most of the size of these is information for a debugger.
    bulky = ("lib/libpython3*", "lib/libstdc++*", "lib/*/lib-dynload/*.so")
    libraries = [path for pattern in bulky for path in target.glob(pattern)]
    subprocess.run(["strip", "--strip-debug", *libraries], check=True)
    # PL/Python only looks for this program, to find its standard library.
    (target / "bin" / "python3").touch(0o755)
    (target / "conda-meta").mkdir()
    (target / "conda-meta" / "prefix").write_text(str(prefix))


def main():
    if not shutil.which("strip"):
        sys.exit("make gpu-bundle needs the program strip; install binutils")
    BUNDLE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="madgpu-") as directory:
        content = Path(directory, "content")
        add_wheels(content / "own-packages", OWN, "--no-deps")
        add_wheels(content / "shared-packages", SHARED)
        add_scipy(content / "shared-packages", Path(directory, "scipy"))
        add_onnx_runtime(content / "shared-packages", Path(directory, "onnxruntime"))
        add_postgresql(content / "postgresql", Path(directory, "conda").resolve())
        filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "dict_size": 2**26}]
        with (
            lzma.open(BUNDLE, "w", filters=filters) as file,
            tarfile.open(None, "w", file) as bundle,
        ):
            for part in content.iterdir():
                bundle.add(part, part.name)
    size = BUNDLE.stat().st_size / 2**20
    print(f"{BUNDLE}: {size:.1f} MiB")
    if size >= LARGEST_MIB:
        sys.exit(f"that is more than {LARGEST_MIB} MiB; see what has grown")


if __name__ == "__main__":
    main()
