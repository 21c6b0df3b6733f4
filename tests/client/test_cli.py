import dataclasses
import json
import re
import signal
import subprocess
import sys
import zipfile
from datetime import datetime, timezone
from types import SimpleNamespace

import pytest
from mlxtend.data import mnist_data

from madgpu import Client, MadgpuError
from madgpu.cli.commands import COMMANDS
from madgpu.cli.demo import read_digits
from madgpu.cli.main import main
from madgpu.cli.values import as_json_object
from madgpu.client.session import Session
from madgpu.devices.host.settings import HostSettings
from tests.helpers import nvml_stand_in

MADGPU = [sys.executable, "-m", "madgpu"]


@pytest.fixture
def run(dsn, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        try:
            returned = main(["--dsn", dsn, *arguments])
        except SystemExit as stop:
            returned = stop.code
        printed = capsys.readouterr()
        assert returned == code, printed.err
        return printed.err if code else printed.out

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(run, command):
    assert f"example:\n  madgpu {command}" in run(command, "--help")


def test_the_reports_are_commands(run, db):
    db.run(
        "CREATE TABLE signs AS SELECT sin(i) AS x, 1 AS one, sin(i) > 0 AS y"
        " FROM generate_series(1, 60) i"
    )
    run("autofit", "sign", "signs", "--label", "y", "--exclude", "one", "--max-seconds", "0.01")

    def column(name, *arguments):
        return [row[name] for row in json.loads(run(*arguments, "--json"))]

    assert column("encoding", "features", "sign") == ["number", "left out"]
    assert sum(column("rows", "confusion-matrix", "sign", "signs")) == 60
    assert column("class", "class-report", "sign", "signs") == ["false", "true"]
    assert column("flagged", "thresholds", "sign", "signs", "--positive", "false")[0] == 60
    assert column("feature", "feature-importance", "sign", "signs", "--repeats", "1") == ["x"]
    measured = json.loads(run("evaluate", "sign", "signs", "--metrics", "recall,auc", "--json"))
    assert measured["metrics"].keys() == {"recall", "auc"}
    db.run("DROP TABLE sign, signs")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "madgpu", "fit", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "argparse" in imported
    assert not imported & {"psycopg", "numpy", "pyarrow", "rich", "matplotlib", "keras"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "COMMAND"),
        (["fit", "m", "t"], "--label"),
        (["fit", "m", "t", "--label", "y", "-o", "seed"], "KEY=VALUE"),
        (["fit", "m", "a.csv", "--label", "y"], "make it a table with madgpu load"),
        (["tune", "m", "t", "--label", "y", "--space", "{lr}"], "invalid JSON"),
        (["load", "a.csv", "t", "--replace", "--append"], "not allowed with"),
        (["devices", "--watch", "--interval", "0"], "above 0"),
        (["fit", "m", "t", "--label", "y", "--validation-by", "day"], "time:COLUMN"),
        (["fit", "m", "t", "--label", "y", "--validation-by", "group:"], "group:COLUMN"),
    ],
)
def test_wrong_usage_exits_with_2(run, tmp_path, arguments, message):
    (tmp_path / "a.csv").touch()
    assert message in run(*arguments, code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["load", "absent.csv", "t"], "no file absent.csv"),
        (
            ["import", "m", "absent.keras", "--features", "x", "--label", "y"],
            "absent.keras: No such",
        ),
        (["plot", "no_such_model"], "no_such_model"),
        (["devices", "-o", "devise=cpu"], 'did you mean "device"'),
        (["fit", "m", "t", "--label", "y", "-o", "epochs=3"], "madgpu fit --help"),
        (["jobs", "--dsn", "not a connection string"], "cannot connect"),
        (["down", "--dir", "."], "no madgpu server"),
    ],
)
def test_a_failure_is_a_message_and_exits_with_1(run, arguments, message):
    printed = run(*arguments, code=1)
    assert printed.startswith("madgpu: error: ")
    assert message in printed


@pytest.mark.parametrize("command", [["autofit"], ["fit"], ["tune", "--space", "{}"]])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("random", "random"),
        ("time:day", {"time": "day"}),
        ("group:Shop: id", {"group": "Shop: id"}),
        ('{"time": "day"}', {"time": "day"}),
    ],
)
def test_validation_by_reaches_the_sql_function(run, monkeypatch, command, text, value):
    def call(session, function, **arguments):
        assert (function, arguments["options"]) == (command[0], {"validation_by": value})
        raise MadgpuError("called")

    monkeypatch.setattr(Session, "call", call)
    assert "called" in run(*command, "m", "t", "--label", "y", "--validation-by", text, code=1)


