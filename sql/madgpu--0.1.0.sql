\echo Use "CREATE EXTENSION madgpu" to load this file. \quit

-- This script runs on PostgreSQL 9.4 (Greenplum 6) and later. Every function runs with its caller's
-- rights, and the Python code pins search_path for itself.

CREATE SCHEMA madgpu;

-- Loads the package from where `madgpu install` found it. No setting has a say in that.
CREATE FUNCTION madgpu._load() RETURNS void LANGUAGE plpython3u AS $$
import os, sys

if "madgpu" not in GD:
    # On Greenplum 6 any user can choose PYTHONPATH, through plpython3.python_path.
    chosen = os.environ.get("PYTHONPATH", "")
    untrusted = [os.path.abspath(entry) for entry in chosen.split(os.pathsep) if chosen]
    path = sys.path[:]
    sys.path[:] = [e for e in path if e not in untrusted or e.startswith(sys.base_prefix + "/lib")]
    try:
        import importlib.util, json

        record = bytes.fromhex("@INSTALLATION_HEX@").decode()
        with open(record) as file:
            package = json.load(file)["package_dir"]
        for name in [name for name in sys.modules if name.partition(".")[0] == "madgpu"]:
            del sys.modules[name]
        spec = importlib.util.spec_from_file_location("madgpu", package + "/__init__.py")
        sys.modules["madgpu"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["madgpu"])
        GD["madgpu"] = importlib.import_module("madgpu.db.entry").Extension(plpy, record)
    except OSError as error:
        plpy.error(
            "host %s cannot load madgpu (%s); run madgpu install there, from an environment that "
            "the server's user can read" % (os.uname().nodename, error)
        )
    finally:
        sys.path[:] = path

if sys.modules["madgpu"].__version__ != "0.1.0":
    version = sys.modules["madgpu"].__version__
    del GD["madgpu"]
    plpy.error(
        "the extension is version 0.1.0, but host %s has the package %s; run madgpu install on "
        "every host, reconnect, and run ALTER EXTENSION madgpu UPDATE"
        % (os.uname().nodename, version)
    )
$$;

-- See madgpu/db/backend.py.
CREATE FUNCTION madgpu._resume() RETURNS void LANGUAGE plpython3u AS $$
if "madgpu" in GD:
    GD["madgpu"].resume_interrupts()
$$;

-- Devices

