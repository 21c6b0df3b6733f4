import numpy as np
import pytest

from madgpu.worker.workloads.keras.data.ordering import in_order


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_the_parts_make_up_the_sorted_order(count):
    generator = np.random.default_rng(0)
    values = [0, 2**64 - 1, *generator.integers(2**64, size=900, dtype="u8").tolist()]
    hashes, among = generator.choice(np.array(values, "u8"), count), generator.random(count) < 0.5
    for mask, expected in ((None, np.arange(count)), (among, np.flatnonzero(among))):
        order = np.concatenate(list(in_order(hashes, mask)))
        assert sorted(order) == list(expected)
        assert list(hashes[order]) == sorted(hashes[expected])
