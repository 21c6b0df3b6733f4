"""Measures the time and the network traffic of merging the workers' weights on Greenplum."""

from __future__ import annotations

from collections import Counter
from statistics import median

from benchmarks import harness, workloads
from benchmarks.harness import Bench, Connection, Json, report, value
from benchmarks.workloads import perceptron, sequential

# This function returns the bytes that a host has received and sent, apart from loopback traffic.
_TRAFFIC = """
CREATE FUNCTION traffic() RETURNS int8[] LANGUAGE plpython3u AS $$
links = [line.replace(":", " ").split() for line in list(open("/proc/net/dev"))[2:]]
return [sum(int(link[column]) for link in links if link[0] != "lo") for column in (1, 9)]
$$"""
_LARGE, _SMALL = (sequential((28,), perceptron(*u)) for u in ((3560, 3560, 2), (8456, 2)))


def _prepare(connection: Connection) -> None:
    workloads.load(connection, "round_rows", workloads.tabular(96)[0])
    connection.execute(_TRAFFIC)


def _traffic(connection: Connection) -> Counter[str]:
    """The bytes that each segment host has sent. The key "" has the coordinator's, both ways."""
    sent = connection.execute(
        "SELECT hostname, max(t.bytes[2]) FROM gp_segment_configuration JOIN"
        " (SELECT gp_segment_id, traffic() FROM gp_dist_random('gp_id') OFFSET 0) AS t(id, bytes)"
        " ON id = content AND role = 'p' GROUP BY 1"
    )
    return Counter({**dict(sent.fetchall()), "": sum(value(connection, "SELECT traffic()"))})


def _one_round(
    connection: Connection, network: object, rounds: int
) -> tuple[float, dict[str, float]]:
    """Returns the seconds and the bytes of one round.

    The figures of a one-epoch fit are subtracted from those of a longer fit, which leaves only
    rounds.
    """
    settings: Json = {"quiet": True, "architecture": network, "compile_params": "optimizer='sgd'"}
    harness.fit(connection, "round_rows", epochs=1, **settings)
    seconds, marks = [], [_traffic(connection)]
    for epochs in (1, 1 + rounds):
        seconds.append(harness.fit(connection, "round_rows", epochs=epochs, **settings)["seconds"])
        marks.append(_traffic(connection))
    before, between, after = marks
    sent = {host: (after[host] - 2 * between[host] + before[host]) / rounds for host in after}
    return (seconds[1] - seconds[0]) / rounds, sent


def rounds(bench: Bench) -> None:
    """Greenplum: a round's bytes and time, with so few rows that training takes almost no time."""
    if not bench.greenplum:
        print("needs Greenplum")
        return
    with bench.connect() as connection:
        _prepare(connection)
        ours = [_one_round(connection, _LARGE, 8) for _ in range(bench.runs)]
        size = value(connection, "SELECT sum(length(data)) FROM bench_model")
        small = median(_one_round(connection, _SMALL, 60)[0] for _ in range(bench.runs))
        empty = harness.median_time(
            lambda: connection.execute("SELECT traffic() FROM gp_dist_random('gp_id')"), 31
        )
        segments = connection.execute("SELECT hostname, segments FROM madgpu.hosts").fetchall()
    seconds = median(each[0] for each in ours)
    sent = {host: median(each[1][host] for each in ours) for host in ours[0][1]}
    print(f"a round of a 1 MB model: {small * 1e3:.0f} ms; an empty dispatch: {empty * 1e3:.1f} ms")
    print(f"a round of a {size / 1e6:.0f} MB model: {seconds:.2f} s")
    report("MB on the coordinator's link", sent[""] / 1e6, 1, "both ways")
    for host, count in segments:
        detail = f"{sent[host] / 1e6:.0f} MB"
        report(f"models sent by a host of {count} segments", sent[host] / size, 2.5, detail)
