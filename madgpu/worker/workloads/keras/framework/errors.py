"""Shortens Keras's errors about a user's model to one line that names the cause."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from madgpu.common.errors import LIMIT_EXCEEDED, OUT_OF_MEMORY, MadgpuError
from madgpu.worker.failures import is_out_of_memory

_LONGEST_CAUSE = 400
_TERMINAL_STYLE = re.compile(r"\x1b\[\d+m")


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Raises any error in the block as a MadgpuError with the message `failure: cause`."""
    try:
        yield
    except MadgpuError:
        raise
    except RecursionError as error:
        message = f"{failure}: its chain of layers is too long for Keras; use fewer"
        raise MadgpuError(message, LIMIT_EXCEEDED) from error
    except Exception as error:  # Keras and its backends raise every kind of exception.
        if is_out_of_memory(error):
            message = f"{failure}: out of memory; use a smaller model"
            raise MadgpuError(message, OUT_OF_MEMORY) from error
        raise MadgpuError(f"{failure}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    text = _TERMINAL_STYLE.sub("", str(error))
    # Keras puts a copy of the config before the cause, and the call's arguments after it.
    text = text.rpartition("Exception encountered: ")[2].partition("Arguments received by")[0]
    text = " ".join(text.split()) or type(error).__name__
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}..."
