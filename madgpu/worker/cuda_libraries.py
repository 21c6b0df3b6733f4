"""Finds CUDA libraries that do not belong together."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from importlib import metadata


def installed_clash() -> str | None:
    """Finds NVIDIA's packages for CUDA 12 and 13 that pip has installed over each other."""
    owners = defaultdict(set)
    for package in metadata.distributions():
        if (package.name or "").lower().startswith("nvidia"):
            for file in package.files or ():
                if ".so" in file.suffixes:
                    owners[str(file.locate())].add(package.name)
    names = sorted({name for own in owners.values() if len(own) > 1 for name in own})
    if not names:
        return None
    return (
        f"the packages {', '.join(names)} have installed over each other's libraries; uninstall "
        "them all, and install frameworks that are built for one version of CUDA"
    )


def loaded_clash(maps: str) -> str | None:
    """Finds parts of cuDNN that come from different versions. `maps` is the text of
    /proc/self/maps.
    """
    paths = re.findall(r" (/.*/libcudnn\w*\.so[.\d]*)$", maps, re.MULTILINE)
    directories = sorted(set(map(os.path.dirname, paths)))
    if len(directories) < 2:
        return None
    return (
        f"parts of cuDNN were loaded from {' and '.join(directories)}; take the other copy out of "
        "the server's LD_LIBRARY_PATH"
    )
