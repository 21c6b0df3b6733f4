import errno
import os
import threading

import pytest

from madgpu.common.errors import DISK_FULL, MadgpuError
from madgpu.devices.host import ledger
from madgpu.devices.host.installation import Installation
from madgpu.devices.host.ledger import Ledger, run_directory


def run_directory_at(path):
    return run_directory(Installation("", "", run_dir=str(path)))


def test_the_run_directory_is_created_private(tmp_path):
    path = tmp_path / "run"
    assert run_directory_at(path) == run_directory_at(path) == str(path)
    assert path.stat().st_mode & 0o777 == 0o700


def test_unsafe_run_directories_are_refused(tmp_path, monkeypatch):
    real = run_directory_at(tmp_path / "real")
    (tmp_path / "link").symlink_to(real)
    (tmp_path / "file").touch()
    os.chmod(run_directory_at(tmp_path / "loose"), 0o750)
    for name, message in [
        ("link", "symbolic link"),
        ("link/", "symbolic link"),
        ("file", "not a directory"),
        ("file/below", "cannot use"),
        ("loose", "open to other users"),
    ]:
        with pytest.raises(MadgpuError, match=message):
            run_directory_at(f"{tmp_path}/{name}")
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    with pytest.raises(MadgpuError, match="belongs to user"):
        run_directory_at(real)


def test_a_record_is_private_and_dies_with_its_file(tmp_path):
    notes = Ledger(str(tmp_path), "note")
    with notes.locked() as locked:
        record = locked.add({"text": "../secret\n"})
    (path,) = tmp_path.iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    assert "secret" not in path.name
    assert notes.read() == [{"text": "../secret\n"}]
    assert Ledger(str(tmp_path), "other").read() == []
    record.close()
    assert notes.read() == []
    assert not path.exists()


def test_updates_are_never_seen_half_written(tmp_path):
    notes = Ledger(str(tmp_path), "note")
    versions = [{"text": "long" * 50_000}, {"text": "short"}]
    with notes.locked() as locked:
        record = locked.add(versions[0])

    def rewrite():
        for turn in range(400):
            with notes.locked() as locked:
                locked.write(record, versions[turn % 2])

    writer = threading.Thread(target=rewrite)
    with record:
        writer.start()
        while writer.is_alive():
            (seen,) = notes.read()
            assert seen in versions
        assert notes.read() == [versions[1]]


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with (
        pytest.raises(MadgpuError, match="free some space") as raised,
        Ledger(str(tmp_path), "note").locked() as locked,
    ):
        locked.add({})
    assert raised.value.sqlstate == DISK_FULL
    assert list(tmp_path.iterdir()) == []


def test_a_stuck_lock_is_an_error_and_not_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "LOCK_SECONDS", 0.05)
    notes = Ledger(str(tmp_path), "note")
    with notes.locked(), pytest.raises(MadgpuError, match="stopped database process"):
        notes.read()
    assert notes.read() == []
