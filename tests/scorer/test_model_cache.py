import asyncio
import hashlib
import resource

import pytest

from madgpu.common.errors import DISK_FULL, MadgpuError
from madgpu.scorer.model_cache import ModelCache


@pytest.fixture
def cache(tmp_path):
    """A limit on file size fails writes as a full disk does, and needs no privileges."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, before[1]))
    yield ModelCache(str(tmp_path))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_no_partial_file(cache):
    async def pieces():
        yield bytes(2**25)

    cache.receive("sender", 0, b"first")
    for write in (
        lambda: cache.receive("sender", 5, bytes(2**25)),
        lambda: asyncio.run(cache.add_model(pieces())),
        lambda: cache.add_graph("0" * 64, {}, bytes(2**25)),
    ):
        with pytest.raises(MadgpuError, match="free some space") as raised:
            write()
        assert raised.value.sqlstate == DISK_FULL and not list(cache.directory.iterdir())


def test_a_received_model_is_kept_under_its_digest(cache):
    cache.receive("sender", 0, b"ab")
    cache.receive("sender", 2, b"c")
    cache.keep_received("sender")
    (kept,) = cache.directory.iterdir()
    assert (kept.name, kept.read_bytes()) == (f"{hashlib.sha256(b'abc').hexdigest()}.model", b"abc")
