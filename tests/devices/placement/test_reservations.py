from madgpu.devices.placement.admission import Admission
from madgpu.devices.placement.cluster import Gpu, Host, Segment
from madgpu.devices.placement.fairness import Entry, Line
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.reservations import Reservation


def request(count, fraction, **loads):
    """A reservation, and hosts that have GPUs with these loads."""
    hosts = {
        name: Host(4, tuple(Gpu(n, f"{name}{n}", "T4", 16000, load=x) for n, x in enumerate(own)))
        for name, own in loads.items()
    }
    segments = [Segment(content, name) for content, name in enumerate(hosts)]
    return Reservation(segments, Placement("gpu", fraction, count)), hosts


def chosen(count, fraction=1, **loads):
    reservation, hosts = request(count, fraction, **loads)
    return sorted(each.gpu.uuid for each in reservation.plan(hosts) if each.gpu and not each.waits)


def test_a_share_goes_to_the_least_loaded_gpu_of_any_host():
    assert chosen(1, 0.25, a=[0.5, 0.5], b=[0.5, 0.25]) == ["b1"]


def test_one_host_is_preferred():
    assert chosen(2, a=[0, 1], b=[0, 0]) == ["b0", "b1"]


def test_free_gpus_of_as_few_hosts_as_possible_are_better_than_waiting():
    assert chosen(3, a=[0, 1, 1], b=[0, 1, 1], c=[0, 0, 1]) == ["a0", "c0", "c1"]


def test_a_reservation_that_waits_queues_for_the_gpus_of_every_host():
    reservation, hosts = request(1, 1, a=[1], b=[1, 1])
    own = Entry(1, "role")
    decision = Admission(own, Line([own], {}, 0), hosts, reservation).decide()
    assert sorted(decision.claim.gpus) == ["a0", "b0", "b1"]
