"""Imports the libraries of the extra "pretrained"."""

from __future__ import annotations

import importlib
import os
import socket

from madgpu.common.errors import NOT_READY, MadgpuError

_LIBRARIES = ("torch", "transformers", "sentence_transformers")


def import_all() -> str:
    """Returns the libraries' versions."""
    try:
        return ", ".join(f"{n} {importlib.import_module(n).__version__}" for n in _LIBRARIES)
    except ImportError as error:
        raise MadgpuError(
            f"pretrained models need sentence-transformers, transformers and PyTorch, which host "
            f"{socket.gethostname()} cannot import ({error}); on every host, run pip install "
            '".[pretrained]" in madgpu\'s checkout, in the environment of madgpu install',
            NOT_READY,
        ) from None


def use_threads(count: int) -> None:
    import torch

    torch.set_num_threads(count)
    os.environ.update(RAYON_NUM_THREADS=str(count), TOKENIZERS_PARALLELISM=str(count > 1).lower())
