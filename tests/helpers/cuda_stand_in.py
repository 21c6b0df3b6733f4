"""Builds the stand-in for CUDA's driver."""

import subprocess
import uuid
from pathlib import Path

GPU = f"GPU-{uuid.UUID(int=0)}"
# Starting the driver for this GPU ends the process.
CRASHING_GPU = "GPU-crashing"


def build(directory):
    """Compiles libcuda.so.1 in `directory`, and returns the library's path."""
    library, source = Path(directory, "libcuda.so.1"), Path(__file__).with_suffix(".c")
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source]
    subprocess.run(command, check=True)
    return library
