"""madgpu.drain and madgpu.undrain."""

FUNCTIONS: dict = {}
