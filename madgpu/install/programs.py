"""Run other programs, and write the small scripts that start them."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.install.files import write_atomically

_LINES_SHOWN = 12


def run(*command: str | Path, failure: str, **options: Any) -> str:
    """Returns the command's output. If it fails, raises `failure` with its last lines of output."""
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            **options,
        )
    except OSError as error:
        raise MadgpuError(f"{failure}: {command[0]}: {error.strerror}", NOT_READY) from error
    if result.returncode != 0:
        said = last_lines(result.stderr or result.stdout) or f"exit status {result.returncode}"
        raise MadgpuError(f"{failure}:\n{said}", NOT_READY)
    return str(result.stdout)


def last_lines(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-_LINES_SHOWN:])


def write_launcher(path: Path, program: Path, variables: Mapping[str, str]) -> None:
    """Writes a script that sets `variables` and then executes `program`.

    The value of a variable whose name ends in PATH is put before its existing value.
    """
    lines = ["#!/bin/sh"]
    for name, value in variables.items():
        rest = f'"${{{name}:+{os.pathsep}${name}}}"' if name.endswith("PATH") else ""
        lines.append(f"export {name}={shlex.quote(value)}{rest}")
    lines.append(f'exec {shlex.quote(str(program))} "$@"')
    write_atomically(path, "\n".join(lines) + "\n", mode=0o755)
