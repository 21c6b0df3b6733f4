import json

import pytest

from madgpu.common.errors import MadgpuError
from madgpu.devices.placement.cluster import Host, Segment
from madgpu.devices.placement.described import describe

SEGMENT = {"content": 0, "hostname": "h1"}
GPU = {"uuid": "GPU-a", "name": "T4", "memory_mb": 16000}


def cluster(segments=(SEGMENT,), gpus=()):
    return json.dumps({"segments": segments, "hosts": {"h1": {"cores": 8, "gpus": gpus}}})


def test_catalog_rows_pass_as_they_are():
    rows = [{"content": -1, "hostname": "coordinator"}, {**SEGMENT, "dbid": 2, "port": 6000}]
    assert describe(cluster(rows)) == ([Segment(0, "h1")], {"h1": Host(8)})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cluster must be a JSON object"),
        ('{"segments": []}', 'cluster needs the key "hosts"'),
        ('{"segments": [], "hosts": []}', '"hosts" must be a JSON object'),
        (cluster(segments=[]), "no acting primary"),
        (cluster(segments=[3]), "segments[0] must be a JSON object"),
        (cluster(segments=[SEGMENT, SEGMENT]), "two primaries with content 0"),
        (cluster(segments=[{**SEGMENT, "hostname": "h2"}]), 'did you mean "h1"'),
        (cluster(gpus=2), '"gpus" must be a list'),
        (cluster(gpus=[GPU, GPU]), 'two GPUs with uuid "GPU-a"'),
        (cluster(gpus=[GPU] * 129), "the limit is 128"),
        (cluster(gpus=[{**GPU, "lod": 1}]), 'GPU 0 of host "h1": unknown key "lod"; did you mean'),
        (cluster(gpus=[{"uuid": "GPU-a"}]), 'needs the key "name"'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_say_where(text, message):
    with pytest.raises(MadgpuError) as raised:
        describe(text)
    assert message in str(raised.value)
