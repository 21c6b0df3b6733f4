"""The `madgpu` command: its entry point and exit codes."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from madgpu.cli.arguments import parse_arguments
from madgpu.cli.commands import COMMANDS
from madgpu.client.spelling import as_flags
from madgpu.client.terminal import printable
from madgpu.common.errors import MadgpuError

FAILURE = 1
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parse_arguments(argv)
    try:
        with as_flags():
            status = COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("madgpu: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reading program, such as head, has ended. Python's flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILURE
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MadgpuError as error:
        return _fail(str(error))
    return status or 0


def _fail(message: str) -> int:
    print(f"madgpu: error: {printable(message)}", file=sys.stderr)
    return FAILURE
