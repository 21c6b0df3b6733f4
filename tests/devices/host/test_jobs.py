import subprocess
import sys
import time

import pytest

from madgpu.devices.host import journal
from madgpu.devices.host.jobs import Jobs


def register(jobs):
    return jobs.register("server", 41, 'Zoë "x"', "db", "a/b model", 10)


def test_a_job_is_listed_while_it_lasts(tmp_path):
    watcher = Jobs(str(tmp_path))
    with register(Jobs(str(tmp_path))) as job:
        assert watcher.live()[0]["state"] == "waiting"
        job.update(state="running", epoch=2, loss=0.25, gpu_uuids=["GPU-a"])
        assert watcher.live() == [
            {
                "job_id": job.job_id,
                "server": "server",
                "pid": 41,
                "username": 'Zoë "x"',
                "database": "db",
                "model": "a/b model",
                "state": "running",
                "epoch": 2,
                "epochs": 10,
                "loss": 0.25,
                "gpu_uuids": ["GPU-a"],
                "reason": None,
                "submission_id": None,
                "periods": [],
                "started_at": pytest.approx(time.time(), abs=60),
            }
        ]
        with pytest.raises(TypeError, match="job_id"):
            job.update(job_id=0)
    assert list(tmp_path.glob("*.record")) == []


def test_the_journal_is_bounded_and_survives_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FILE_BYTES", 1000)
    jobs, path = Jobs(str(tmp_path)), tmp_path / "usage"
    for _ in range(40):
        jobs.register("server", 41, "ann", "db", "model", 1, journal_path=str(path)).close()
        with path.open("a") as file:
            file.write('\n{"job_id": ')
    ids = [row["job_id"] for row in jobs.ended(str(path))]
    assert 5 <= len(ids) <= 12 and ids == list(range(41 - len(ids), 41))


def test_a_record_that_the_last_release_left_is_swept(tmp_path):
    (tmp_path / "job-old.record").write_text('{"job_id": 1, "claim": null}\n')
    assert Jobs(str(tmp_path)).live() == [] and not list(tmp_path.glob("*.record"))


def test_ids_only_rise(tmp_path):
    jobs = Jobs(str(tmp_path))
    ids = []
    for _ in range(11):
        with register(jobs) as job:
            ids.append(job.job_id)
    assert ids == list(range(1, 12))
    with register(jobs):
        (tmp_path / "job.counter").unlink()
        with register(jobs):
            assert [job["job_id"] for job in jobs.live()] == [12, 13]


def test_a_killed_job_disappears(tmp_path):
    script = (
        "import sys; from madgpu.devices.host.jobs import Jobs\n"
        "job = Jobs(sys.argv[1]).register('s', 1, 'u', 'd', None, None); print(flush=True); input()"
    )
    jobs = Jobs(str(tmp_path))
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as backend:
        backend.stdout.readline()
        assert len(jobs.live()) == 1
        backend.kill()
    assert jobs.live() == []
    assert list(tmp_path.glob("*.record")) == []
