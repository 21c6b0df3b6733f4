import numpy as np
import pytest

from madgpu.worker.merging import WeightedMean as Merge


@pytest.mark.parametrize("piece_words", [2, 6, 1000])
def test_the_merge_whatever_the_size_of_its_pieces(piece_words):
    generator = np.random.default_rng(0)
    shards = [generator.normal(100 + n, 1 + n, (rows, 5)) for n, rows in enumerate([30, 70, 10])]
    weights = generator.normal(size=(3, 9)).astype("f4")
    counters = np.array([[-1], [2**40 + 7], [3]], "i8")
    states = [
        np.concatenate([weights[n], x.mean(0), x.var(0)], dtype="f4").tobytes()
        + counters[n].tobytes()
        for n, x in enumerate(shards)
    ]
    merge = Merge(len(states[0]), [30, 70, 10], {"exact": [[19, 2]], "moments": [[9, 14, 5]]})
    for offset in range(0, len(states[0]), 4 * piece_words):
        merge.add(offset, b"".join(state[offset : offset + 4 * piece_words] for state in states))
    merged = merge.finish()

    floats, every_row = np.frombuffer(merged, "f4", 19), np.concatenate(shards)
    np.testing.assert_allclose(floats[:9], np.average(weights, 0, [30, 70, 10]), rtol=1e-6)
    np.testing.assert_allclose(floats[9:14], every_row.mean(0), rtol=1e-6)
    np.testing.assert_allclose(floats[14:], every_row.var(0), rtol=1e-4)
    assert merged[76:] == counters[1].tobytes()
