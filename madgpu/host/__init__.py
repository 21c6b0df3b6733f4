"""One host's resources: GPUs, cores, leases and worker processes. Standard library only."""
