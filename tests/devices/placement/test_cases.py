import json
from pathlib import Path

import pytest

from madgpu.errors import MadgpuError
from madgpu.model.options import parse_options
from madgpu.placement.described import describe
from madgpu.placement.options import PLACEMENT_RULES, Placement
from madgpu.placement.planner import plan

CASES = json.loads((Path(__file__).parents[1] / "cases" / "placement.json").read_text())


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
