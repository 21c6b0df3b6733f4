"""What madgpu needs from the database process that SQL does not offer, by way of ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError

# This is well under the number of transient files at which the server raises its own error.
_MOST_ABORT_PIPES = 200
_INTERRUPT_SWITCH = "PLy_enter_python_intepreter"


class _Setting(ctypes.Structure):
    """The first members of the server's config_generic."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("context", ctypes.c_int),
        ("group", ctypes.c_int),
        ("description", ctypes.c_char_p),
    )


_abort_pipes: set[AbortPipe] = set()
# The overrides of the search path that are in force, each with its subtransaction's id.
_overrides: list[tuple[AbortPipe, int]] = []
_RESULT_TYPES: dict[str, Any] = {
    "ActiveSnapshotSet": ctypes.c_bool,
    "GetActiveSnapshot": ctypes.c_void_p,
    "GetConfigOption": ctypes.c_char_p,
    "GetCurrentStatementStartTimestamp": ctypes.c_int64,
    "GetCurrentTransactionStartTimestamp": ctypes.c_int64,
    "GetSessionUserId": ctypes.c_uint32,
    "GetUserId": ctypes.c_uint32,
    "IsResQueueLockedForPortal": ctypes.c_bool,
    "get_guc_variables": ctypes.POINTER(ctypes.POINTER(_Setting)),
    "superuser": ctypes.c_bool,
}


class _Server(ctypes.CDLL):
    """Finds each function at its first use, so that this module loads outside a server too."""

    def __getitem__(self, name: str) -> Any:
        function = super().__getitem__(name)
        function.restype = _RESULT_TYPES.get(name, ctypes.c_int)
        return function


_server = _Server(None)


@functools.cache
def _variable(name: str, kind: Any) -> Any:
    """One of the server's variables, or None if it has none of that name."""
    try:
        return kind.in_dll(_server, name)
    except ValueError:
        return None


def setting(name: str) -> str | None:
    value: bytes | None = _server.GetConfigOption(name.encode(), True, False)
    return None if value is None else value.decode()


def custom_setting_names() -> list[str]:
    """The settings that no library defines, such as app.tenant. pg_settings does not list them."""
    count = ctypes.c_int(-1)
    # Before PostgreSQL 16 it takes no argument, and another function gives the count.
    every = _server.get_guc_variables(ctypes.byref(count))
    listed = every[: count.value if count.value >= 0 else _server.GetNumConfigOptions()]
    return [e[0].name.decode() for e in listed if e[0].description == b"GUC placeholder variable"]


def free_resource_queue_slot() -> None:
    """Frees the statement's slot. Greenplum waits for it and takes it again at the next query."""
    portal = _variable("ActivePortal", ctypes.c_void_p)
    # A server that lacks the function cannot say whether there is a slot to free.
    if not hasattr(_server, "IsResQueueLockedForPortal"):
        return
    if portal and _server.IsResQueueLockedForPortal(portal):
        _server.ResUnLockPortal(portal)


def leave_resource_queue() -> None:
    """This connection's later statements take no slot of Greenplum's resource queues."""
    _variable("ResourceScheduler", ctypes.c_bool).value = False


@dataclass(frozen=True)
class Process:
    """The fixed facts of this database process.

    They decide whether a query is safe here, so they are read from the server's memory.
    """

    version: int
    # Cloudberry's single-node mode has no segments, and counts as PostgreSQL.
    greenplum: bool = False
    # The segment's content id. It is -1 on the coordinator, and on PostgreSQL.
    content: int = -1
    # Whether its queries reach Greenplum's segments.
    dispatches: bool = False
    # This is false in Greenplum's reader processes, which end their transaction with each
    # statement.
    keeps_transaction: bool = True

    @classmethod
    def this(cls) -> Process:
        version, content = int(setting("server_version_num") or 0), setting("gp_contentid")
        if content is None or setting("gp_internal_is_singlenode") == "on":
            return cls(version)
        role = setting("gp_session_role") or setting("gp_role")
        writes = role != "execute" or setting("gp_is_writer") == "on"
        return cls(version, True, int(content), role == "dispatch", writes)


