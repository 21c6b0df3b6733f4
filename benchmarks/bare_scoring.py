"""The baseline of scoring by expression: the least that a user could write by hand.

A PL/Python function sends each row's JSON over a socket to a process that runs a NumPy network of
the default network's size. It checks no rights, versions, types or ranges, and cannot be cancelled.
"""

from __future__ import annotations

import sys

from psycopg import sql

from benchmarks.harness import Connection

# This process ends when its database connection does.
_NETWORK = """
import json, socket
import numpy as np

random, names = np.random.default_rng(0), [f"x{i}" for i in range(28)]
mean, deviation = np.zeros(28, "f4"), np.ones(28, "f4")
w1, b1, w2, b2, w3, b3 = (
    random.normal(0, 0.1, shape).astype("f4")
    for shape in ([28, 128], 128, [128, 64], 64, [64, 2], 2)
)
connection = socket.socket(fileno=0)
for line in connection.makefile("rb"):
    row = json.loads(line)
    x = (np.array([row[name] for name in names], "f4") - mean) / deviation
    scores = np.maximum(np.maximum(x @ w1 + b1, 0) @ w2 + b2, 0) @ w3 + b3
    raised = np.exp(scores - scores.max())
    connection.sendall(json.dumps((raised / raised.sum()).tolist()).encode() + b"\\n")
"""

_FUNCTION = """
import json
if not SD:
    import socket, subprocess
    ours, theirs = socket.socketpair()
    SD["network"] = subprocess.Popen({command!r}, stdin=theirs, env={{"OMP_NUM_THREADS": "1"}})
    theirs.close()
    SD["socket"], SD["replies"] = ours, ours.makefile("rb")
SD["socket"].sendall(input.encode() + b"\\n")
return json.loads(SD["replies"].readline())[1]
"""


def create_function(connection: Connection) -> None:
    """Creates bare_probability(json), for rows with the columns x0 to x27."""
    body = _FUNCTION.format(command=[sys.executable, "-c", _NETWORK])
    connection.execute(
        sql.SQL(
            "CREATE OR REPLACE FUNCTION bare_probability(input json) RETURNS float8"
            " STABLE LANGUAGE plpython3u AS {}"
        ).format(body)
    )
