"""madgpu.apply."""

apply = None