def role_id() -> int:
    """The id of current_user. A caller could falsify a query's result, but not this."""
    return int(_server.GetUserId())


def login_id() -> int:
    """The id of session_user."""
    return int(_server.GetSessionUserId())


def is_superuser() -> bool:
    return bool(_server.superuser())


def database_id() -> int:
    return int(_variable("MyDatabaseId", ctypes.c_uint32).value)


def greenplum_session() -> int | None:
    """Greenplum's id for this session. It changes when the coordinator has lost a segment."""
    number = _variable("gp_session_id", ctypes.c_int)
    return None if number is None else number.value


def _snapshot() -> bytes:
    snapshot = ctypes.c_void_p(_server.GetActiveSnapshot())
    buffer = ctypes.create_string_buffer(_server.EstimateSnapshotSpace(snapshot))
    _server.SerializeSnapshot(snapshot, buffer)
    # This leaves out the padding after the snapshot's two booleans, which is not initialized.
    return buffer.raw[:18] + buffer.raw[20:]


def statement_start() -> int:
    """When the client's present statement began."""
    return int(_server.GetCurrentStatementStartTimestamp())


def statement_identity(process: Process, in_trigger: bool) -> object:
    """A value that stays equal for as long as a query would give the same result as before.

    It is None where that cannot be known.
    """
    if process.dispatches or not _server.ActiveSnapshotSet():
        return None
    view: object
    if process.greenplum:
        # The command count does not advance outside a dispatched statement.
        if process.content < 0:
            return None
        view = _variable("gp_command_count", ctypes.c_int).value
    elif in_trigger:
        # A volatile trigger has a new snapshot for each row of its one statement.
        view = _server.GetCurrentCommandId(False), _server.GetCurrentTransactionStartTimestamp()
    else:
        view = _snapshot()
    return (
        view,
        _server.GetCurrentStatementStartTimestamp(),
        _server.GetCurrentSubTransactionId(),
        _server.GetUserId(),
        _variable("namespace_search_path", ctypes.c_char_p).value,
    )


def python_interruptible() -> ctypes.c_bool:
    """Greenplum's switch for raising KeyboardInterrupt on a cancel, at any instruction.

    It sets it at each call of PL/Python. Clearing it makes a cancel wait for a query, as on
    PostgreSQL, so that it cuts no clean-up short and cannot go off in a later statement.
    """
    switch: ctypes.c_bool | None = _variable(_INTERRUPT_SWITCH, ctypes.c_bool)
    return ctypes.c_bool() if switch is None else switch


def hides_interrupt_switch() -> bool:
    """Whether this is a server of Greenplum's family on which madgpu cannot reach that switch."""
    is_family = setting("gp_contentid") is not None
    return is_family and _variable(_INTERRUPT_SWITCH, ctypes.c_bool) is None


def hold_interrupts(hold: bool) -> None:
    """Puts off a cancel, or lets it through again. Any error in the server also lets it through.

    Greenplum releases a subtransaction on the segments first. A cancel at that moment makes it roll
    back what they have already released, and the statement then fails with an internal error.
    """
    _variable("InterruptHoldoffCount", ctypes.c_int32).value = int(hold)


def override_search_path(pin: bool) -> None:
    """Makes names resolve in pg_catalog alone, or ends that. An error's rollback ends it too.

    This replaces SET search_path on a function. Greenplum may evaluate such a function while it
    binds a statement. Outside a transaction block it then commits, to tell its segments of the
    setting, and that destroys the statement's portal.
    """
    while _overrides and _overrides[-1][0].is_cut:
        _overrides.pop()[0].close()
    level = _server.GetCurrentSubTransactionId()
    if pin:
        _overrides.append((AbortPipe(), level))
        # The structure has an empty list of schemas, and then the flag that adds pg_catalog.
        _server.PushOverrideSearchPath((ctypes.c_uint64 * 3)(0, 1, 0))
    # Anyone may call this, and a pop without its push would raise an error through Python.
    elif _overrides and _overrides[-1][1] == level:
        _overrides.pop()[0].close()
        _server.PopOverrideSearchPath()


