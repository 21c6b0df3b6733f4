"""A function on a GPU that the stand-ins of NVML and of CUDA's driver show as real."""

import psycopg
import pytest

from tests.helpers import nvml_stand_in
from tests.helpers.cuda_stand_in import GPU
from tests.helpers.database import eventually
from tests.helpers.functions import apply, create, results


def test_the_worker_sees_its_card_and_its_cap(with_driver, numbers):
    body = """
        from os import environ
        return {
            "device": task.device, "visible": environ["CUDA_VISIBLE_DEVICES"],
            "cap": int(environ.get("CUPY_GPU_MEMORY_LIMIT", 0)) >> 20, "memory": task.memory_mb,
        }
    """
    declared = "device text, visible text, cap int, memory int"
    on_cpu, on_gpu = results(with_driver(), declared, body, numbers, workers=2, gpu_fraction=0.6)
    assert (on_cpu["device"], on_cpu["visible"], on_cpu["memory"]) == ("cpu", "", None)
    assert (on_gpu["device"], on_gpu["visible"]) == ("cuda", GPU)
    assert 0 < on_gpu["cap"] == on_gpu["memory"] < 0.6 * 16000


def test_a_distributed_program_has_no_rank_on_the_cpu(with_driver, numbers):
    body = "return {'device': task.device, 'rows': batches.num_rows}"
    found = results(
        with_driver(), "device text, rows int", body, numbers, workers=3, distributed=True
    )
    assert found == [{"device": "cuda", "rows": 3000}]


def test_a_child_that_takes_far_more_than_the_share_ends_the_call(
    db, private_server, with_driver, one_row
):
    other = with_driver()
    body = """
        import subprocess, time
        task.notice(f"child {subprocess.Popen(['sleep', '600']).pid}")
        while True:
            time.sleep(1.2)
            task.notice("still running")
    """
    function, scenario = create(db, "n int", body), private_server.nvml_scenario
    job = other.later("call", "apply", function, one_row, "never", {}, None, {"gpu_fraction": 0.25})
    child = eventually(lambda: other.said("child "))[0].split()[1]
    try:
        nvml_stand_in.write_health(scenario, {GPU: {"process": child, "process_mb": 4400}})
        eventually(lambda: other.said("still running"))
        nvml_stand_in.write_health(scenario, {GPU: {"process": child, "process_mb": 6000}})
        with pytest.raises(psycopg.errors.OutOfMemory, match=r"took 6000 MB .* share is 4000 MB"):
            job.result(30)
    finally:
        nvml_stand_in.write_health(scenario, {})


def test_a_cuda_error_is_not_skipped_and_leaves_a_sound_card_in_service(db, with_driver, numbers):
    function = create(db, "n int", "raise RuntimeError('CUDA error: device-side assert triggered')")
    with pytest.raises(psycopg.errors.ExternalRoutineException, match="device-side assert"):
        apply(with_driver(), function, numbers, group_by="shop", on_error="skip")
    eventually(
        lambda: db.rows("SELECT 1 FROM madgpu.gpus WHERE state = 'ok' AND usable AND load = 0")
    )
