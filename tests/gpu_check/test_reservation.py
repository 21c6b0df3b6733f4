import contextlib
import io

import pytest

from madgpu.gpu_check.database import Database
from madgpu.gpu_check.report import Report
from madgpu.gpu_check.reservation import check_reservations
from tests.helpers import nvml_stand_in

pytestmark = pytest.mark.long


@pytest.fixture
def check(private_server, dsn):
    if private_server is None:
        pytest.skip("needs the private server, which runs on this host")

    def check():
        report = Report(lines := io.StringIO(), 120)
        with contextlib.closing(Database(dsn, report)) as database:
            check_reservations(database, report, database.rows("SELECT * FROM madgpu.gpus")[0])
        return report.failures, lines.getvalue()

    yield check
    private_server.nvml_scenario.unlink(missing_ok=True)


def test_a_simulated_gpu_passes(check, configure):
    configure(simulated_gpus=1)
    failures, text = check()
    assert (failures, text.count("\nok ")) == (0, 5), text


def test_a_gpu_that_only_nvml_knows_fails(check, private_server):
    nvml_stand_in.write_scenario(private_server.nvml_scenario, nvml_stand_in.Device("GPU-phantom"))
    failures, text = check()
    assert failures == 3 and "FAIL madgpu run: madgpu run has failed" in text