def client_socket() -> int:
    """The socket to the client, or -1 if there is none. A segment's client is the coordinator."""
    port = _variable("MyProcPort", ctypes.c_void_p)
    # The socket is the structure's first member in every version.
    return ctypes.c_int.from_address(port.value).value if port else -1


class _TransactionHooks:
    """The server's callbacks for the end of a transaction and of a subtransaction."""

    # This is the server's number for the event SUBXACT_EVENT_ABORT_SUB.
    _SUBTRANSACTION_ABORTS = 2

    def __init__(self) -> None:
        # Each function that waits, with the id of the subtransaction that added it.
        self.waiting: list[tuple[int, Callable[[bool], None]]] = []
        # These are the server's numbers for the events commit, abort and prepare.
        events = (0, 1, 2) if Process.this().version < 90500 else (0, 2, 4)
        self._commits = dict(zip(events, (True, False, True)))
        number, pointer = ctypes.c_uint32, ctypes.c_void_p
        self._callbacks = (
            ctypes.CFUNCTYPE(None, number, pointer)(self._on_transaction),
            ctypes.CFUNCTYPE(None, number, number, number, pointer)(self._on_subtransaction),
        )
        _server.RegisterXactCallback(self._callbacks[0], None)
        _server.RegisterSubXactCallback(self._callbacks[1], None)

    def _on_transaction(self, event: int, argument: object) -> None:
        if event in self._commits:
            self._end(0, self._commits[event])

    def _on_subtransaction(self, event: int, own: int, parent: int, argument: object) -> None:
        if event == self._SUBTRANSACTION_ABORTS:
            self._end(own, committed=False)

    def _end(self, subtransaction: int, committed: bool) -> None:
        # Ids only rise, so a subtransaction with a higher id began inside the one that ends.
        ending = [function for added, function in self.waiting if added >= subtransaction]
        self.waiting = [each for each in self.waiting if each[0] < subtransaction]
        with contextlib.ExitStack() as calls:
            for function in ending:
                calls.callback(function, committed)


_transaction_hooks = functools.cache(_TransactionHooks)


def at_transaction_end(function: Callable[[bool], None]) -> None:
    """Calls the function when the transaction ends, or is rolled back to an earlier savepoint.

    Its argument says whether the transaction has committed. It must not run a query.
    """
    _transaction_hooks().waiting.append((_server.GetCurrentSubTransactionId(), function))


class AbortPipe:
    """A pipe that hangs up when the present transaction, or subtransaction, aborts or ends.

    No code of madgpu need run for that: the writing end is one of the server's transient files.
    """

    def __init__(self) -> None:
        if len(_abort_pipes) >= _MOST_ABORT_PIPES:
            raise MadgpuError("this connection has too many workers; reconnect", LIMIT_EXCEEDED)
        _abort_pipes.add(self)
        self._writable = _server.OpenTransientFile(os.devnull.encode(), os.O_WRONLY, 0)
        self.readable, writable = os.pipe()
        os.dup2(writable, self._writable, inheritable=False)
        os.close(writable)
        self._close_writable: Callable[[int], object] = _server.CloseTransientFile

    @property
    def is_cut(self) -> bool:
        try:
            return not os.path.sameopenfile(self._writable, self.readable)
        except OSError:
            return True

    def outlive_transaction(self) -> None:
        """From now on, the pipe hangs up only when it is closed or this process ends."""
        if not self.is_cut:
            copy = os.dup(self._writable)
            self._close_writable(self._writable)
            self._writable, self._close_writable = copy, os.close

    def close(self) -> None:
        if not self.is_cut:
            self._close_writable(self._writable)
        os.close(self.readable)
        _abort_pipes.remove(self)
