"""Batching and precision on a GPU, with a network that only pretends to be on one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from madgpu.common.errors import MadgpuError
from madgpu.worker.workloads.pretrained import libraries
from madgpu.worker.workloads.pretrained.batching import Batcher

ITEMS = [["x" * n] for n in np.random.default_rng(0).integers(1, 600, 900)]
EXPECTED = [[len(text), 1000] for (text,) in ITEMS]


class Pretender:
    device, most_tokens, size = "cuda", 512, 2

    def __init__(self, room=10**9, in_half=lambda found: found, embeds=True):
        self.model = SimpleNamespace(embeds=embeds)
        self.room, self.in_half, self.batches, self.failures = room, in_half, [], 0

    def lengths(self, items, prefix):
        return [len(text) for (text,) in items]

    def forward(self, items, prefix, half):
        lengths = [min(len(text), self.most_tokens) for (text,) in items]
        if len(items) * max(lengths) > self.room:
            self.failures += 1
            raise RuntimeError("CUDA out of memory")
        if ["bad"] in items:
            raise ValueError("a bad row")
        self.batches.append((lengths, half))
        found = np.array([[len(text), 1000] for (text,) in items], np.float32)
        return self.in_half(found) if half else found


def test_batches_have_rows_of_similar_length_and_long_rows_are_counted():
    batcher = Batcher(network := Pretender(embeds=False))
    assert batcher.answers(ITEMS).tolist() == EXPECTED
    assert batcher.cut == sum(length > 512 for length, _ in EXPECTED)
    padded = sum(len(lengths) * max(lengths) for lengths, _ in network.batches)
    assert padded < 1.2 * sum(sum(lengths) for lengths, _ in network.batches)
    assert not any(half for _, half in network.batches)


def test_a_batch_that_runs_out_of_memory_is_halved_and_later_ones_stay_small():
    assert Batcher(network := Pretender(room=3000)).answers(ITEMS).tolist() == EXPECTED
    assert 0 < network.failures < 20
    with pytest.raises(RuntimeError, match="out of memory"):
        Batcher(Pretender(room=100)).answers(ITEMS)


@pytest.mark.parametrize(
    ("in_half", "is_used"),
    [
        (lambda found: found * [1.001, 1], True),
        (lambda found: found * [1.05, 1], False),
        (lambda found: found * np.inf, False),
        # Only the rows outside the sample overflow.
        (lambda found: found * np.inf if len(found) > 32 else found, False),
    ],
)
def test_half_precision_is_used_only_where_the_vectors_stay_equal(in_half, is_used):
    batcher = Batcher(Pretender(in_half=in_half))
    assert np.allclose(batcher.answers(ITEMS), EXPECTED, rtol=0.002 if is_used else 0)
    assert batcher.half is is_used


def test_a_bad_row_spares_the_others_of_its_batch():
    batcher = Batcher(Pretender())
    *found, last = batcher.answers([*ITEMS, ["bad"]]).tolist()
    assert found == EXPECTED and np.isnan(last).all() and batcher.failure == "a bad row"


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MadgpuError, match=r'pip install ".\[pretrained\]"'):
        libraries.import_all()
