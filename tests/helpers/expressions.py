"""Compares the expressions with predict."""

import numpy as np


def assert_as_predict(db, model, source, inputs=("s", "to_json(s)")):
    """For a model of one label. The source has a column id, and each input is made of its row s."""
    predicted = db.predict(model, source, keep="id")
    is_class = "probabilities" in predicted[0]
    expected = [row["probabilities" if is_class else "prediction"] for row in predicted]
    assert any(each is not None for each in expected)
    for given in inputs:
        calls = f"madgpu.predict_vector('{model}', {given}) AS vector"
        calls += f", madgpu.predict_class('{model}', {given}) AS class" * is_class
        rows = db.rows(f"SELECT {calls} FROM {source} s ORDER BY id")
        assert [row["vector"] is None for row in rows] == [each is None for each in expected]
        found = np.array([row["vector"] for row in rows if row["vector"]], float)
        wanted = np.array([each for each in expected if each is not None], float)
        np.testing.assert_allclose(found, wanted.reshape(found.shape), rtol=1e-5, atol=1e-5)
        if is_class:
            classes = db.column("SELECT prediction::text FROM predicted ORDER BY id")
            assert [row["class"] for row in rows] == classes


_SCORERS = """
def of_service(pid):
    return "madgpu.scorer.service" in read(pid, "cmdline")

def parent(pid):
    return read(pid, "stat").rpartition(")")[2].split()[1:2]

pids = [p for p in os.listdir("/proc") if p.isdigit() and of_service(p)]
services = [p for p in pids if not set(parent(p)) & set(pids)]
place, net = json.dumps(installation().cache_dir), os.readlink("/proc/self/ns/net")
services = [p for p in services if place in read(p, "cmdline")]
services = [p for p in services if os.readlink(f"/proc/{p}/ns/net") == net]
result = [
    {"pid": int(p), "service": int(parent(p)[0]), "keras": "libtensorflow" in read(p, "maps"),
     "environment": read(p, "environ").split(chr(0))}
    for p in pids if set(parent(p)) & set(services)
]
"""


def scorers(db):
    """The scoring processes on this machine, or on the coordinator's."""
    return db.probe_coordinator(_SCORERS)
