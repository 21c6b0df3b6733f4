-- The public views. A view may gain columns at its end.

CREATE OR REPLACE FUNCTION madgpu._gpus()
RETURNS TABLE (
    hostname text, gpu_index integer, gpu_uuid text, gpu_name text, memory_mb integer,
    memory_used_mb integer, utilization integer, load double precision, usable boolean,
    simulated boolean, reason text, leases jsonb, state text, temperature integer,
    power_watts double precision, ecc_errors bigint, throttling text, taken_out_at timestamptz
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((SELECT madgpu._rows('_gpus'))) AS (
    hostname pg_catalog.text, gpu_index integer, gpu_uuid pg_catalog.text, gpu_name pg_catalog.text,
    memory_mb integer, memory_used_mb integer, utilization integer, load double precision,
    usable boolean, simulated boolean, reason pg_catalog.text, leases pg_catalog.jsonb,
    state pg_catalog.text, temperature integer, power_watts double precision, ecc_errors bigint,
    throttling pg_catalog.text, taken_out_at pg_catalog.timestamptz
)
$$;

CREATE OR REPLACE VIEW madgpu.gpus AS SELECT * FROM madgpu._gpus();

CREATE OR REPLACE FUNCTION madgpu._hosts()
RETURNS TABLE (
    hostname text, segments integer, gpus integer, cores integer, cpu_percent double precision,
    memory_mb integer, cache_mb integer, max_cpu_workers integer
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((SELECT madgpu._rows('_hosts'))) AS (
    hostname pg_catalog.text, segments integer, gpus integer, cores integer,
    cpu_percent double precision, memory_mb integer, cache_mb integer, max_cpu_workers integer
)
$$;

CREATE OR REPLACE VIEW madgpu.hosts AS SELECT * FROM madgpu._hosts();

CREATE OR REPLACE FUNCTION madgpu._jobs()
RETURNS TABLE (
    job_id bigint, pid integer, username text, model text, state text, epoch integer,
    epochs integer, loss double precision, gpu_uuids text[], reason text, started_at timestamptz,
    submission_id bigint
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((SELECT madgpu._rows('_jobs'))) AS (
    job_id bigint, pid integer, username pg_catalog.text, model pg_catalog.text,
    state pg_catalog.text, epoch integer, epochs integer, loss double precision,
    gpu_uuids pg_catalog.text[], reason pg_catalog.text, started_at pg_catalog.timestamptz,
    submission_id bigint
)
$$;

CREATE OR REPLACE VIEW madgpu.jobs AS SELECT * FROM madgpu._jobs();

CREATE OR REPLACE FUNCTION madgpu._models()
RETURNS TABLE (
    model text, task text, label text, features text[], classes text[], epochs integer,
    created_at timestamptz, tag text, source text, best_epoch integer, val_loss double precision,
    val_metrics jsonb, packages text[], validation_by jsonb, trained_at timestamptz
) LANGUAGE sql AS $$
-- json_to_recordset on PostgreSQL 9.4 cannot give a JSON string as jsonb.
SELECT model, task, label, features, classes, epochs, created_at, tag, source, best_epoch, val_loss,
    val_metrics, packages, validation_by::pg_catalog.jsonb, trained_at
FROM pg_catalog.json_to_recordset((SELECT madgpu._rows('_models'))) AS (
    model pg_catalog.text, task pg_catalog.text, label pg_catalog.text, features pg_catalog.text[],
    classes pg_catalog.text[], epochs integer, created_at pg_catalog.timestamptz,
    tag pg_catalog.text, source pg_catalog.text, best_epoch integer, val_loss double precision,
    val_metrics pg_catalog.jsonb, packages pg_catalog.text[], validation_by pg_catalog.text,
    trained_at pg_catalog.timestamptz
)
$$;

CREATE OR REPLACE VIEW madgpu.models AS SELECT * FROM madgpu._models();
