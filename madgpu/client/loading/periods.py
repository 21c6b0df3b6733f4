"""Converts pandas's periods, which Arrow stores as counts since 1970, to their start times."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from madgpu.client.loading.dataset import bad_data

_SHORTER_THAN_A_DAY = re.compile(r"\d*(h|min|s|ms|us|ns|[HTSLUN])")


def without_periods(
    name: str, values: pa.Array, metadata: Mapping[bytes, bytes] | None = None
) -> pa.Array:
    """Convert periods, and leave other values alone. `metadata` comes from the column's field."""
    # Until pandas has registered its types with Arrow, only the field's metadata names the type.
    extension = (metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if getattr(values.type, "extension_name", extension) != "pandas.period":
        if extension.startswith("pandas."):
            raise bad_data(f'column "{name}" has the type {extension}; convert it to text')
        return values
    if isinstance(values.type, pa.BaseExtensionType):
        frequency = values.type.freq
    else:
        frequency = json.loads((metadata or {})[b"ARROW:extension:metadata"])["freq"]
    try:
        import pandas

        dtype = pandas.PeriodDtype(frequency)
    except (ImportError, TypeError, ValueError) as error:
        raise bad_data(
            f'column "{name}" has periods, which only pandas can read ({error}); install the '
            "version of pandas that saved them, or save them as dates"
        ) from error
    counts = values.cast(pa.int64())
    is_null = np.asarray(counts.is_null())
    periods = pandas.arrays.PeriodArray(np.array(counts.fill_null(0)), dtype=dtype)
    if _SHORTER_THAN_A_DAY.fullmatch(frequency):
        return pa.array(periods.to_timestamp().to_numpy(), mask=is_null)
    return pa.array(periods.asfreq("D", "start").asi8.astype("datetime64[D]"), mask=is_null)
