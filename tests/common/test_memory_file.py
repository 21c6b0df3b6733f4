import os

from madgpu.common import memory_file


def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(memory_file.create("rows"), "w+b", buffering=0) as file:
        file.write(b"kept")
        assert os.pread(file.fileno(), 4, 0) == b"kept"
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:rows (deleted)"
        assert not os.get_inheritable(file.fileno())
