"""What a server keeps outside its tables, because a rollback must not undo it."""

from __future__ import annotations

import os

from madgpu.common import errors, private_directory
from madgpu.common.errors import MadgpuError
from madgpu.db.runtime.session import Session
from madgpu.scorer.model_cache import name_for


def server_name() -> str:
    # A server process's working directory is its data directory.
    return os.getcwd()


def path_of(session: Session, name: str) -> str:
    # This file starts with the system identifier. So a new cluster in the same data directory gets
    # files of its own.
    with open("global/pg_control", "rb") as control:
        server = name_for(server_name(), control.read(8).hex())[:16]
    directory = os.path.join(session.installation.cache_dir, f"madgpu-{os.geteuid()}-{server}")
    try:
        fault = private_directory.make(directory)
    except OSError as error:
        fault = f"cannot be made: {error.strerror}; let the server's user write there"
    if fault:
        raise MadgpuError(f"madgpu's directory {directory} {fault}", errors.NOT_READY)
    return os.path.join(directory, name)
