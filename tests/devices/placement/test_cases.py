import json

import pytest

from madgpu.common.errors import MadgpuError
from madgpu.common.options import parse_options
from madgpu.common.placement_options import PLACEMENT_RULES
from madgpu.devices.placement.described import describe
from madgpu.devices.placement.options import Placement
from madgpu.devices.placement.planner import plan
from tests.helpers import paths

CASES = json.loads((paths.CASES / "placement.json").read_text())


def rows(case):
    placement = Placement.from_options(parse_options(json.dumps(case["options"]), PLACEMENT_RULES))
    return [each.row() for each in plan(*describe(json.dumps(case["cluster"])), placement)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    if case.get("error"):
        with pytest.raises(MadgpuError):
            rows(case)
        return
    assert [row["gpu_uuid"] or row["device"] for row in rows(case)] == case["expect"]
    if "cpu_threads" in case:
        assert [row["cpu_threads"] for row in rows(case)] == case["cpu_threads"]
