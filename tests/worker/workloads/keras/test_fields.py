import struct

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from madgpu.common.errors import MadgpuError
from madgpu.model.encoders.categories import Categories
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoding import Encoding
from madgpu.model.row_layout import NULL_TEXT, RowLayout
from madgpu.protocol.row_buffer import new_marker
from madgpu.worker.workloads.keras.data.fields import FieldReader
from madgpu.worker.workloads.keras.messages.datasets import Open

MARKER = new_marker()
VALUES = ["", "a", "ab", "é", "1234567", "12345678", "a longer text"]
LAYOUT = [("x", "singles", 2), ("c", "codes", 1)]
ENCODING = Encoding([Numbers("x", [2]), Categories("c", [], values=VALUES)], [])
OPEN = Open("", "predict", "keep", {}, LAYOUT, MARKER.hex(), {"singles": [2]})
READER = FieldReader(OPEN, ENCODING, RowLayout(LAYOUT))


def stored(data):
    return b"" if data is None else struct.pack("5i", 1, 0, 700, len(data) // 4, 1) + data


# Values that look like the start of a marker, too.
ARRAYS = st.none() | st.binary(min_size=8, max_size=8) | st.sampled_from([MARKER[:8], b"\xff" * 8])
TEXTS = st.none() | st.sampled_from([*VALUES, "b", "a ", "123456", "123456789"])


@example([(None, "a ", b"")])
@given(st.lists(st.tuples(ARRAYS, TEXTS, st.text().map(str.encode)), max_size=5))
def test_any_batch_reads_back(rows):
    fields = [(stored(x), NULL_TEXT if c is None else c.encode(), kept) for x, c, kept in rows]
    parts = list(READER.read(b"".join(MARKER + field for row in fields for field in row)))
    found, kept = ([each for part in parts for each in part[n]] for n in (0, 1))
    assert kept == [row[2] for row in rows]
    assert len(found) == len(rows)
    for slots, (x, c, _) in zip(found, rows):
        assert np.isnan(slots[:2]).all() if x is None else slots[:2].tobytes() == x
        # A feature's trailing spaces do not count, since the JSON of a char(n) is padded.
        text = c and c.rstrip(" ")
        code = np.nan if c is None else VALUES.index(text) if text in VALUES else -1
        np.testing.assert_equal(slots[2], code)


def test_arrays_of_other_lengths_never_make_up_for_each_other():
    fields = [stored(bytes(4)), b"a", b"", stored(bytes(12)), b"a", b""]
    with pytest.raises(MadgpuError, match="shape differs"):
        list(READER.read(MARKER.join([b"", *fields])))


def test_a_missing_field_is_noticed():
    with pytest.raises(MadgpuError, match="damaged"):
        list(READER.read(MARKER.join([b"", stored(bytes(8)), b"a"])))