CREATE FUNCTION madgpu.device_map(options jsonb DEFAULT '{}')
RETURNS TABLE (
    segment_id integer, hostname text, local_rank integer, segments_on_host integer,
    gpus_on_host integer, device text, gpu_index integer, gpu_uuid text, gpu_name text,
    gpu_fraction double precision, cpu_threads integer, reason text
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("device_map", args)
$$;

CREATE FUNCTION madgpu.plan_devices(cluster jsonb, options jsonb DEFAULT '{}')
RETURNS TABLE (
    segment_id integer, hostname text, local_rank integer, segments_on_host integer,
    gpus_on_host integer, device text, gpu_index integer, gpu_uuid text, gpu_name text,
    gpu_fraction double precision, cpu_threads integer, reason text
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("plan_devices", args)
$$;

CREATE FUNCTION madgpu.configure_host(hostname text, settings jsonb)
RETURNS void LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
GD["madgpu"].call("configure_host", args)
$$;

CREATE FUNCTION madgpu.doctor(options jsonb DEFAULT '{}')
RETURNS TABLE (hostname text, check_name text, ok boolean, detail text, hint text)
LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("doctor", args)
$$;

CREATE FUNCTION madgpu._gpus()
RETURNS TABLE (
    hostname text, gpu_index integer, gpu_uuid text, gpu_name text, memory_mb integer,
    memory_used_mb integer, utilization integer, load double precision, usable boolean,
    simulated boolean, reason text
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("gpus", args)
$$;

CREATE FUNCTION madgpu._hosts()
RETURNS TABLE (
    hostname text, segments integer, gpus integer, cores integer, cpu_percent double precision
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("hosts", args)
$$;

CREATE FUNCTION madgpu._jobs()
RETURNS TABLE (
    job_id bigint, pid integer, username text, model text, state text, epoch integer,
    epochs integer, loss double precision, gpu_uuids text[], reason text, started_at timestamptz
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("jobs", args)
$$;

-- Training

CREATE FUNCTION madgpu.fit(
    model text, source text, label text, features text DEFAULT NULL, architecture json DEFAULT NULL,
    compile_params text DEFAULT NULL, epochs integer DEFAULT 10, batch_size integer DEFAULT 32,
    validation text DEFAULT NULL, options jsonb DEFAULT '{}',
    OUT model text, OUT epochs integer, OUT rows bigint, OUT loss double precision,
    OUT metrics jsonb, OUT val_loss double precision, OUT val_metrics jsonb,
    OUT seconds double precision, OUT gpu_workers integer, OUT cpu_workers integer
) RETURNS SETOF record LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("fit", args)
$$;

CREATE TYPE madgpu.trial AS (
    trial integer, params jsonb, state text, epochs integer, loss double precision, metrics jsonb,
    val_loss double precision, val_metrics jsonb, best boolean, gpu_uuids text[],
    started_at timestamptz, finished_at timestamptz, error text, placements jsonb
);

CREATE FUNCTION madgpu.tune(
    model text, source text, label text, space jsonb, features text DEFAULT NULL,
    architecture json DEFAULT NULL, compile_params text DEFAULT NULL, epochs integer DEFAULT 10,
    batch_size integer DEFAULT 32, validation text DEFAULT NULL, options jsonb DEFAULT '{}'
) RETURNS SETOF madgpu.trial LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("tune", args)
$$;

-- Using a model

CREATE FUNCTION madgpu.predict(
    model text, source text, output text, keep text DEFAULT NULL, options jsonb DEFAULT '{}'
) RETURNS bigint LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("predict", args)
$$;

CREATE FUNCTION madgpu.evaluate(model text, source text, options jsonb DEFAULT '{}')
RETURNS TABLE (rows bigint, loss double precision, metrics jsonb) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("evaluate", args)
$$;

CREATE FUNCTION madgpu.history(model text)
RETURNS TABLE (
    epoch integer, loss double precision, metrics jsonb, val_loss double precision,
    val_metrics jsonb, seconds double precision
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("history", args)
$$;

CREATE FUNCTION madgpu.devices_used(model text)
RETURNS TABLE (
    segment_id integer, hostname text, device text, gpu_uuid text, gpu_name text, rows bigint,
    seconds double precision
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("devices_used", args)
$$;

CREATE FUNCTION madgpu.trials(model text) RETURNS SETOF madgpu.trial LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("trials", args)
$$;

CREATE FUNCTION madgpu._models()
RETURNS TABLE (
    model text, task text, label text, features text[], classes text[], epochs integer,
    created_at timestamptz, tag text
) LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("models", args)
$$;

-- Keras files and MADlib

CREATE FUNCTION madgpu.export_model(model text) RETURNS bytea LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("export_model", args)
$$;

CREATE FUNCTION madgpu.import_model(
    model text, keras_file bytea, features text, label text, classes text[] DEFAULT NULL,
    options jsonb DEFAULT '{}'
) RETURNS text LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("import_model", args)
$$;

CREATE FUNCTION madgpu.import_madlib_model(model text, madlib_model text, options jsonb DEFAULT '{}')
RETURNS text LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].call("import_madlib_model", args)
$$;

-- What runs on the segments

CREATE FUNCTION madgpu._segment(request text, payload bytea)
RETURNS bytea LANGUAGE plpython3u AS $$
if "madgpu" not in GD:
    plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].segment(request, payload)
$$;

-- An array's bytes as they are stored, which spares Python an object for each element. byteasend
-- returns a plain copy of any variable-length value.
CREATE FUNCTION madgpu._bytes(real[]) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteasend';

-- The state stays NULL: rows go to the worker. The cost steers Greenplum to run it in parallel.
CREATE FUNCTION madgpu._feed_row(
    state bigint, stream text, singles bytea, doubles double precision[], texts text[]
) RETURNS bigint COST 10000 LANGUAGE plpython3u AS $$
if "madgpu" not in GD:
    plpy.execute("SELECT madgpu._load()")
GD["madgpu"].feeds[stream](singles, doubles, texts)
$$;

CREATE AGGREGATE madgpu._feed(text, bytea, double precision[], text[]) (
    SFUNC = madgpu._feed_row, STYPE = bigint, COMBINEFUNC = int8pl
);

CREATE FUNCTION madgpu._deal(deal text) RETURNS integer LANGUAGE plpython3u AS $$
if "madgpu" not in GD:
    plpy.execute("SELECT madgpu._load()")
return next(GD["madgpu"].dealers[deal]) + 1
$$;

CREATE FUNCTION madgpu._predictions(crew text, worker integer, keeps boolean)
RETURNS SETOF text[] ROWS 1 LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].predictions(crew, worker, keeps)
$$;

CREATE FUNCTION madgpu._unpack(data bytea, shape integer[], constant double precision)
RETURNS SETOF real[] LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].unpack("values", args)
$$;

CREATE FUNCTION madgpu._unpack_classes(data bytea, shape integer[], classes text[])
RETURNS SETOF text LANGUAGE plpython3u AS $$
plpy.execute("SELECT madgpu._load()")
return GD["madgpu"].unpack("classes", args)
$$;

-- Tables, and what only Greenplum needs

DO $$
DECLARE
    signature text;
BEGIN
    IF to_regclass('pg_catalog.gp_segment_configuration') IS NULL THEN
        CREATE TABLE madgpu.host_settings (hostname text PRIMARY KEY, settings jsonb NOT NULL);
        RETURN;
    END IF;

    -- Replicated, so that each segment can read its host's settings for itself.
    EXECUTE 'CREATE TABLE madgpu.host_settings (hostname text PRIMARY KEY, settings jsonb NOT NULL)'
        ' WITH (appendonly = false) DISTRIBUTED REPLICATED';

    -- Some key hashes to each segment. With it, a row or a request can be sent to that segment.
    EXECUTE 'CREATE TABLE madgpu._routes (key integer PRIMARY KEY)'
        ' WITH (appendonly = false) DISTRIBUTED BY (key)';
    INSERT INTO madgpu._routes SELECT generate_series(1, 32768);
    ANALYZE madgpu._routes;

    -- Elsewhere in a join or CREATE TABLE AS, these could not query the segments.
    FOR signature IN
        SELECT oid::regprocedure FROM pg_proc
        WHERE pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'madgpu')
            AND proretset AND prosrc LIKE '%.call(%' AND proname <> 'plan_devices'
    LOOP
        EXECUTE 'ALTER FUNCTION ' || signature || ' EXECUTE ON INITPLAN';
    END LOOP;
END
$$;

SELECT pg_catalog.pg_extension_config_dump('madgpu.host_settings', '');

CREATE VIEW madgpu.gpus AS SELECT * FROM madgpu._gpus();
CREATE VIEW madgpu.hosts AS SELECT * FROM madgpu._hosts();
CREATE VIEW madgpu.jobs AS SELECT * FROM madgpu._jobs();
CREATE VIEW madgpu.models AS SELECT * FROM madgpu._models();

-- Access. The role belongs to the whole server, so another database may have made it already.

DO $$
BEGIN
    IF NOT EXISTS (SELECT 1 FROM pg_roles WHERE rolname = 'madgpu_user') THEN
        CREATE ROLE madgpu_user NOLOGIN;
    END IF;
END
$$;

REVOKE ALL ON SCHEMA madgpu FROM PUBLIC;
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA madgpu FROM PUBLIC;
REVOKE ALL ON ALL TABLES IN SCHEMA madgpu FROM PUBLIC;
GRANT USAGE ON SCHEMA madgpu TO madgpu_user;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA madgpu TO madgpu_user;
GRANT SELECT ON ALL TABLES IN SCHEMA madgpu TO madgpu_user;
REVOKE ALL ON FUNCTION madgpu.configure_host(text, jsonb) FROM madgpu_user;
