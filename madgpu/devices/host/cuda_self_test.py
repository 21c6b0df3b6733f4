"""A child process that tests the one GPU that CUDA shows it, and prints how the card failed.

It uses CUDA's driver alone, so the result depends on no framework and on no user's code. It prints
nothing if the card passes. If the test cannot be made for a reason that is not the card's fault, it
gives that reason on standard error instead.
"""

from __future__ import annotations

import ctypes
import os
import sys

_BYTES = 32 * 2**20
_THREADS = 256
# Each thread inverts the bits of one 32-bit word.
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry invert(.param .u64 words)
{
    .reg .b32 %r<6>;
    .reg .b64 %rd<5>;
    ld.param.u64 %rd0, [words];
    cvta.to.global.u64 %rd1, %rd0;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r1, %r2;
    mul.wide.u32 %rd2, %r3, 4;
    add.u64 %rd3, %rd1, %rd2;
    ld.global.u32 %r4, [%rd3];
    not.b32 %r5, %r4;
    st.global.u32 [%rd3], %r5;
    ret;
}
"""
# The values of CUresult that blame the card. Any other, such as a lack of memory or a driver that
# does not match its library, leaves the question open.
_CARD_ERRORS = {
    46: "DEVICE_UNAVAILABLE",
    100: "NO_DEVICE",
    101: "INVALID_DEVICE",
    214: "ECC_UNCORRECTABLE",
    220: "NVLINK_UNCORRECTABLE",
    226: "CONTAINED",
    700: "ILLEGAL_ADDRESS",
    702: "LAUNCH_TIMEOUT",
    714: "HARDWARE_STACK_ERROR",
    715: "ILLEGAL_INSTRUCTION",
    716: "MISALIGNED_ADDRESS",
    717: "INVALID_ADDRESS_SPACE",
    718: "INVALID_PC",
    719: "LAUNCH_FAILED",
    999: "UNKNOWN",
}


class _CallFailed(Exception):
    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function} gave error {status}")
        self.function, self.status = function, status


def _computes_correctly(cuda: ctypes.CDLL) -> bool:
    def call(function: str, *arguments: object) -> None:
        if status := cuda[function](*arguments):
            raise _CallFailed(function, status)

    device, memory, size = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_size_t(_BYTES)
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    sent, received = os.urandom(_BYTES), ctypes.create_string_buffer(_BYTES)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    call("cuMemcpyHtoD_v2", memory, sent, size)
    call("cuModuleLoadData", ctypes.byref(module), KERNEL)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"invert")
    grid, block = (_BYTES // 4 // _THREADS, 1, 1), (_THREADS, 1, 1)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, *grid, *block, 0, None, parameters, None)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", received, memory, size)
    return received.raw == sent.translate(bytes(range(255, -1, -1)))


def main(mode: str) -> None:
    try:
        if not _computes_correctly(ctypes.CDLL("libcuda.so.1")):
            print("gave a wrong result")
    except (OSError, AttributeError) as error:
        sys.exit(f"CUDA's driver is missing or incomplete: {error}")
    except _CallFailed as error:
        name = _CARD_ERRORS.get(error.status)
        # In exclusive mode, a healthy card is unavailable while another program uses it.
        if name is None or (mode, name) == ("exclusive", "DEVICE_UNAVAILABLE"):
            sys.exit(str(error))
        print(f"failed in {error.function} with CUDA_ERROR_{name}")


if __name__ == "__main__":
    main(sys.argv[1])
