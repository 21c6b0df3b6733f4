"""What follows `OpenScorer` on a scorer's socket: one row, then its reply, and so on.

A row is its words: see `RowLayout`. A reply is a status, then each label's numbers as float64: its
values, or `Answer.by_class`. Both have a fixed size, so neither needs a header.
"""

from __future__ import annotations

import enum


class Status(enum.IntEnum):
    ANSWERED = 0
    # The row has no prediction, and the numbers mean nothing.
    INCOMPLETE = 1
    BAD_ID = 2
    NOT_FINITE = 3
    # A message with the error follows the numbers.
    FAILED = 4
