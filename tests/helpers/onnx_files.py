"""Gives a table's rows to an ONNX file that takes columns, as a user's program would."""

import json

import numpy as np

from madgpu.worker.workloads.keras.onnx_runtime import onnxruntime

# The manual asks for these as numbers.
_AS_NUMBERS = {"interval": "extract(epoch FROM {})", "money": "{}::numeric"}


def exported(db, model):
    data = db.value("""SELECT madgpu.export_onnx(%s, '{"inputs": "columns"}')""", model)
    return onnxruntime.InferenceSession(data)


def _tensor(declared, values):
    if declared.type == "tensor(double)":
        missing = np.full(declared.shape[1:], np.nan)
        rows = [missing if each in (None, []) else np.array(each, float) for each in values]
        return np.reshape(rows, [-1, *declared.shape[1:]])
    if len(declared.shape) == 1:
        return np.array(values, object)
    width = 1 + max(len(each) for each in values if isinstance(each, list))
    padded = [
        each + ["\\."] * (width - len(each)) if isinstance(each, list) else [None] * width
        for each in values
    ]
    return np.array(padded, object)


def answers(db, session, source):
    """By output: the file's answers to Python's own values, in the order of id."""
    columns = db.run(
        "SELECT attname, format_type(atttypid, NULL) FROM pg_attribute"
        " WHERE attrelid = %s::regclass AND attnum > 0",
        source,
    ).fetchall()
    listed = (
        _AS_NUMBERS.get(kind, "{}").format(f'"{name}"') + f' AS "{name}"' for name, kind in columns
    )
    rows = db.rows(f"SELECT {', '.join(listed)} FROM {source} ORDER BY id")
    notes = json.loads(session.get_modelmeta().custom_metadata_map["madgpu.json"])
    keys = {each["name"]: each for each in notes["features"] if each.get("key") is not None}
    given = {}
    for declared in session.get_inputs():
        values, path = rows, [declared.name]
        if key := keys.get(declared.name):
            path = [key["column"], *key["parents"], key["key"]]
        for name in path:
            values = [each.get(name) if isinstance(each, dict) else None for each in values]
        given[declared.name] = _tensor(declared, values)
    names = [each.name for each in session.get_outputs()]
    empty = session.run(None, {name: values[:0] for name, values in given.items()})
    assert {len(each) for each in empty} == {0}
    return dict(zip(names, session.run(None, given)))


def assert_file_as_predict(db, model, source):
    """The source has a column id. Returns the file's session."""
    session = exported(db, model)
    with db.connection.transaction(force_rollback=True):
        db.run("SET LOCAL TimeZone = 'UTC'; SET LOCAL extra_float_digits = 3")
        predicted = db.predict(model, source, keep="id")
        found = answers(db, session, source)
    assert list(found) == list(predicted[0])[1:]
    for name, values in found.items():
        expected = [row[name] for row in predicted]
        assert any(each is not None for each in expected)
        if values.dtype == object:
            spelt = (str(each).lower() if type(each) is bool else each for each in expected)
            assert list(values) == ["\\N" if each is None else str(each) for each in spelt]
        else:
            missing = np.full(values.shape[1:], np.nan)
            expected = np.array([missing if each is None else each for each in expected], float)
            np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-5)
    return session
