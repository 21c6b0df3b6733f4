from madgpu.protocol.replies import Done
from madgpu.worker.handlers import at_once, in_turn
from madgpu.worker.runtime import Runtime

from . import OpenNumbers, SumNumbers


class Summing(Runtime):
    def handlers(self):
        return [at_once(OpenNumbers, self.open), in_turn(SumNumbers, self.sum)]

    def open(self, request):
        marker, self.numbers = bytes.fromhex(request.marker), []
        self.job.input.open(lambda batch: self.numbers.extend(map(int, batch.split(marker)[1:])))
        return Done()

    def sum(self, request):
        self.job.input.finish()
        self.job.output.open([f"({sum(self.numbers)},{self.job.launch.gpu_uuid})".encode()])
        return Done()


RUNTIME = Summing
