import json
from collections import Counter

import psycopg
import pytest

from tests.helpers import nvml_stand_in, paths
from tests.helpers.database import eventually
from tests.helpers.networks import PACKAGE

CASES = json.loads((paths.CASES / "placement.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_placement_case(db, case):
    if case.get("error"):
        with pytest.raises(psycopg.Error, match=r"madgpu: .*gpu"):
            db.call("plan_devices", case["cluster"], case["options"])
        return
    rows = db.call("plan_devices", case["cluster"], case["options"])
    assert [row["gpu_uuid"] or row["device"] for row in rows] == case["expect"]
    assert all(row["reason"] for row in rows)
    if "cpu_threads" in case:
        assert [row["cpu_threads"] for row in rows] == case["cpu_threads"]


def test_each_host_gives_its_gpus_to_its_first_segments(db, configure):
    configure(simulated_gpus=1)
    rows = db.call("device_map", db.several())
    assert len(rows) >= 3
    on_host = Counter(row["hostname"] for row in rows)
    for row in rows:
        assert row["segments_on_host"] == on_host[row["hostname"]]
        assert row["device"] == ("gpu" if row["local_rank"] == 0 else "cpu")
    uuids = [row["gpu_uuid"] for row in rows if row["gpu_uuid"]]
    assert len(set(uuids)) == len(on_host)
    assert all("simulated" in uuid for uuid in uuids)


def test_the_map_follows_the_catalog(greenplum):
    catalog = greenplum.rows(
        "SELECT content AS segment_id, hostname FROM gp_segment_configuration"
        " WHERE role = 'p' AND content >= 0 ORDER BY 1"
    )
    assert greenplum.rows("SELECT segment_id, hostname FROM madgpu.device_map()") == catalog


@pytest.mark.parametrize("what", ["device_map()", "gpus", "hosts"])
def test_right_inside_a_join_and_create_table_as(db, configure, table, iris, what):
    configure(simulated_gpus=2)
    columns = "hostname, gpus" if what == "hosts" else "hostname, gpu_uuid"
    alone = db.rows(f"SELECT {columns} FROM madgpu.{what} ORDER BY 1, 2")
    assert alone
    joined = f"SELECT {columns} FROM madgpu.{what} JOIN {iris} ON id = length(hostname)"
    assert db.rows(f"{joined} ORDER BY 1, 2") == alone
    table("copied", f"AS SELECT * FROM madgpu.{what}")
    assert db.rows(f"SELECT {columns} FROM copied ORDER BY 1, 2") == alone


def test_a_hosts_settings_lie_over_the_defaults(db, configure):
    hostname = db.call("device_map")[0]["hostname"]
    configure(simulated_gpus=["Small", "Large", "Large"])
    configure(hostname, gpus=[1, 2])
    rows = db.rows("SELECT * FROM madgpu.gpus WHERE hostname = %s ORDER BY gpu_index", hostname)
    assert [(row["gpu_name"], row["usable"]) for row in rows] == [
        ("Small", False),
        ("Large", True),
        ("Large", True),
    ]
    assert "configure_host" in rows[0]["reason"]
    host = db.row("SELECT * FROM madgpu.hosts WHERE hostname = %s", hostname)
    assert host["gpus"] == 2 and host["cores"] >= 1 and 0 <= host["cpu_percent"] <= 100


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("device_map", [{"gpu_fractoin": 1}], 'did you mean "gpu_fraction"'),
        ("device_map", [{"device": "gpus"}], 'did you mean "gpu"'),
        ("configure_host", ["*", {"cache": 1}], 'did you mean "cache_mb"'),
        ("configure_host", ["nowhere", {"cache_mb": 1}], "no host 'nowhere'"),
    ],
)
def test_bad_options_are_named(db, function, arguments, message):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
        db.call(function, *arguments)


def test_workers_is_refused_on_greenplum(greenplum):
    with pytest.raises(psycopg.Error, match="is for PostgreSQL"):
        greenplum.call("device_map", {"workers": 2})


def test_doctor_checks_every_host(db, configure):
    configure(simulated_gpus=1)
    rows = db.call("doctor")
    assert all(row["ok"] for row in rows), rows
    for hostname in db.column("SELECT hostname FROM madgpu.hosts"):
        checks = {row["check_name"] for row in rows if row["hostname"] == hostname}
        assert checks - {"runner"} == {
            f"package {PACKAGE}",
            "version",
            "interpreter",
            "framework",
            "cache",
            "driver",
            "gpu 0",
        }


@pytest.fixture
def phantom_gpu(private_server):
    """A GPU that NVML lists and no framework can open."""
    if private_server is None:
        pytest.skip("needs the private server, which has the stand-in NVML")
    nvml_stand_in.write_scenario(private_server.nvml_scenario, nvml_stand_in.Device("GPU-phantom"))
    yield "GPU-phantom"
    private_server.nvml_scenario.unlink()


def test_a_gpu_that_does_not_open_is_reported_and_freed(db, connect, iris, phantom_gpu):
    assert db.call("device_map")[0]["gpu_uuid"] == phantom_gpu
    other = connect()
    result = other.fit("fallen_back", iris, "species", epochs=1)
    assert (result["gpu_workers"], result["cpu_workers"]) == (0, 1)
    assert other.said(f"cannot use {phantom_gpu}: ")
    (used,) = db.call("devices_used", "fallen_back")
    assert (used["device"], used["gpu_uuid"]) == ("cpu", None)

    other.later("fit", "fallen_back", iris, "species", epochs=10**6)
    job = eventually(lambda: db.rows("SELECT * FROM madgpu.jobs WHERE epoch > 0"))[0]
    assert job["gpu_uuids"] == []
    assert db.value("SELECT load FROM madgpu.gpus") == 0


def test_device_gpu_never_falls_back(connect, iris, phantom_gpu):
    db = connect()
    with pytest.raises(psycopg.errors.InsufficientResources, match=f"cannot use {phantom_gpu}"):
        db.fit("never", iris, "species", device="gpu")
    (check,) = (row for row in db.call("doctor") if row["check_name"] == "gpu 0")
    assert check["ok"] is False and check["hint"]


def test_doctor_fails_where_cancels_cannot_be_guarded(connect, configure):
    """As on some of Cloudberry's releases, whose PL/Python hides its switch."""
    configure(simulated_gpus=0)
    db = connect()
    db.run_on(
        -1,
        "installation(); process = sys.modules['madgpu.db.runtime.process']\n"
        "process._INTERRUPT_SWITCH = 'hidden'\n"
        "process.setting = lambda name, real=process.setting:"
        " '-1' if name == 'gp_contentid' else real(name)",
    )
    assert [row["check_name"] for row in db.call("doctor") if row["ok"] is False] == ["cancels"]
