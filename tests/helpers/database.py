"""A connection with the shorthands that the SQL tests use."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
from psycopg.rows import dict_row

# Looks at a host from inside the server, which is the only way on a remote cluster.
_PROBES = r"""
CREATE SCHEMA probe;
GRANT USAGE ON SCHEMA probe TO PUBLIC;
CREATE FUNCTION probe.run(code text) RETURNS text SECURITY DEFINER LANGUAGE plpython3u AS $$
import json, os, signal, sys

def read(pid, name):
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""

def descriptors(pid):
    links = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        try:
            links.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
        except OSError:
            pass
    return links

def workers():
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        words = read(pid, "cmdline").split("\0")
        if words[2:4] == ["-m", "madgpu.worker"]:
            launch = json.loads(words[-2])["launch"]
            found.append({"pid": int(pid), "parent": int(words[-3]), **launch})
    return found

def alive(pid):
    return bool(read(pid, "cmdline"))

def installation():
    plpy.execute("SELECT madgpu._load()")
    return GD["madgpu"]._installation

scope = dict(locals(), GD=GD)
exec(code, scope)
return json.dumps(scope.get("result"))
$$;
"""


def _probe_call(code):
    # With a parameter, Greenplum would run it in other processes than those that start workers.
    return f"probe.run($code${code}$code$)"


def install_probes(db):
    db.run(_PROBES)


def eventually(condition, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


class Database:
    def __init__(self, dsn):
        self.dsn = dsn
        self.notices = []
        self._thread = ThreadPoolExecutor(1)
        self._connect()

    def _connect(self):
        self.connection = psycopg.connect(self.dsn, autocommit=True, prepare_threshold=None)
        self.connection.add_notice_handler(lambda each: self.notices.append(each.message_primary))
        self.pid = self.value("SELECT pg_backend_pid()")
        self.greenplum = self.value("SELECT to_regclass('gp_segment_configuration') IS NOT NULL")
        if self.greenplum:
            # Or an idle connection would lose its segments' processes, and their workers.
            self.run("SET gp_vmem_idle_resource_timeout = 0")

    def recovered(self):
        """Whether the server answers, on a new connection if a test has crashed it."""
        try:
            if self.connection.closed:
                self._connect()
            self.backend_pids()
        except psycopg.Error:
            self.connection.close()
        return not self.connection.closed

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        # The connection may be closed, or the server restarting after a test's crash.
        with contextlib.suppress(psycopg.OperationalError):
            self.connection.cancel_safe()
        self._thread.shutdown()
        self.connection.close()

    def run(self, sql, *parameters):
        return self.connection.execute(sql, parameters or None)

    def rows(self, sql, *parameters):
        with self.connection.cursor(row_factory=dict_row) as cursor:
            return cursor.execute(sql, parameters or None).fetchall()

    def row(self, sql, *parameters):
        (row,) = self.rows(sql, *parameters)
        return row

    def value(self, sql, *parameters):
        return self.run(sql, *parameters).fetchone()[0]

    def column(self, sql, *parameters):
        return [row[0] for row in self.run(sql, *parameters)]

    def call(self, function, *positional, **named):
        """The rows of madgpu.<function>. Dicts go as JSON."""
        values = [
            json.dumps(v) if isinstance(v, dict) else v for v in (*positional, *named.values())
        ]
        arguments = ["%s"] * len(positional) + [f"{name} := %s" for name in named]
        return self.rows(f"SELECT * FROM madgpu.{function}({', '.join(arguments)})", *values)

    def train(self, function, *positional, **named):
        """Keywords that are not the function's arguments are options."""
        arguments = [
            "features",
            "architecture",
            "compile_params",
            "epochs",
            "batch_size",
            "validation",
        ]
        given = {name: named.pop(name) for name in arguments if name in named}
        if not named.get("warm_start"):
            named.setdefault("replace", True)
        return self.call(function, *positional, **given, options={"seed": 1, **named})

    def fit(self, model, source, label, **named):
        (row,) = self.train("fit", model, source, label, **named)
        return row

    def autofit(self, model, source, label, **named):
        (row,) = self.train("autofit", model, source, label, **named)
        return row

    def features(self, model):
        return {row["feature"]: row for row in self.call("features", model)}

    def tune(self, model, source, label, space, **named):
        return self.train("tune", model, source, label, space, **named)

    def evaluate(self, model, source, **options):
        return self.call("evaluate", model, source, options)[0]

    def predict(self, model, source, keep=None, order="1", **options):
        self.call("predict", model, source, "predicted", keep, {"replace": True, **options})
        return self.rows(f"SELECT * FROM predicted ORDER BY {order}")

    def export(self, model):
        return self.value("SELECT madgpu.export_model(%s)", model)

    def state(self, model):
        """The stored weights and optimizer state."""
        return b"".join(self.column(f"SELECT data FROM {model} WHERE piece > 0 ORDER BY piece"))

    def exists(self, table):
        return self.value("SELECT to_regclass(%s) IS NOT NULL", table)

    def said(self, text):
        return [notice for notice in self.notices if text in notice]

    def later(self, method, *arguments, **named):
        """Starts a call of one of these methods, and returns its future."""
        return self._thread.submit(getattr(self, method), *arguments, **named)

    def several(self, count=3):
        """The option for several workers. On Greenplum the segments are that already."""
        return {} if self.greenplum else {"workers": count}

    def distributed(self, how):
        return f" DISTRIBUTED {how}" if self.greenplum else ""

    def probe(self, code):
        """Runs Python in this connection's backends; gives each one's `result` by content id."""
        results = {-1: self.probe_coordinator(code)}
        if self.greenplum:
            sql = f"SELECT gp_segment_id, {_probe_call(code)} FROM gp_dist_random('gp_id')"
            results.update({row[0]: json.loads(row[1]) for row in self.run(sql)})
        return results

    def probe_coordinator(self, code):
        return json.loads(self.value("SELECT probe.run(%s)", code))

    def backend_pids(self):
        return self.probe("result = os.getpid()")

    def workers_of(self, backends):
        """The live workers that these backends, by content id, have started."""
        return [
            {**worker, "content": content}
            for content, found in sorted(self.probe("result = workers()").items())
            for worker in found
            if worker["parent"] == backends[content]
        ]

    def signal(self, content, pid, name):
        self.run_on(content, f"os.kill({pid}, signal.{name})")

    def run_on(self, content, code):
        """Runs Python on the host of one segment, or of the coordinator (-1)."""
        where = f"FROM gp_dist_random('gp_id') WHERE gp_segment_id = {content}"
        self.run(f"SELECT {_probe_call(code)} {where if content >= 0 else ''}")

    def drop_database(self, name):
        others = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
        eventually(lambda: not self.rows(others, name))
        self.run(f"DROP DATABASE {name}")
