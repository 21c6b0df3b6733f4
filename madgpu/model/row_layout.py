"""How a model's columns travel to a worker, and where each is in the worker's row.

A row is sent as a series of fields. First come an array of float64 and an array of float32, as the
server stores them, if the row has such values. Next is the text of each category, or the JSON of an
array of categories. Then come the bytes of each picture, text or sequence. For predict, the kept
columns come last.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

# The code of a category or class that the model does not have.
UNSEEN_CODE = -1.0

# The field that is sent for a text or a bytea that is NULL. A NULL array has an empty field.
NULL_TEXT = b"\0"
ARRAY_WIRES = ("doubles", "singles")


class RowLayout:
    """The position of each column in a row that a worker holds.

    A row has its float64 values, its float32 values, its category codes, and then the values that
    were decoded from bytes. NULL is held as NaN.
    """

    def __init__(self, columns: Iterable[Sequence[Any]]) -> None:
        """Takes each column as its name, its `Wire` and its number of values.

        The attribute `columns` can be sent as JSON, to build the same layout elsewhere.
        """
        self.columns = [tuple(column) for column in columns]
        self.wires: dict[str, str] = {name: wire for name, wire, _ in self.columns}
        # The place of each column and of each wire, counted in slots of four bytes.
        self.slices: dict[str, slice] = {}
        self.sections: dict[str, slice] = {}
        end = 0
        for section, slots in (("doubles", 2), ("singles", 1), ("codes", 1), ("raw", 1)):
            start = end
            for name, wire, size in self.columns:
                if wire == section:
                    self.slices[name] = slice(end, end + slots * size)
                    end += slots * size
            self.sections[section] = slice(start, end)
        # An even width keeps the float64 values of every row aligned.
        self.width = end + end % 2 if self.sections["doubles"].stop else end

    def names(self, wire: str) -> list[str]:
        return [name for name in self.slices if self.wires[name] == wire]
