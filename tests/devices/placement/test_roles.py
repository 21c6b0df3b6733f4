import pytest

from madgpu.devices.placement.roles import Allowance

STORED = {
    "*": {"max_gpus": 4},
    "intern": {"max_gpus": 1, "priority": -5},
    "lead": {"max_gpus": 8, "priority": 5},
    "nightly": {"max_gpus": 16, "priority": 10},
    "sandbox": {"max_gpus": 0, "priority": -9},
}


@pytest.mark.parametrize(
    ("login", "acting", "expected"),
    [
        ("analyst", "analyst", Allowance(0, 4, None)),
        ("intern", "intern", Allowance(-5, 1, None)),
        ("intern", "madgpu_user", Allowance(-5, 1, None)),
        ("intern", "nightly", Allowance(-5, 1, 16)),
        ("analyst", "nightly", Allowance(10, 16, 16)),
        ("lead", "madgpu_user", Allowance(5, 8, None)),
        ("lead", "sandbox", Allowance(-9, 8, 0)),
    ],
)
def test_a_logins_own_settings_always_hold(login, acting, expected):
    assert Allowance.of(STORED, login, acting) == expected
