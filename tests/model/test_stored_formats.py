"""The conversion between a stored encoding and the one that workers get."""

import json

import pytest

from madgpu.model.encoders import stored_formats
from madgpu.model.encoders.conventions import OF_MADLIB, Conventions
from madgpu.model.encoders.numbers import Numbers
from madgpu.model.encoding import Encoding, stored_form


def opened(stored):
    return Encoding.from_json(stored_formats.from_stored(stored))


@pytest.mark.parametrize(("first_format", "conventions"), [(1, OF_MADLIB), (2, Conventions())])
def test_an_encoding_is_stored_again_as_it_was(first_format, conventions):
    features, labels = ([stored_form(Numbers(name, []))] for name in "xy")
    stored = {"features": features, "labels": labels, "first_format": first_format}
    for_workers = opened(stored).to_json()
    assert "first_format" not in for_workers
    assert Encoding.from_json(for_workers).conventions == conventions
    assert json.dumps(stored_formats.to_stored(for_workers)) == json.dumps(stored)


def test_format_1_keeps_its_meaning_when_it_is_stored_again():
    number = {"name": "x", "shape": [], "values": None, "mean": [1.0], "divisor": [2.0]}
    category = {"name": "c", "shape": [], "values": ["a", "b"], "mean": None, "divisor": None}
    encoding = opened({"features": [number, category], "labels": [{**category, "name": "y"}]})
    described = [(each.kind, each.family, each.rounded) for each in encoding.features]
    assert described == [("numbers", None, True), ("categories", "text", True)]
    assert encoding.conventions == OF_MADLIB
    assert opened(stored_formats.to_stored(encoding.to_json())) == encoding
