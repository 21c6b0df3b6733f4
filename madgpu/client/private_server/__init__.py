"""The parts of the private PostgreSQL that `madgpu.client.server` starts."""
