"""What follows `OpenScorer` on a scorer's socket: one row, then its reply, and so on.

A row is its words, up to those that are decoded: see `RowLayout`. For each of those columns follow
a `LENGTH` and a field. A reply is a status, then each label's numbers as float64: its values, or
`Answer.by_class`. Neither needs a header.
"""

from __future__ import annotations

import enum
import struct

LENGTH = struct.Struct("I")


class Status(enum.IntEnum):
    ANSWERED = 0
    # The row has no prediction, and the numbers mean nothing.
    INCOMPLETE = 1
    BAD_ID = 2
    NOT_FINITE = 3
    # A message with the error follows the numbers.
    FAILED = 4


# These may be added to a status: a value could not be decoded, or was too long.
UNREADABLE, CUT = 64, 128
