"""The coordinator's side of `madgpu.apply`."""
