"""Jobs on a host of four cards, which the stand-ins of NVML and of CUDA's driver play."""

import contextlib
import io
import uuid

import psycopg
import pytest

import madgpu
from madgpu.gpu_check import database, health
from madgpu.gpu_check.report import Report
from tests.helpers import cuda_stand_in, nvml_stand_in
from tests.helpers.background import Runner, Submitted, statement
from tests.helpers.database import Database, eventually, install_probes
from tests.helpers.second_installation import changed_package, installed

VERSION = f"{madgpu.__version__}.cuda"
CARDS = [f"GPU-{uuid.UUID(int=number)}" for number in range(1, 5)]
ILLEGAL_ADDRESS = "CUDA error: an illegal memory access was encountered"
CALL = """
from madgpu.db.coordinator.jobs.cluster import cluster_for
from madgpu.db.coordinator.jobs.worker_group import running_job
from madgpu.devices.placement.options import Placement
from madgpu.protocol import Program, replies, requests
from madgpu.worker.workloads.cuda import UseCuda

async def use_cuda(session, options):
    placement = Placement("gpu", options.get("gpu_fraction", 1), max_gpus=1)
    request = UseCuda(**{k: options[k] for k in ("while_exists", "bug", "aborts") if k in options})
    async with running_job(await cluster_for(session), placement, Program("cuda"), None) as group:
        await group.start()
        await group.replace_failed_gpus()
        await group.confirm_devices()
        if options.get("posted"):
            # This is how a search runs its trials.
            (worker,) = await group.ask(requests.Post.of(request))
            reply = replies.Pending()
            while reply == replies.Pending():
                reply = await group.ask_one(worker, requests.Collect(1))
            return type(reply).__name__
        await group.ask(request)
        return group.devices[min(group.devices)]["gpu_uuid"]

_FUNCTIONS["use_cuda"] = use_cuda
"""
WRAPPER = """
CREATE FUNCTION madgpu.use_cuda(options json) RETURNS text LANGUAGE sql AS $$
SELECT (madgpu._call('use_cuda', json_build_object('options', options))).value
$$
"""


def package_with_the_workload():
    added = {"madgpu/worker/workloads/cuda": "tests/helpers/cuda_workload"}
    return changed_package("madgpu/db/api/__init__.py", lambda text: text + CALL, added)


class FourCards(Database):
    def set_health(self, **values):
        """Sets the health of the first card, which placement prefers."""
        nvml_stand_in.write_health(self.scenario, {CARDS[0]: values})

    def use_cuda(self, **options):
        return self.call("use_cuda", options)[0]["use_cuda"]

    def card(self):
        return self.rows("SELECT * FROM madgpu.gpus WHERE gpu_index = 0")[0]

    def failures(self):
        """The cards of each job that has failed in this test."""
        sql = "SELECT gpu_uuids FROM madgpu.usage WHERE state = 'failed' AND started_at > %s"
        return self.column(sql, self.since)


@pytest.fixture(scope="module")
def four_cards(dsn, private_server, scratch_database):
    if private_server is None:
        pytest.skip("needs the private server, which has the stand-in NVML")
    scenario = private_server.nvml_scenario
    with (
        Database(dsn) as db,
        installed(db, private_server, package_with_the_workload(), VERSION, only=["pynvml"]),
        scratch_database() as own_dsn,
        FourCards(own_dsn) as own,
    ):
        own.run(f"CREATE EXTENSION madgpu VERSION '{VERSION}'")
        own.run(WRAPPER)
        install_probes(own)
        own.scenario, own.hostname = scenario, own.value("SELECT hostname FROM madgpu.hosts")
        driver = cuda_stand_in.build(scenario.parent)
        nvml_stand_in.write_scenario(scenario, *map(nvml_stand_in.Device, CARDS))
        yield own
        driver.unlink()
        scenario.unlink()


