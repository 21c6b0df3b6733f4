# Real GPUs for the test cluster: `make cluster GPU=1`. Needs the NVIDIA Container Toolkit.
x-build: &build
  args:
    MADGPU_EXTRAS: cuda,jax-cuda

x-segment-host: &segment-host
  build: *build
  # Both hosts see the same GPUs, so they must see each other's leases.
  volumes: ["leases:/var/lib/madgpu"]
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  master:
    build: *build
    environment:
      SIMULATED_GPUS_PER_HOST: "0"
  segment1: *segment-host
  segment2: *segment-host

volumes:
  leases:
