"""Reads the cluster that a user describes to plan_devices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from madgpu.common.errors import LIMIT_EXCEEDED, MadgpuError, suggestion
from madgpu.common.options import (
    Rule,
    bad_value,
    boolean,
    check_options,
    choice,
    integer,
    load_json,
    number,
    short_text,
    shown,
)
from madgpu.devices.placement.cluster import Gpu, Host, Segment

MOST_SEGMENTS = 20_000
MOST_GPUS_A_HOST = 128


def _list_of_at_most(most: int) -> Rule:
    def check(key: str, value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise bad_value(key, "a list", value)
        if len(value) > most:
            raise MadgpuError(
                f'"{key}" has {len(value)} entries; the limit is {most}', LIMIT_EXCEEDED
            )
        return value

    return check


def _object(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise bad_value(key, "a JSON object", value)
    return value


def _ignored(key: str, value: Any) -> None:
    return None


_CLUSTER_RULES: dict[str, Rule] = {"segments": _list_of_at_most(MOST_SEGMENTS), "hosts": _object}
_SEGMENT_RULES: dict[str, Rule] = {
    "content": integer(-1, 2**31 - 1),
    "hostname": short_text,
    "role": choice("p", "m"),
    "status": choice("u", "d"),
    # These keys are ignored, so that rows of gp_segment_configuration can be passed as they are.
    **dict.fromkeys(
        ("dbid", "preferred_role", "mode", "port", "address", "datadir", "warehouseid"), _ignored
    ),
}
_HOST_RULES: dict[str, Rule] = {
    "cores": integer(1, 1_000_000),
    "reserve_cores": integer(0, 1_000_000),
    "gpus": _list_of_at_most(MOST_GPUS_A_HOST),
}
_GPU_RULES: dict[str, Rule] = {
    "uuid": short_text,
    "name": short_text,
    "memory_mb": integer(1, 10**9),
    "outside_mb": integer(0, 10**9),
    "load": number(0, 1),
    "usable": boolean,
    "exclusive": boolean,
}


def describe(cluster_json: str) -> tuple[list[Segment], dict[str, Host]]:
    """The acting primaries and the hosts of a described cluster."""
    given = None if cluster_json is None else load_json(cluster_json, "cluster")
    cluster = _fields(given, _CLUSTER_RULES, "cluster", "segments", "hosts")
    hosts = {name: _host(host, f"host {shown(name)}") for name, host in cluster["hosts"].items()}
    segments = []
    for position, entry in enumerate(cluster["segments"]):
        fields = _fields(entry, _SEGMENT_RULES, f"segments[{position}]", "content", "hostname")
        if fields["content"] < 0 or fields.get("role", "p") != "p":
            continue
        name = fields["hostname"]
        if name not in hosts:
            raise MadgpuError(
                f'segment {fields["content"]} is on {shown(name)}, which "hosts" does not describe'
                + suggestion(name, filter(str.isprintable, hosts))
            )
        segments.append(Segment(fields["content"], name))
    if not segments:
        raise MadgpuError('cluster has no acting primary: a segment of role "p" and content >= 0')
    _refuse_repeats((s.content for s in segments), "cluster has two primaries with content")
    return segments, hosts


def _host(given: Any, where: str) -> Host:
    fields = _fields(given, _HOST_RULES, where, "cores")
    gpus = tuple(
        Gpu(
            index,
            **_fields(gpu, _GPU_RULES, f"GPU {index} of {where}", "uuid", "name", "memory_mb"),
        )
        for index, gpu in enumerate(fields.pop("gpus", ()))
    )
    _refuse_repeats((gpu.uuid for gpu in gpus), f"{where} has two GPUs with uuid")
    return Host(gpus=gpus, **fields)


def _fields(given: Any, rules: Mapping[str, Rule], where: str, *required: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise MadgpuError(f"{where} must be a JSON object, not {shown(given)}")
    try:
        fields = check_options(given, rules, "key")
    except MadgpuError as error:
        raise MadgpuError(f"{where}: {error}", error.sqlstate) from None
    for key in required:
        if key not in fields:
            raise MadgpuError(f'{where} needs the key "{key}"')
    return fields


def _refuse_repeats(values: Iterable[Hashable], complaint: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise MadgpuError(f"{complaint} {shown(value)}")