@pytest.fixture
def host(four_cards):
    nvml_stand_in.support_events(four_cards.scenario)
    four_cards.notices.clear()
    four_cards.since = four_cards.value("SELECT now()")
    yield four_cards
    four_cards.set_health()
    four_cards.call("undrain", four_cards.hostname)


@pytest.fixture(scope="module")
def runner(four_cards):
    runner = Runner(four_cards)
    yield runner
    runner.end()


@pytest.fixture
def start_job(host):
    """Starts a job, and returns the function that lets it end and gives its result."""
    flag = host.scenario.with_name("goes-on")
    with FourCards(host.dsn) as other:

        def start(**options):
            flag.touch()
            job = other.later("use_cuda", while_exists=str(flag), **options)
            eventually(lambda: nvml_stand_in.watched_cards(host.scenario))
            return lambda: flag.unlink() or job.result(60)

        yield start
        flag.unlink(missing_ok=True)


def test_a_fault_is_shown_everywhere_until_undrain(host):
    host.set_health(uncorrected=2, temperature=61, milliwatts=70_500)
    assert host.use_cuda() == CARDS[1]
    card = host.card()
    assert (card["state"], card["usable"], card["ecc_errors"]) == ("faulty", False, 2)
    assert (card["temperature"], card["power_watts"]) == (61, 70.5)
    assert "uncorrected memory errors" in card["reason"] and card["taken_out_at"] > host.since
    assert f"GPU 0 is {card['reason']}" in host.call("device_map")[0]["reason"]

    host.call("undrain", host.hostname, "0")
    assert not host.notices and host.use_cuda() == CARDS[0]


def test_doctor_and_device_map_show_faults_and_throttling(host):
    values = {CARDS[0]: {"remapped_rows": 1, "remap_failed": 1}, CARDS[1]: {"clock_reasons": 0x41}}
    nvml_stand_in.write_health(host.scenario, values)
    assert "it is throttled (heat)" in host.call("device_map")[0]["reason"]
    assert host.column("SELECT throttling FROM madgpu.gpus") == [None, "heat", None, None]
    checks = {row["check_name"]: row for row in host.call("doctor")}
    assert checks["gpu 0"]["ok"] is False and "failed to remap" in checks["gpu 0"]["detail"]
    assert "undrain" in checks["gpu 0"]["hint"] and "throttled (heat)" in checks["gpu 1"]["detail"]

    host.call("undrain", host.hostname, CARDS[0])
    assert host.said("is still faulty") and host.card()["state"] == "faulty"


def test_only_a_critical_xid_takes_the_card_out(host, start_job):
    finish = start_job()
    nvml_stand_in.send_xids(host.scenario, CARDS[0], 13, 31, 43, 45, 68, 109)
    nvml_stand_in.send_xids(host.scenario, CARDS[1], 79)
    assert finish() == CARDS[0] and host.card()["state"] == "ok"

    nvml_stand_in.support_events(host.scenario)
    finish = start_job()
    nvml_stand_in.send_xids(host.scenario, CARDS[0], 31, 74)
    assert finish() == CARDS[0] and "Xid 74" in host.card()["reason"]
    assert host.use_cuda() == CARDS[1]


def test_a_fault_during_a_job_is_kept_though_nobody_looked(host, start_job):
    finish = start_job()
    host.set_health(lost=1)
    finish()
    host.set_health()
    assert host.card()["state"] == "faulty" and "cannot reach it" in host.card()["reason"]


@pytest.mark.parametrize("aborts", [False, True])
def test_a_cuda_error_on_a_broken_card_takes_it_out(host, aborts):
    host.set_health(cuda=719)
    with pytest.raises(psycopg.Error, match="CUDA error"):
        host.use_cuda(aborts=aborts)
    assert host.use_cuda() == CARDS[1]
    eventually(lambda: "self-test failed in cuCtxSynchronize" in (host.card()["reason"] or ""))


