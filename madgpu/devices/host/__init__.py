"""One host's GPUs, cores, leases and worker processes.

Only the NVML probe, which is a process of its own, needs more than the standard library.
"""
