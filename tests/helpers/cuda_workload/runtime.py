import ctypes
import os
import sys
import time

from madgpu.protocol.replies import Done
from madgpu.worker.handlers import in_turn
from madgpu.worker.runtime import Runtime

from . import UseCuda


class UsingCuda(Runtime):
    def handlers(self):
        return [in_turn(UseCuda, self.use)]

    def use(self, request):
        while os.path.exists(request.while_exists):
            time.sleep(0.02)
        status = ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
        error = f"CUDA error: status {status}" if status else request.bug
        if error and request.aborts:
            print(error, file=sys.stderr, flush=True)
            os.abort()
        if error:
            raise RuntimeError(error)
        return Done()


RUNTIME = UsingCuda
