"""The `madgpu` command."""
