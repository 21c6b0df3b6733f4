"""The format of the rows and replies that alternate on a scorer's socket after `OpenScorer`.

A row starts with the 4-byte values of its `RowLayout`, up to the columns that the scorer must
decode. Each of those columns follows as a `LENGTH` and that many bytes. A reply is a status byte,
and then each label's numbers as float64. The numbers are the label's values, or for classes the
result of `Answer.by_class`. Neither rows nor replies have a header.

A pretrained model's row has only fields with a `LENGTH`: the prompt's text, and then each input.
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


# These flags may be added to a status. They say that a value could not be decoded, or was too long.
UNREADABLE, CUT = 64, 128
