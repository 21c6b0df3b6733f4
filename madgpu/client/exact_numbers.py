"""Converting between decimal digits and floats without changing a number."""

from __future__ import annotations

import math
import struct
from decimal import Decimal

# Every decimal number of this many digits comes back from a double as it went in.
DOUBLE_DIGITS = 15
_REAL = struct.Struct("f")


def fits_double(text: str) -> bool:
    """Whether a double, printed with as many digits as the text has, is the number in the text."""
    number = float(text)
    # Python and numpy.savetxt write floats in these forms, which need no slower comparison.
    if repr(number) == text or f"{number:.18e}" == text:
        return True
    written = Decimal(text)
    if not math.isfinite(number):
        return not written.is_finite()
    digits = len(written.as_tuple().digits)
    return written in (Decimal(repr(number)), Decimal(f"{number:.{digits}g}"))


def float_or_decimal(text: str) -> float | Decimal:
    """Return a float if that keeps every digit of the text, and otherwise a Decimal."""
    return float(text) if fits_double(text) else Decimal(text)


def shortest_real(number: float) -> float:
    """The shortest decimal number that means the same `real`: 0.1 rather than 0.100000001."""
    packed = _REAL.pack(number)
    (real,) = _REAL.unpack(packed)
    for digits in (6, 7, 8):
        if _REAL.pack(shorter := float(f"{real:.{digits}g}")) == packed:
            return shorter
    return float(f"{real:.9g}")
