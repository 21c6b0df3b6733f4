import asyncio
import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from madgpu.db.coordinator.jobs import transfers
from madgpu.db.coordinator.training.merging import merge
from madgpu.protocol import Launch, requests
from madgpu.worker.job import Job
from madgpu.worker.workloads.keras.merging import WeightedMean as Merge
from madgpu.worker.workloads.keras.merging import cuts
from madgpu.worker.workloads.keras.runtime import KerasRuntime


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


class Hosts:
    """Stands in for the segments: it takes requests, loans and packets to real buffers."""

    def __init__(self, hostnames):
        self.hostnames = dict(enumerate(hostnames))
        self.jobs = {worker: Job(Launch()) for worker in self.hostnames}
        self.runtimes = {worker: KerasRuntime(job) for worker, job in self.jobs.items()}
        self.sent = Counter()

    def borrow(self, worker, loan):
        assert self.hostnames[worker] == self.hostnames[loan.lender]
        lent = self.jobs[loan.lender].buffers.lend(requests.LendBuffer(loan.buffer))
        adopt = requests.AdoptBuffer(loan.into, list(map(os.dup, lent.descriptors)))
        self.jobs[worker].buffers.adopt(adopt)
        return self.jobs[worker].buffers.view(loan.into)

    async def call(self, asked, loans=None):
        for worker, own in (loans or {}).items():
            for loan in own:
                self.borrow(worker, loan)
        return {worker: self.answer(worker, request) for worker, request in asked.items()}

    def answer(self, worker, request):
        handlers = [*self.jobs[worker].handlers(), *self.runtimes[worker].handlers()]
        return next(each for each in handlers if each.kind is type(request)).answer(request)

    async def relay(self, asked, to, loans=None):
        for worker, outbox in (await self.call(asked, loans)).items():
            # Motions keep no order.
            for to, buffer, start, length, into, at, size in reversed(outbox.packets):
                data = self.jobs[worker].buffers.view(buffer)[start : start + length]
                self.jobs[to].buffers.fill(into, size, at, data)
                self.sent[self.hostnames[worker]] += length


@settings(deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 9)), min_size=1, max_size=12))
def test_hosts_merge_as_one_process_would(workers):
    hostnames, rows = zip(*workers)
    assume(any(rows))
    words, layout = 64, {"exact": [[30, 4]], "moments": [[3, 13, 10], [44, 40, 4]]}
    hosts, generator = Hosts(hostnames), np.random.default_rng(0)
    for _ in range(2):
        states = generator.random((len(rows), words), "f4")
        # Such words are the same on every worker, or come from any one of them.
        states[:, 30:34] = np.nan
        for job, state in zip(hosts.jobs.values(), states):
            job.buffers.create(requests.OUTGOING, 4 * words)[:] = state.tobytes()
        expected = Merge(4 * words, rows, layout)
        expected.add(0, states.tobytes())
        expected = np.frombuffer(expected.finish(), "f4")

        hosts.sent.clear()
        merged = asyncio.run(
            merge(hosts, dict(enumerate(rows)), 4 * words, layout, list(hosts.jobs))
        )
        for worker, (loan,) in asyncio.run(transfers.bring(hosts, merged, hosts.jobs)).items():
            found = np.frombuffer(hosts.borrow(worker, loan), "f4")
            np.testing.assert_allclose(found, expected, rtol=1e-5)
        if len(set(hostnames)) > 1:
            largest_slice = max(np.diff(cuts(4 * words, len(set(hostnames)), layout)))
            assert max(hosts.sent.values()) <= 4 * words + (len(set(hostnames)) - 1) * largest_slice
