"""What the runner and the database agree on about a submission."""

from __future__ import annotations

from madgpu.common.options import Rule, integer

FINAL_STATES = ("done", "failed", "cancelled")
DEFAULT_RETRIES = 2
PRIORITY = integer(-1000, 1000)
SUBMIT_RULES: dict[str, Rule] = {"retries": integer(0, 100), "priority": PRIORITY}

# The server setting that tells a call that it runs in the background. Users can change it, so it
# grants nothing.
SETTING = "madgpu.submission"
SETTING_RULES: dict[str, Rule] = {
    "id": integer(1, 2**63 - 1),
    "priority": PRIORITY,
    # Seconds since 1970.
    "submitted_at": integer(0, 2**40),
}

# A notice with this progress tells the runner that the attempt is failing only because it has lost
# a GPU.
MOVES = {"moves": True}

# The application_name of a runner's own connection. See also madgpu._attempts.
RUNNER = "madgpu runner"
# The runners of this database. Only a superuser's connection can be one.
RUNNERS = (
    "SELECT pid FROM pg_catalog.pg_stat_activity a JOIN pg_catalog.pg_roles r ON r.oid = usesysid"
    f" WHERE datname = pg_catalog.current_database() AND rolsuper AND application_name = '{RUNNER}'"
)
