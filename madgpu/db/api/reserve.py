"""madgpu.reserve."""

FUNCTIONS: dict = {}
