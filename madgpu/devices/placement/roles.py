"""What configure_role can set for a role."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from madgpu.common.options import Rule, integer, parse_options
from madgpu.common.submissions import PRIORITY
from madgpu.devices.placement.options import Placement

_RULES: dict[str, Rule] = {"max_gpus": integer(0, 1_000_000), "priority": PRIORITY}


@dataclass(frozen=True)
class RoleSettings:
    # The limit on the GPUs of all the role's jobs together.
    max_gpus: int | None = None
    priority: int = 0

    @classmethod
    def parse(cls, json_text: str | None) -> RoleSettings:
        return cls(**parse_options(json_text, _RULES, "setting"))


@dataclass(frozen=True)
class Allowance:
    """What a job may have, given the role that logged in and the role that it runs as."""

    priority: int
    # The limit on the GPUs of all the jobs of the role that logged in.
    max_gpus: int | None
    # The limit on the GPUs of all the jobs that run as the acting role, if that is another role.
    acting_max_gpus: int | None

    @classmethod
    def of(cls, stored: Mapping[str, Mapping[str, int]], login: str, acting: str) -> Allowance:
        """Combines the settings of the two roles.

        The login role's own settings always apply. The acting role's settings replace the defaults
        under '*', and can otherwise only restrict the job further.
        """
        logins, actings = stored.get(login, {}), stored.get(acting, {})
        merged = RoleSettings.parse(json.dumps({**stored.get("*", {}), **actings, **logins}))
        priority = min(merged.priority, actings.get("priority", merged.priority))
        return cls(priority, merged.max_gpus, None if acting == login else actings.get("max_gpus"))

    def applied_to(self, placement: Placement) -> Placement:
        return replace(placement, role_max_gpus=self.max_gpus, acting_max_gpus=self.acting_max_gpus)
