"""Give the server's account an interpreter and a package that it can read.

Root's Python often lies under a private home directory. Whatever the account cannot read is
mirrored into the server's directory, and a virtual environment there joins the pieces.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from madgpu.devices.host.installation import Installation, child_environment
from madgpu.devserver.account import Account
from madgpu.devserver.layout import Layout
from madgpu.devserver.mirror import mirror, mirror_file
from madgpu.install.files import write_atomically
from madgpu.install.programs import run, write_launcher

_DESCRIBE_INTERPRETER = """
import json, os, sys
real = os.path.realpath
paths = [real(sys._base_executable), real(sys.base_prefix), real(os.path.dirname(os.__file__))]
print(json.dumps(paths + [entry for entry in sys.path if entry.endswith("-packages")]))
"""


@dataclass(frozen=True)
class _Interpreter:
    base_program: Path
    base_prefix: Path
    standard_library: Path
    site_dirs: list[Path]

    @classmethod
    def describe(cls, python: str) -> _Interpreter:
        output = run(
            *(python, "-I", "-c", _DESCRIBE_INTERPRETER),
            failure=f"cannot run {python}",
            env=child_environment(),
        )
        program, prefix, standard_library, *site_dirs = map(Path, json.loads(output))
        return cls(program, prefix, standard_library, [path for path in site_dirs if path.is_dir()])


def readable_installation(
    installation: Installation, layout: Layout, account: Account, log: Callable[[str], None]
) -> Installation:
    """Returns `installation` if the account can read it, and otherwise a copy that it can read."""
    if account.is_caller:
        return installation
    interpreter = _Interpreter.describe(installation.python)
    package = Path(installation.package_dir)
    unreadable = {
        path for path in (package, *interpreter.site_dirs) if not account.can_read_all(path)
    }
    if not unreadable and account.can_execute(Path(installation.python)):
        return installation

    if not layout.python.exists():
        log(f"Staging Python and madgpu in {layout.python}, where {account.name} can read them")
    # The originals were private, so the copies are for the server's account alone.
    layout.python.mkdir(mode=0o750, exist_ok=True)
    os.chown(layout.python, -1, account.gid)

    def readable(directory: Path, staged_name: str) -> Path:
        if directory not in unreadable:
            return directory
        mirror(directory, layout.python / staged_name, leave_out=[layout.root])
        return layout.python / staged_name

    package = readable(package, "package/madgpu")
    site_dirs = [readable(path, f"site-{n}") for n, path in enumerate(interpreter.site_dirs)]
    program = interpreter.base_program
    variables: dict[str, str] = {}
    if not account.can_execute(program):
        program, variables = _stage_base(interpreter, layout)
    python = _make_environment(
        layout.python / "environment",
        program,
        interpreter.standard_library.name,
        [package.parent, *site_dirs],
    )
    launcher = layout.python / "python"
    write_launcher(launcher, python, variables)
    run(
        *(launcher, "-I", "-c", "import madgpu"),
        failure=f"{account.name} cannot run the copy of {installation.python}; "
        "use a Python that every user can read, or run as an ordinary user",
        env={"PATH": os.defpath},
        **account.process_options(),
    )
    return replace(installation, python=str(launcher), package_dir=str(package))


def _stage_base(interpreter: _Interpreter, layout: Layout) -> tuple[Path, dict[str, str]]:
    base = layout.python / "base"
    program = base / "bin" / interpreter.base_program.name
    program.parent.mkdir(parents=True, exist_ok=True)
    mirror_file(str(interpreter.base_program), str(program))
    unused = [interpreter.standard_library / name for name in ("site-packages", "test")]
    libraries = [name for name in ("lib", "lib64") if (interpreter.base_prefix / name).is_dir()]
    for name in libraries:
        mirror(interpreter.base_prefix / name, base / name, leave_out=[*unused, layout.root])
    # The program may look for its libpython by an absolute path, and then find the system's.
    return program, {"LD_LIBRARY_PATH": os.pathsep.join(str(base / name) for name in libraries)}


def _make_environment(root: Path, program: Path, library_name: str, paths: list[Path]) -> Path:
    python = root / "bin" / "python"
    site_packages = root / "lib" / library_name / "site-packages"
    for directory in (python.parent, site_packages):
        directory.mkdir(parents=True, exist_ok=True)
    if python.resolve() != program:
        python.unlink(missing_ok=True)
        python.symlink_to(program)
    write_atomically(root / "pyvenv.cfg", f"home = {program.parent}\n")
    # Unlike a plain line in this file, addsitedir also reads the directory's own .pth files.
    lines = [f"import site; site.addsitedir({str(path)!a})\n" for path in paths]
    write_atomically(site_packages / "staged.pth", "".join(lines))
    return python
