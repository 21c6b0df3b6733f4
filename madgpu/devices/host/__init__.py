"""One host's GPUs, cores, leases and worker processes.

Only the NVML probe and the monitor, which are processes of their own, need more than the standard
library.
"""
