"""Devices, the queue and a workload of one's own, on hosts with no Keras, TensorFlow or NumPy."""

import psycopg
import pytest

import madgpu
from tests.helpers import paths
from tests.helpers.database import Database, eventually
from tests.helpers.second_installation import changed_package, installed

VERSION = f"{madgpu.__version__}.toy"
TOY = paths.ROOT / "tests/helpers/toy_workload"

# What db/api would have for the toy workload: a function that runs its job.
CALL = """
from madgpu.db.coordinator.jobs.cluster import cluster_for
from madgpu.db.coordinator.jobs.result_table import ResultTable
from madgpu.db.coordinator.jobs.row_feed import RowFeed
from madgpu.db.coordinator.jobs.worker_group import running_job
from madgpu.db.coordinator.sources.opening import open_source
from madgpu.devices.placement.options import Placement
from madgpu.protocol import Program
from madgpu.protocol.row_buffer import new_marker
from madgpu.worker.workloads.toy import OpenNumbers, SumNumbers

async def sums(session, output, options):
    placement, marker = Placement.from_options(options), new_marker()
    cluster = await cluster_for(session, placement.workers)
    cluster.prepare_scans()
    source = await open_source(session, "numbers", "source")
    feed = await RowFeed.of(cluster, source)
    columns = {"total": "bigint", "gpu": "text"}
    table = await ResultTable.claim(cluster, output, columns, {}, source.table)
    async with running_job(cluster, placement, Program("toy"), output) as group:
        await feed.start(group)
        await group.confirm_devices()
        await group.ask(OpenNumbers(marker.hex()))
        await feed.scan(group, marker, [f"decode('{marker.hex()}', 'hex') || s.n::text::bytea"])
        await group.ask(SumNumbers())
        return await table.fill(group)

_FUNCTIONS["sums"] = sums
"""
WRAPPER = """
CREATE FUNCTION madgpu.sums(output text, options json) RETURNS bigint LANGUAGE sql AS $$
SELECT (madgpu._call('sums', json_build_object('output', output, 'options', options))).value::bigint
$$
"""


def package_with_the_toy():
    added = {"madgpu/worker/workloads/toy": TOY}
    return changed_package("madgpu/db/api/__init__.py", lambda text: text + CALL, added)


@pytest.fixture(scope="module")
def bare(dsn, private_server, scratch_database):
    """A database whose workers have NVML's bindings, and no other library."""
    with (
        Database(dsn) as db,
        installed(db, private_server, package_with_the_toy(), VERSION, only=["pynvml"]),
        scratch_database() as own_dsn,
        Database(own_dsn) as own,
    ):
        own.run(f"CREATE EXTENSION madgpu VERSION '{VERSION}'")
        own.run(WRAPPER)
        own.run("CREATE TABLE numbers AS SELECT n, n % 2 AS y FROM generate_series(1, 100000) n")
        own.call("configure_host", "*", {"simulated_gpus": 3})
        yield own


def test_the_toy_workload_has_under_50_lines():
    assert sum(len(path.read_text().splitlines()) for path in TOY.glob("*.py")) < 50


def test_keras_is_really_missing(bare):
    checks = {row["check_name"]: row["ok"] for row in bare.call("doctor")}
    assert checks["interpreter"] and checks["framework"] is False
    with pytest.raises(psycopg.Error, match="install"):
        bare.fit("model", "numbers", "y")


def test_devices_are_listed_and_placed(bare):
    listed = bare.column("SELECT gpu_uuid FROM madgpu.gpus")
    placed = [row["gpu_uuid"] for row in bare.call("device_map", bare.several(3))]
    assert len(set(placed)) == len(placed) >= 3 and set(placed) <= set(listed)


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_rows_go_through_the_workload_into_a_table(bare, device):
    options = {"device": device, **bare.several(3)}
    workers = len(bare.call("device_map", options))
    assert bare.call("sums", f"on_{device}", options) == [{"sums": workers}]
    found = bare.row(f"SELECT sum(total), count(DISTINCT gpu) FROM on_{device}")
    assert found == {"sum": 5_000_050_000, "count": workers if device == "gpu" else 0}
    assert bare.value("SELECT sum(load) FROM madgpu.gpus") == 0


def test_its_job_waits_for_a_gpu_and_is_accounted(bare, configure, hold_gpus):
    configure(simulated_gpus=3)
    release = hold_gpus()
    with Database(bare.dsn) as other:
        job = other.later("call", "sums", "queued", {"device": "gpu"})
        waiting = "SELECT model FROM madgpu.jobs WHERE state = 'waiting' AND reason > ''"
        assert eventually(lambda: bare.column(waiting)) == ["queued"]
        release()
        job.result(60)
    assert bare.value("SELECT sum(total) FROM queued") == 5_000_050_000
    assert bare.column("SELECT state FROM madgpu.usage WHERE model = 'queued'") == ["done"]