def test_models_shows_the_split_and_the_time_of_training(run, client, points_model, monkeypatch):
    known = {
        "validation_by": {"time": "day"},
        "trained_at": datetime(2024, 5, 6, tzinfo=timezone.utc),
    }
    rows = [{**row, **known} for row in client.models()]
    monkeypatch.setattr(Client, "models", lambda _: rows)
    assert re.search(r"validation_by +trained_at(?s:.*)time day +2024-05-06", run("models"))


def test_a_message_names_flags_that_can_be_pasted(run, db, table, tmp_path):
    (tmp_path / "a.csv").write_text("app version,born\n-,-\n1.1,25/03/55\n1.10,14/07/62\n")
    answers = []
    for asked, answer in [
        ("--null=-", ["--skip-line", "2"]),
        ("--number 'app version'", ["--text", "app version"]),
        ("--earliest-year 19", ["--earliest-year", "1930"]),
    ]:
        assert asked in run("load", "a.csv", table, *answers, code=1)
        answers += answer
    run("load", "a.csv", table, *answers)
    assert db.column(f"SELECT extract(year FROM born) FROM {table} ORDER BY 1") == [1955, 1962]
    assert "use --replace, --append or" in run("load", "a.csv", table, code=1)


def test_json_has_every_digit_of_a_kept_value(run, db, table, points_model):
    db.run(
        f'CREATE TABLE {table} AS SELECT 5 AS "Across, cm", 0 AS up,'
        " 12345678901234567890.123 AS amount, decode('00ff', 'hex') AS blob"
    )
    printed = run("predict", points_model, table, "--json")
    assert r'"amount": 12345678901234567890.123, "blob": "\\x00ff"' in printed


def test_load_shows_the_types_and_takes_answers_as_flags(run, db, table, tmp_path):
    (tmp_path / "a.csv").write_text("id;[b]size\n1;1.234\n")
    assert "--decimal" in run("load", "a.csv", table, code=1)
    printed = run("load", "a.csv", table, "--decimal", ",", "--key", "id")
    assert ["[b]size", "bigint"] in [line.split() for line in printed.splitlines()]
    assert db.rows(f"SELECT * FROM {table}") == [{"id": 1, "[b]size": 1234}]


def test_devices_models_and_jobs_print_tables_or_json(run, points_model):
    state = json.loads(run("devices", "--device", "cpu", "--json"))
    assert {row["device"] for row in state["device_map"]} == {"cpu"}
    assert state["hosts"][0]["hostname"] in run("devices")
    assert points_model in run("models")
    assert json.loads(run("jobs", "--json")) == []


def test_doctor_fails_exactly_when_a_check_does(dsn):
    finished = subprocess.run([*MADGPU, "doctor", "--json", "--dsn", dsn], capture_output=True)
    checks = json.loads(finished.stdout)
    assert checks
    assert finished.returncode == (1 if any(check["ok"] is False for check in checks) else 0)


@pytest.fixture
def phantom_gpus(private_server):
    """Two GPUs that NVML lists and no framework can open."""
    if private_server is None:
        pytest.skip("needs the private server, which has the stand-in NVML")
    devices = map(nvml_stand_in.Device, ["GPU-phantom-0", "GPU-phantom-1"])
    nvml_stand_in.write_scenario(private_server.nvml_scenario, *devices)
    yield
    private_server.nvml_scenario.unlink()


def test_a_gpu_that_doctor_did_not_check_is_no_failure(run, configure, phantom_gpus):
    configure(gpus=[])
    checks = json.loads(run("doctor", "--json"))
    assert [check["check_name"] for check in checks if check["ok"] is None] == ["gpu 0", "gpu 1"]
    configure(gpus=[1])
    assert "checks failed: gpu 1; see their hints" in run("doctor", code=1)


def test_a_model_is_exported_imported_and_evaluated(run, points_model, points_table, table):
    run("export", points_model, "points.keras")
    assert zipfile.is_zipfile("points.keras")
    columns = ["--features", '"Across, cm", up', "--label", "Side", "--classes", "left,right"]
    run("import", table, "points.keras", *columns)
    result = json.loads(run("evaluate", table, points_table, "--json"))
    assert (result["rows"], result["metrics"]) == (300, {"accuracy": 1})


def test_plot_chooses_the_format_by_the_file_name(run, points_model, tmp_path):
    run("plot", points_model, "--output", "curves.svg")
    assert "validation" in (tmp_path / "curves.svg").read_text()
    assert "end it in .png" in run("plot", points_model, "--output", "curves.txt", code=1)


