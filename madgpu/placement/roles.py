"""What configure_role can set for a role."""

from __future__ import annotations

from dataclasses import dataclass

from madgpu.model.options import Rule, integer, parse_options
from madgpu.model.submissions import PRIORITY

_RULES: dict[str, Rule] = {"max_gpus": integer(0, 1_000_000), "priority": PRIORITY}


@dataclass(frozen=True)
class RoleSettings:
    # Over all of the role's jobs.
    max_gpus: int | None = None
    priority: int = 0

    @classmethod
    def parse(cls, json_text: str | None) -> RoleSettings:
        return cls(**parse_options(json_text, _RULES, "setting"))
