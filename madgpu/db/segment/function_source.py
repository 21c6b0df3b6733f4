"""Reads a function's code from the catalog, and gives it to a worker.

This is the only way in which code reaches a worker. A member can falsify whatever the coordinator
reads or sends, so the segment runs its own query, and checks the caller's rights itself.
"""

from __future__ import annotations

from madgpu.common.errors import NO_PRIVILEGE, MadgpuError
from madgpu.db.runtime.session import Session
from madgpu.db.segment.addresses import Owner, blaming
from madgpu.devices.host import workers
from madgpu.worker.workloads.function.messages import DefineFunction

# These are conditions on the row p of pg_proc. They depend on no search path. Only a superuser can
# write the body of a plpython3u function.
_EQUALS = "OPERATOR(pg_catalog.=)"
IS_FOR_MADGPU = (
    f"COALESCE(p.proargtypes[0] {_EQUALS} 'madgpu.batches'::pg_catalog.regtype::pg_catalog.oid"
    f" AND p.prolang {_EQUALS} (SELECT l.oid FROM pg_catalog.pg_language l"
    f" WHERE l.lanname {_EQUALS} 'plpython3u' AND NOT l.lanpltrusted), false)"
)
MAY_RUN = (
    "(pg_catalog.has_function_privilege(p.oid, 'EXECUTE')"
    " AND pg_catalog.has_schema_privilege(p.pronamespace, 'USAGE'))"
)


async def define(session: Session, secret: str, worker: int, oid: int) -> None:
    found = await session.rows(
        "SELECT p.proname, p.prosrc, p.proargnames, p.proargmodes,"
        " pg_catalog.host(pg_catalog.inet_server_addr()) AS address FROM pg_catalog.pg_proc p"
        f" WHERE p.oid {_EQUALS} {oid:d}::pg_catalog.oid AND {IS_FOR_MADGPU} AND {MAY_RUN}"
    )
    if not found:
        raise MadgpuError(
            f"function {oid} is gone, is not one for madgpu.apply, or may not be run by this role",
            NO_PRIVILEGE,
        )
    name, body, names, modes, address = found[0].values()
    modes = modes or "i" * len(names or ())
    first, *others = [each for each, mode in zip(names or (), modes) if mode in "ibv"] or [""]
    request = DefineFunction(name, body, [first or "batches", *others], address)
    with blaming(worker):
        owner = await Owner.of(session, secret)
        await workers.ask(owner.address(worker), request, session.pause)
