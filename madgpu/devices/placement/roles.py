"""What configure_role can set for a role."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from madgpu.model.options import Rule, integer, parse_options
from madgpu.model.submissions import PRIORITY
from madgpu.placement.options import Placement

_RULES: dict[str, Rule] = {"max_gpus": integer(0, 1_000_000), "priority": PRIORITY}


@dataclass(frozen=True)
class RoleSettings:
    # Over all of the role's jobs.
    max_gpus: int | None = None
    priority: int = 0

    @classmethod
    def parse(cls, json_text: str | None) -> RoleSettings:
        return cls(**parse_options(json_text, _RULES, "setting"))


@dataclass(frozen=True)
class Allowance:
    """What a job may have, given the role that logged in and the role that it runs as."""

    priority: int
    # Over all the jobs of that login.
    max_gpus: int | None
    # Over the jobs of all who act as the other role, if there is one.
    acting_max_gpus: int | None

    @classmethod
    def of(cls, stored: Mapping[str, Mapping[str, int]], login: str, acting: str) -> Allowance:
        """The login's own settings always hold. The acting role's can only replace those of '*'."""
        logins, actings = stored.get(login, {}), stored.get(acting, {})
        merged = RoleSettings.parse(json.dumps({**stored.get("*", {}), **actings, **logins}))
        priority = min(merged.priority, actings.get("priority", merged.priority))
        return cls(priority, merged.max_gpus, None if acting == login else actings.get("max_gpus"))

    def applied_to(self, placement: Placement) -> Placement:
        return replace(placement, role_max_gpus=self.max_gpus, acting_max_gpus=self.acting_max_gpus)
