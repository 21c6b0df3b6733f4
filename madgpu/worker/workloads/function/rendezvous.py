"""Lets the workers of a distributed program find each other, as they would under torchrun."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import socket
import struct

from madgpu.common.errors import NOT_READY, MadgpuError
from madgpu.common.options import integer
from madgpu.worker.workloads.function.messages import Rendezvous

_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def choose(hostname: str | None, segment_address: str | None) -> Rendezvous:
    """A free port, and an address that the other hosts can reach, if there are any."""
    address = _LOOPBACK
    if hostname is not None:
        address = segment_address or _LOOPBACK
        if ipaddress.ip_address(address).is_loopback:
            with contextlib.suppress(OSError):
                address = socket.gethostbyname(hostname)
        if ipaddress.ip_address(address).is_loopback:
            raise MadgpuError(
                f"{hostname} has only a loopback address, at which the other hosts cannot reach a "
                "distributed program; give that name its real address in the host's /etc/hosts",
                NOT_READY,
            )
    with socket.socket(_family(address)) as probe:
        probe.bind(("", 0))
        return Rendezvous(address, probe.getsockname()[1])


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET if ipaddress.ip_address(address).version == 4 else socket.AF_INET6


def _interface_towards(address: str, port: int) -> str | None:
    with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
        # This only looks the route up, and sends nothing.
        probe.connect((address, port))
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                found = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(found[20:24]) == probe.getsockname()[0]:
                    return name
    return None


def variables(address: str, port: int, rank: int, world_size: int) -> dict[str, str]:
    """Each worker sees one GPU, so each is a node of one process, and its LOCAL_RANK is 0."""
    return {
        "MASTER_ADDR": str(ipaddress.ip_address(address)),
        "MASTER_PORT": str(integer(1024, 65535)("port", port)),
        "RANK": f"{rank:d}",
        "GROUP_RANK": f"{rank:d}",
        "WORLD_SIZE": f"{world_size:d}",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
    }


def default_variables(address: str, port: int) -> dict[str, str]:
    """Gloo would listen on whatever the hostname resolves to, which is often a loopback address."""
    interface = _interface_towards(address, port)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}
