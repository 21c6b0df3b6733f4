import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from madgpu.common.errors import MadgpuError
from madgpu.common.options import boolean, choice, integer, load_json, number, parse_options

RULES = {
    "count": integer(1, 10),
    "share": number(0, 1, above_low=True),
    "delay": number(0, 60),
    "replace": boolean,
    "device": choice("auto", "gpu", "cpu"),
}


@pytest.mark.parametrize("text", [None, "{}", "null", '{"count": null}'])
def test_nothing_given(text):
    assert parse_options(text, RULES) == {}


def test_values_are_cleaned():
    text = '{"count": 2.0, "share": 1, "delay": 0, "replace": false, "device": "gpu"}'
    parsed = parse_options(text, RULES)
    assert parsed == json.loads(text)
    assert [type(value) for value in parsed.values()] == [int, float, float, bool, str]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"Devise": null}', 'unknown option "Devise"; did you mean "device"?'),
        ('{"device": "GPU"}', 'not "GPU"; did you mean "gpu"?'),
        ('{"device": ["gpu"]}', '"device" must be one of "auto", "gpu", "cpu"'),
        ('{"count": 11}', "from 1 to 10, not 11; the nearest valid value is 10"),
        ('{"count": 1.5}', '"count" must be an integer'),
        ('{"count": true}', "not true"),
        ('{"count": "2"}', 'not "2"'),
        ('{"share": 0}', "above 0 and at most 1, not 0"),
        ('{"delay": -1}', "the nearest valid value is 0"),
        ('{"delay": 1' + "0" * 400 + "}", "the nearest valid value is 60"),
        ('{"replace": 1}', "true or false"),
        ("[1]", "options must be a JSON object"),
        ("{count: 1}", "invalid JSON in options"),
        ('{"delay": NaN}', "NaN is not a finite number"),
        ('{"delay": 1e999}', "1e999 is not a finite number"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(MadgpuError) as raised:
        parse_options(text, RULES)
    assert message in str(raised.value)


def test_nesting_is_limited():
    assert load_json("[" * 64 + "1" + "]" * 64, "space")
    for depth in (65, 100_000):
        with pytest.raises(MadgpuError, match="space is nested more than 64"):
            load_json("[" * depth + "]" * depth, "space")


awkward_text = st.text() | st.sampled_from(["\0", "\ud800", "x" * 10_000])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | awkward_text, st.lists, max_leaves=4
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(list(RULES)) | awkward_text, json_values, max_size=2))
def test_any_input_gives_options_or_an_error_that_a_server_can_send(options):
    try:
        assert parse_options(json.dumps(options), RULES).keys() <= RULES.keys()
    except MadgpuError as error:
        message = str(error).encode()
        assert len(message) < 500 and b"\0" not in message
