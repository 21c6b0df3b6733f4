"""The parts of the private PostgreSQL that `madgpu.devserver.server` starts."""
