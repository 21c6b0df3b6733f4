"""Clears the shared database after each test file, so that no file depends on another's names."""

import contextlib

from tests.helpers.database import Database, eventually

# A statement that drops it, for each schema, relation, function and type of the tests' own.
_OBJECTS = """
WITH schemas AS (
    SELECT oid, nspname FROM pg_namespace
    WHERE nspname !~ '^(pg_|gp_toolkit$|information_schema$|madgpu$)'
), objects(id, kind, name) AS (
    SELECT oid, 'SCHEMA', quote_ident(nspname) FROM schemas
    UNION ALL SELECT c.oid, CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW'
        WHEN 'S' THEN 'SEQUENCE' WHEN 'c' THEN 'TYPE' ELSE 'TABLE' END, c.oid::regclass::text
    FROM pg_class c JOIN schemas s ON s.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'S', 'c')
    UNION ALL SELECT p.oid, 'FUNCTION', p.oid::regprocedure::text
    FROM pg_proc p JOIN schemas s ON s.oid = pronamespace
    UNION ALL SELECT t.oid, 'TYPE', t.oid::regtype::text
    FROM pg_type t JOIN schemas s ON s.oid = typnamespace WHERE typtype IN ('d', 'e')
)
SELECT 'DROP ' || kind || ' IF EXISTS ' || name || ' CASCADE' FROM objects
WHERE id NOT IN (SELECT objid FROM pg_depend WHERE deptype = 'e') ORDER BY id
"""


class Leftovers:
    def __init__(self):
        # None until a test has needed the shared database.
        self.dsn = None
        self._shared = set()

    def _objects(self):
        if self.dsn is None:
            return []
        with Database(self.dsn) as db:
            eventually(db.recovered)
            return db.column(_OBJECTS)

    @contextlib.contextmanager
    def sparing(self):
        """What is made meanwhile is shared among the files, and stays."""
        before = self._objects()
        yield
        self._shared.update(set(self._objects()).difference(before))

    def drop(self):
        if statements := [each for each in self._objects() if each not in self._shared]:
            with Database(self.dsn) as db:
                for statement in statements:
                    db.run(statement)
