"""Recognizes CUDA's errors in what a framework raises or prints."""

from __future__ import annotations

import re

_CUDA_ERROR = re.compile(
    r"CUDA_ERROR_|CUDA (runtime |driver )?(error|failure|failed)|cudaError|ECC error"
    r"|CU(BLAS|DNN|FFT|SOLVER|SPARSE)_(STATUS_)?(EXEC|INTERNAL_ERROR|MAPPING_ERROR)",
    re.IGNORECASE,
)
# These are the program's own mistakes, and the GPU goes on working after them.
_HARMLESS = re.compile(
    r"out.of.memory|MemoryAllocation|ALLOC_FAILED|invalid.?(configuration|argument|value)",
    re.IGNORECASE,
)


def find_cuda_error(text: str) -> str | None:
    """The first line of the text that has an error which a broken GPU could have caused."""
    lines = (line for line in text.splitlines() if _CUDA_ERROR.search(line))
    return next((line for line in lines if not _HARMLESS.search(line)), None)