def test_watch_shows_a_fit_and_ctrl_c_cancels_it_on_the_server(dsn, db, points_table, table):
    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # A test run that was started in the background inherits an ignored SIGINT.
        return subprocess.Popen(
            [*MADGPU, *arguments, "--dsn", dsn],
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **pipes,
        )

    with start("fit", table, points_table, "--label", "Side", "--epochs", "1000000") as fit:
        try:
            assert any(line.startswith("epoch 2/") for line in fit.stderr)
            with start("devices", "--watch") as watch:
                job = next(line for line in watch.stdout if table in line or "No jobs" in line)
                watch.send_signal(signal.SIGINT)
                watch.communicate(timeout=30)
            fit.send_signal(signal.SIGINT)
            _, errors = fit.communicate(timeout=30)
        finally:
            fit.kill()
    assert "running" in job
    assert "/1000000" in job
    assert (fit.returncode, watch.returncode) == (130, 130)
    assert errors.endswith("madgpu: interrupted\n")
    assert "Traceback" not in errors
    assert db.rows("SELECT * FROM madgpu.jobs") == []
    assert db.value("SELECT count(*) FROM pg_class WHERE relname = %s", table) == 0


def test_score_append_and_onnx(run, db, points_model, points_table, table, tmp_path):
    row = '{"Across, cm": 5, "up": 0}'
    assert run("score", points_model, row) == "right\n"
    assert float(run("score", points_model, row, "--probability", "right")) > 0.9
    assert len(json.loads(run("score", points_model, row, "--vector", "--json"))["prediction"]) == 2
    assert "is not JSON" in run("score", points_model, "{up: 0}", code=1)
    run("export", points_model, "points.onnx")
    assert b"tf2onnx" in (tmp_path / "points.onnx").read_bytes()
    run("export", points_model, "points.onnx", "--inputs", "columns")
    assert b"probabilities" in (tmp_path / "points.onnx").read_bytes()
    db.call("predict", points_model, points_table, table)
    run("predict", points_model, points_table, "--output", table, "--append")
    assert db.value(f"SELECT count(*) FROM {table}") == 600


def test_the_commands_for_background_jobs_and_shares(run, db, points_table, runner):
    training = "cli_later", points_table, "--label", "Side", "--max-seconds", "0.01"
    number = run("autofit", *training, "--background", "--retries", "0").strip()
    assert json.loads(run("wait", number, "--json"))["result"][0]["model"] == "cli_later"
    assert "nothing to cancel" in run("cancel", number)
    mistaken = run("submit", "SELECT 1 / 0").strip()
    assert "failed: division by zero" in run("wait", mistaken, code=1)
    assert "done" in run("submissions")
    me, jobs = db.row(
        "SELECT current_user, count(*) FROM madgpu.usage WHERE username = user"
    ).values()
    by_role = {row["username"]: row for row in json.loads(run("usage", "--days", "9999", "--json"))}
    assert by_role[me]["jobs"] == jobs and by_role[me]["cpu_seconds"] > 0
    for command, flags, table, stored in (
        ("configure-role", ["--max-gpus", "3"], "role_settings", {"max_gpus": 3}),
        ("configure-host", ["-o", "max_cpu_workers=2"], "host_settings", {"max_cpu_workers": 2}),
    ):
        run(command, "*", *flags)
        found = db.column(f"SELECT settings FROM madgpu.{table}")
        run(command, "*")
        assert found == [stored]


def test_the_jobs_table_has_the_id_that_a_waiting_job_cites(run, monkeypatch):
    empty = dict.fromkeys(["model", "epoch", "epochs", "loss", "gpu_uuids", "started_at", "reason"])
    job = {**empty, "job_id": 17, "pid": 4242, "username": "analyst", "state": "running"}
    monkeypatch.setattr(Client, "jobs", lambda _: [job])
    assert re.search(r"job +pid(?s:.*)17 +4242 +analyst", run("jobs"))


def test_the_help_of_configure_host_lists_every_setting(run):
    listed = run("configure-host", "--help").partition("settings:")[2]
    names = re.findall(r"^  (\w+)  ", listed, re.MULTILINE)
    assert sorted(names) == sorted(field.name for field in dataclasses.fields(HostSettings))


def test_a_server_command_on_another_system_says_where_to_run_it(run, monkeypatch):
    monkeypatch.setattr("madgpu.cli.commands.server.sys", SimpleNamespace(platform="win32"))
    assert "only on Linux" in run("up", "--dir", "server", code=1)


def test_a_file_of_json_may_be_saved_by_a_windows_tool(tmp_path):
    (tmp_path / "space.json").write_text('{"größe": [1]}', encoding="utf-16")
    assert as_json_object(str(tmp_path / "space.json")) == {"größe": [1]}


def test_the_demo_has_the_digits_of_the_tests_and_benchmarks():
    images, digits = mnist_data()
    assert read_digits() == list(zip(map(bytes, images.astype("uint8")), digits))


def test_a_plot_prints_the_note_of_its_reports_once(client, points_model, points, capsys):
    data = points[:20].copy()
    data.loc[3, "up"] = None
    client.plot(points_model, source=data, nulls="skip")
    notes = capsys.readouterr().err.splitlines()
    assert any("NULL" in note for note in notes)
    assert len(notes) == len(set(notes))
