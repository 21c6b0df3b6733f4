"""Runs a command so that neither it nor any of its children outlives the right to use the GPUs.

`madgpu run` starts this file as a script, the keeper, which starts the command. The command stays
in the caller's process group, so it keeps the terminal. The keeper leaves that group. If either
`madgpu run` or the keeper is killed, the other one ends the command. It works only on Linux.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NoReturn

# These are the statuses that a shell gives.
CANNOT_RUN, NOT_FOUND = 126, 127
# A process has this long between SIGTERM and SIGKILL.
_GRACE_SECONDS = 2.0
_TICK_SECONDS = 0.05
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SI_KERNEL = 0x80
# A key of the terminal sends these to the whole process group, and so to the command too.
_KEYS = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = {*_KEYS, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}


def run(
    command: Sequence[str], environment: Mapping[str, str], check: Callable[[], None], held: int
) -> int:
    """Returns the command's exit status, once all its processes have ended.

    `check` is called often, and raises to end the command. A copy of the descriptor `held` stays
    open for as long as the command lives, even if this process does not.
    """
    earlier_children = _children()[os.getpid()]
    with contextlib.ExitStack() as stack:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        stack.callback(_prctl, _PR_SET_CHILD_SUBREAPER, 0)
        stack.callback(_end_descendants, earlier_children)
        readable, writable = os.pipe()
        inherited = readable, os.dup(held)
        for descriptor in inherited:
            os.set_inheritable(descriptor, True)
        arguments = [sys.executable, "-I", "-S", __file__, *map(str, inherited), *command]
        keeper = os.posix_spawn(sys.executable, arguments, environment)
        for descriptor in inherited:
            os.close(descriptor)
        try:
            with contextlib.closing(os.fdopen(writable, "wb")):
                while (status := _status_of(keeper)) is None:
                    check()
                    _pass_on_signal(keeper)
        except BaseException:
            # The keeper ends the command when its pipe closes.
            os.waitpid(keeper, 0)
            raise
        return status


def _keep(pipe: int, held: int, command: Sequence[str]) -> int:
    for descriptor in (pipe, held):
        os.set_inheritable(descriptor, False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = os.fork()
    if child == 0:
        _become(command)
    os.setsid()
    while (status := _status_of(child, reaps_orphans=True)) is None:
        if select.select([pipe], [], [], 0)[0]:
            break
        _pass_on_signal(child)
    _end_descendants()
    return status or 0


def _become(command: Sequence[str]) -> NoReturn:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python ignores these two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        print(f"madgpu: error: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _status_of(child: int, reaps_orphans: bool = False) -> int | None:
    """The child's exit status as a shell gives it, or None if it still runs."""
    while True:
        ended, status = os.waitpid(-1 if reaps_orphans else child, os.WNOHANG)
        if ended in (0, child):
            code = os.waitstatus_to_exitcode(status)
            return (code if code >= 0 else 128 - code) if ended else None


def _pass_on_signal(child: int) -> None:
    """Waits a moment for a signal, and sends it to the child."""
    received = signal.sigtimedwait(_PASSED_ON, _TICK_SECONDS)
    if received and not (received.si_signo in _KEYS and received.si_code == _SI_KERNEL):
        os.kill(child, received.si_signo)


def _children() -> Mapping[int, list[int]]:
    """The ids of all processes, by their parent's id."""
    found = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            found[int(stat.read().rpartition(b")")[2].split()[1])].append(int(name))
    return found


def _descendants(spared: Collection[int]) -> list[int]:
    children = _children()
    found = [pid for pid in children[os.getpid()] if pid not in spared]
    for pid in found:
        found += children[pid]
    return found


def _end_descendants(spared: Collection[int] = ()) -> None:
    """A process that has left its parent or its session is among them, because it was adopted."""
    deadline, asked = time.monotonic() + _GRACE_SECONDS, set()
    while alive := _descendants(spared):
        for pid in alive:
            with contextlib.suppress(OSError):
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    asked.add(pid)
                    os.kill(pid, signal.SIGTERM)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        time.sleep(_TICK_SECONDS)


if __name__ == "__main__":
    os._exit(_keep(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
