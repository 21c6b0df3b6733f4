"""What `madgpu install` recorded on this host, and how to start its interpreter."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field

FILE_NAME = "madgpu.json"


@dataclass(frozen=True)
class Installation:
    python: str
    package_dir: str
    # The directory of the leases and the queue. If it is empty, all the servers of an
    # operating-system user share one default directory.
    run_dir: str = ""
    cache_dir: str = "/var/tmp"
    # The directory that remembers which GPUs are out of service. If it is empty, cache_dir is used.
    state_dir: str = ""
    # The packages that --allow-package has named: see `model/allow_lists/packages.py`.
    packages: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str) -> Installation:
        with open(path, encoding="utf-8") as file:
            return cls(**json.load(file))

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    def command(self, module: str, *arguments: str) -> list[str]:
        return [self.python, "-I", "-m", module, *arguments]


def child_environment() -> dict[str, str]:
    """This process's environment, without what Greenplum's profile sets for its own Python."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    greenplum = environment.get("GPHOME")
    if greenplum and "LD_LIBRARY_PATH" in environment:
        home = os.path.realpath(greenplum) + os.sep
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(
            entry
            for entry in environment["LD_LIBRARY_PATH"].split(os.pathsep)
            if entry and not (os.path.realpath(entry) + os.sep).startswith(home)
        )
    return environment
