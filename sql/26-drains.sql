-- Taking GPUs out of service. The state is in a file on each host, and not in a table, because it
-- holds for every database.

CREATE OR REPLACE FUNCTION madgpu.drain(
    hostname text, gpu text DEFAULT NULL, reason text DEFAULT NULL, options jsonb DEFAULT '{}'
) RETURNS TABLE (
    job_id bigint, pid integer, username text, model text, gpu_uuids text[], submission_id bigint,
    action text
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('drain', pg_catalog.json_build_object(
        'hostname', hostname, 'gpu', gpu, 'reason', reason, 'options', options::pg_catalog.text
    ))
)) AS (
    job_id bigint, pid integer, username pg_catalog.text, model pg_catalog.text,
    gpu_uuids pg_catalog.text[], submission_id bigint, action pg_catalog.text
)
$$;

CREATE OR REPLACE FUNCTION madgpu.undrain(hostname text, gpu text DEFAULT NULL)
RETURNS void LANGUAGE sql AS $$
SELECT NULL::pg_catalog.void FROM madgpu._call('undrain', pg_catalog.json_build_object(
    'hostname', hostname, 'gpu', gpu
))
$$;

CREATE OR REPLACE FUNCTION madgpu._gpu_timeline()
RETURNS TABLE (
    gpu_uuid text, state text, job_id bigint, username text, gpu_fraction double precision,
    reason text, started_at timestamptz, finished_at timestamptz
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((SELECT madgpu._rows('_gpu_timeline'))) AS (
    gpu_uuid pg_catalog.text, state pg_catalog.text, job_id bigint, username pg_catalog.text,
    gpu_fraction double precision, reason pg_catalog.text, started_at pg_catalog.timestamptz,
    finished_at pg_catalog.timestamptz
)
$$;

CREATE OR REPLACE VIEW madgpu.gpu_timeline AS SELECT * FROM madgpu._gpu_timeline();
