"""The workload that chooses a search's trials. It runs on the coordinator, without a GPU."""

from madgpu.protocol.workload import Program, Workload

WORKLOAD = Workload()
PROGRAM = Program("sampler")
