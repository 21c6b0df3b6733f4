"""Cancels at random moments, from several connections at once. `make cancels` sends 300."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.helpers.database import Database, eventually

CONNECTIONS = 6
CANCELS = int(os.environ.get("MADGPU_TEST_CANCELS", "30"))
REPLACE = """options := '{"replace": true}'"""


def forever(call):
    return f"DO $do$ BEGIN LOOP PERFORM * FROM madgpu.{call}; END LOOP; END $do$"


def endless_statements(model):
    training = f"epochs := 1000000, {REPLACE}"
    return [
        f"SELECT * FROM madgpu.fit('{model}', 'flowers', 'species', {training})",
        forever(f"fit('{model}', 'flowers', 'species', epochs := 1, {REPLACE})"),
        forever(f"predict('flower_model', 'flowers', '{model}_output', {REPLACE})"),
        forever("evaluate('flower_model', 'flowers')"),
        f"SELECT * FROM madgpu.tune('{model}', 'flowers', 'species', '{{\"batch_size\": [9]}}',"
        f" {training})",
        forever("history('flower_model')"),
        forever("device_map()"),
        forever("jobs"),
    ]


def cancel_at_random(dsn, number):
    """Returns each cancel's SQLSTATE."""
    generator, model, states = random.Random(number), f"cancelled_{number}", []
    statements = endless_statements(model)
    active = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND state = 'active'"
    with Database(dsn) as db, Database(dsn) as observer:
        for turn in range(CANCELS // CONNECTIONS):
            # A cancel ends the workers. Only with warm ones does the next reach the later phases.
            warm = turn % 10 == 9
            if warm:
                db.fit(model, "flowers", "species", epochs=1)
            job = db.later("run", generator.choice(statements[:4] if warm else statements))
            while not (observer.rows(active, db.pid) or job.done()):
                pass
            time.sleep(generator.uniform(0, 2) if warm else 10 ** generator.uniform(-3, 0.3))
            db.connection.cancel_safe()
            states.append(job.exception(120).sqlstate)
        assert db.fit(model, "flowers", "species", epochs=1)["rows"] == 150
    return states


@pytest.mark.timeout(300 + 5 * CANCELS)
def test_every_cancel_is_a_cancel_and_every_connection_fits_again(db, dsn, iris_model):
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        states = list(pool.map(cancel_at_random, [dsn] * CONNECTIONS, range(CONNECTIONS)))
    assert states == [["57014"] * (CANCELS // CONNECTIONS)] * CONNECTIONS
    eventually(lambda: not db.rows("SELECT * FROM madgpu.jobs"), 5)


# Does what a cancel can do on Greenplum: ends an import, and leaves its empty module behind.
INTERRUPT_AN_IMPORT = """DO LANGUAGE plpython3u $$
import sys

class Interrupter:
    def find_spec(self, name, path, target=None):
        if name == "ctypes":
            sys.meta_path.remove(self)
            sys.modules[name] = type(sys)(name)
            raise KeyboardInterrupt

sys.meta_path.insert(0, Interrupter())
$$"""


def test_a_connection_works_after_its_first_call_is_interrupted(connect):
    db = connect()
    db.run(INTERRUPT_AN_IMPORT)
    with pytest.raises(psycopg.Error):
        db.call("device_map")
    assert db.call("device_map")
