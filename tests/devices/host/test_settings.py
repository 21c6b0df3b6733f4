import json

import pytest

from madgpu.common.errors import MadgpuError
from madgpu.devices.host.settings import HostSettings


def test_defaults():
    assert HostSettings.parse(None) == HostSettings(None, 0, None, None, None, 60, 120, None, 300)


def test_every_setting():
    given = {
        "gpus": [0, "GPU-a", "MIG-b"],
        "reserve_cores": 2,
        "max_cpu_workers": 3,
        "cache_mb": 0,
        "simulated_gpus": ["T4"],
        "idle_seconds": 0,
        "orphan_seconds": 90,
        "scoring_mb": 1000,
        "scoring_idle_seconds": 5,
    }
    expected = HostSettings((0, "GPU-a", "MIG-b"), 2, 3, 0, ("T4",), 0, 90, 1000, 5)
    assert HostSettings.parse(json.dumps(given)) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gpu": [0]}, 'unknown setting "gpu"; did you mean "gpus"'),
        ({"gpus": 2}, "list of GPU indexes"),
        ({"gpus": [True]}, "not true"),
        ({"gpus": [-1]}, "not -1"),
        ({"gpus": ["T4"]}, 'not "T4"'),
        ({"reserve_cores": -1}, "reserve_cores"),
        ({"simulated_gpus": 65}, "0 to 64"),
        ({"simulated_gpus": ["T4"] * 65}, "0 to 64"),
        ({"simulated_gpus": ["T4", 4]}, r"simulated_gpus\[1\]"),
    ],
)
def test_bad_settings(given, message):
    with pytest.raises(MadgpuError, match=message):
        HostSettings.parse(json.dumps(given))
