"""`make gpu-check`: joins this Python, this checkout and the bundle in a temporary environment."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from pathlib import Path

from gpu_bundle import BUNDLE, PYTHON_VERSION

CHECKOUT = Path(__file__).resolve().parent.parent


def relocate(postgresql):
    """Rewrites the installation prefix in conda's programs, which pad each path with zero bytes."""
    old, new = (postgresql / "conda-meta" / "prefix").read_bytes(), os.fsencode(postgresql)

    def moved(found):
        text = found[0].rstrip(b"\0").replace(old, new)
        if len(text) >= len(found[0]):
            sys.exit(f"the path {postgresql} is too long; set TMPDIR to a shorter one")
        return text.ljust(len(found[0]), b"\0")

    for path in (*postgresql.glob("bin/*"), *postgresql.glob("lib/*.so*")):
        path.write_bytes(re.sub(re.escape(old) + rb"[^\0]*\0+", moved, path.read_bytes()))


def main():
    os.umask(0o022)
    version = "{}.{}".format(*sys.version_info)
    packages = [entry for entry in sys.path if entry.endswith("-packages")]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory(prefix="madgpu-") as directory:
        root = Path(directory).resolve()
        root.chmod(0o755)
        if BUNDLE.exists() and version == PYTHON_VERSION:
            with tarfile.open(BUNDLE) as bundle:
                bundle.extractall(root, filter="data")
            relocate(root / "postgresql")
            packages = [str(root / "own-packages"), *packages, str(root / "shared-packages")]
            variables.setdefault("MADGPU_PG_CONFIG", str(root / "postgresql/bin/pg_config"))
        elif BUNDLE.exists():
            print(f"The bundle is for Python {PYTHON_VERSION}, so Python {version} cannot use it.")
        # Workers ignore PYTHONPATH, and the server's user may not be able to read the checkout.
        for name in ("madgpu", "sql"):
            shutil.copytree(CHECKOUT / name, root / "source" / name, copy_function=shutil.copyfile)
        venv.create(root / "python", symlinks=True)
        lines = [f"import site; site.addsitedir({each!a})" for each in packages]
        joining = root / f"python/lib/python{version}/site-packages/joined.pth"
        joining.write_text("\n".join([str(root / "source"), *lines]) + "\n")
        python = root / "python/bin/python"
        # The server's user cannot write compiled modules here, and would compile them each time.
        compiled = [root / name for name in ("source", "own-packages") if (root / name).exists()]
        subprocess.run([python, "-m", "compileall", "-qq", "-j0", *compiled])
        command = [python, "-I", "-m", "madgpu.gpu_check", *sys.argv[1:]]
        return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    sys.exit(main())
