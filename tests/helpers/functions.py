"""Shorthands for the tests of madgpu.apply."""

import itertools
import textwrap

_numbers = itertools.count()


def create(db, returns, body, parameters=""):
    """Creates a function that returns a table of these columns, and gives its name."""
    name = f"function_{next(_numbers)}"
    db.run(
        f"CREATE FUNCTION {name}(batches madgpu.batches{parameters and ', '}{parameters})"
        f" RETURNS TABLE ({returns}) LANGUAGE plpython3u AS $body${textwrap.dedent(body)}$body$"
    )
    return name


def apply(db, function, source, arguments=None, group_by=None, output="applied", **options):
    """Returns the number of rows that were written."""
    db.run(
        "SET client_min_messages = warning; DROP TABLE IF EXISTS applied; RESET client_min_messages"
    )
    return db.call("apply", function, source, output, arguments or {}, group_by, options)[0][
        "apply"
    ]


def results(db, returns, body, source, order="1", **options):
    """Creates a function, applies it, and gives its rows."""
    apply(db, create(db, returns, body), source, **options)
    return db.rows(f"SELECT * FROM applied ORDER BY {order}")
