"""Copies the plain arrays out of an untrusted HDF5 file, so that Keras never opens the original.

HDF5 can point at other files (external links, external storage, virtual datasets), load filter
plug-ins, and describe far more data than it holds. Keras writes none of these.
"""

from __future__ import annotations

import io

import h5py
import numpy as np

from madgpu.common import limits
from madgpu.common.errors import BAD_DATA, MadgpuError
from madgpu.model.allow_lists.signatures import shown

# A layer has some groups and arrays of its own, and the optimizer has more for each.
_MOST_OBJECTS = 50 * limits.LAYERS
_DEEPEST = 2 * limits.ARCHITECTURE_DEPTH


def copy_plain_weights(data: bytes, path: str) -> None:
    with h5py.File(io.BytesIO(data), "r") as source, h5py.File(path, "x") as target:
        _Copier(len(data)).copy(source, target, 0)


def has_trained_optimizer(path: str) -> bool:
    """`path` comes from `copy_plain_weights`. An optimizer's first variable counts its steps."""
    with h5py.File(path, "r") as file:
        steps = file.get("optimizer/vars/0")
        return isinstance(steps, h5py.Dataset) and bool(np.any(steps[()]))


class _Copier:
    def __init__(self, file_size: int) -> None:
        self._bytes_left = file_size
        self._objects = 0

    def copy(self, source: h5py.Group, target: h5py.Group, depth: int) -> None:
        self._objects += len(source)
        if self._objects > _MOST_OBJECTS or depth > _DEEPEST:
            raise _refusal(source.name, "has too many entries or levels")
        for name in source:
            # Asking for the link's type does not follow it, unless the name is a path.
            if "/" in name or source.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
                raise _refusal(name, "is a link")
            item = source[name]
            if isinstance(item, h5py.Group):
                self.copy(item, target.create_group(name), depth + 1)
            else:
                self._check_array(item)
                values = item[()]
                if not np.isfinite(values).all():
                    raise MadgpuError(
                        f"the Keras file has NaN or infinity in {shown(item.name)}, so its"
                        " training diverged; train it again with a lower learning rate",
                        BAD_DATA,
                    )
                target[name] = values

    def _check_array(self, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset):
            raise _refusal(item.name, "is not an array")
        # This comes first: asking a virtual dataset for its shape can open its sources.
        storage = item.id.get_create_plist()
        if storage.get_layout() == h5py.h5d.VIRTUAL or storage.get_external_count():
            raise _refusal(item.name, "is stored in another file")
        if storage.get_layout() == h5py.h5d.CHUNKED or storage.get_nfilters():
            raise _refusal(item.name, "is compressed or chunked")
        if item.shape is None or item.dtype.kind not in "biuf":
            raise _refusal(item.name, "is not an array of numbers")
        self._bytes_left -= item.nbytes
        if self._bytes_left < 0:
            raise _refusal(item.name, "claims more data than the file holds")


def _refusal(name: str, problem: str) -> MadgpuError:
    return MadgpuError(
        f"{shown(name)} in the Keras file's weights {problem}, which is not allowed;"
        " save the model again with model.save('model.keras')",
        BAD_DATA,
    )