@pytest.mark.parametrize(
    "options",
    [
        {"bug": ILLEGAL_ADDRESS},
        {"bug": ILLEGAL_ADDRESS, "aborts": True},
        {"bug": "CUDA error: out of memory"},
    ],
)
def test_a_users_own_error_takes_no_card_out(host, options):
    with pytest.raises(psycopg.Error, match="CUDA error"):
        host.use_cuda(**options)
    eventually(lambda: host.card()["load"] == 0)
    assert host.card()["state"] == "ok" and host.use_cuda() == CARDS[0]


def test_a_cuda_error_ends_a_whole_search_and_any_other_only_its_trial(host):
    assert host.use_cuda(posted=True, bug="division by zero") == "Failed"
    with pytest.raises(psycopg.Error, match=ILLEGAL_ADDRESS):
        host.use_cuda(posted=True, bug=ILLEGAL_ADDRESS)
    eventually(lambda: host.card()["load"] == 0)


@pytest.mark.long
def test_the_self_test_waits_until_the_card_is_idle(host, start_job):
    for gpu in "123":
        host.call("drain", host.hostname, gpu)
    finish = start_job(gpu_fraction=0.5)
    host.set_health(cuda=719)
    # The failing call waits some seconds for a verdict, which is time enough for a self-test.
    with pytest.raises(psycopg.Error, match="CUDA error"):
        host.use_cuda(gpu_fraction=0.5)
    assert (host.card()["state"], host.card()["load"]) == ("ok", 1)
    with pytest.raises(psycopg.Error, match="CUDA error"):
        finish()
    eventually(lambda: host.card()["state"] == "faulty")


def test_a_killed_background_job_moves_on_but_one_with_a_bug_fails(host, runner):
    buggy = Submitted(host, statement("use_cuda", bug=ILLEGAL_ADDRESS), retries=0)
    assert buggy.wait() == "failed" and buggy["attempts"] == 1
    host.set_health(cuda=214)
    job = Submitted(host, statement("use_cuda"), retries=0)
    assert job.finishes() == [{"use_cuda": CARDS[1]}] and job["attempts"] == 2


def test_an_evicted_background_job_of_any_workload_moves(host, runner):
    flag = host.scenario.with_name("evicted")
    flag.touch()
    job = Submitted(host, statement("use_cuda", while_exists=str(flag)), retries=0)
    eventually(lambda: nvml_stand_in.watched_cards(host.scenario))
    (row,) = host.call("drain", host.hostname, "0", None, {"evict": True})
    assert (row["submission_id"], row["action"]) == (job.id, "moves")
    flag.unlink()
    assert job.finishes() == [{"use_cuda": CARDS[1]}]


@pytest.mark.parametrize(("status", "verdict"), [(0, "ok   self-test"), (1, "FAIL self-test")])
def test_gpu_check_reads_tests_and_drains_a_card(host, monkeypatch, status, verdict):
    library = host.scenario.with_name("libcuda.so.1")
    for name, value in nvml_stand_in.environment(library, host.scenario).items():
        monkeypatch.setenv(name, value)
    host.set_health(temperature=40, cuda=status)
    for gpu in "123":
        host.call("drain", host.hostname, gpu)
    report = Report(written := io.StringIO(), 60)
    with contextlib.closing(database.Database(host.dsn, report)) as checked:
        health.check(checked, report, host.card())
    found = [line.partition(":")[0] for line in written.getvalue().splitlines()]
    assert found == ["ok   health", verdict, "ok   drain", "ok   undrain"]
    assert "temperature 40" in written.getvalue()


@pytest.mark.long
@pytest.mark.parametrize("aborts", [False, True])
def test_forty_jobs_finish_on_a_host_with_one_broken_card(host, runner, aborts):
    host.set_health(cuda=719)
    jobs = [Submitted(host, statement("use_cuda", aborts=aborts), retries=0) for _ in range(40)]
    used = {job.finishes()[0]["use_cuda"] for job in jobs}
    assert CARDS[0] not in used and host.failures() == [[CARDS[0]]]
    assert sum(job["attempts"] for job in jobs) == 41
