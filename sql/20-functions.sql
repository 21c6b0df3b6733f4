-- The public functions. Each passes its arguments, by name, to the driver in 10-driver.sql.
--
-- A function that returns a set calls the driver in a subquery. Greenplum evaluates that subquery
-- once, on the coordinator, before the calling query starts: see 50-greenplum.sql.

-- Devices

CREATE OR REPLACE FUNCTION madgpu.device_map(options jsonb DEFAULT '{}')
RETURNS TABLE (
    segment_id integer, hostname text, local_rank integer, segments_on_host integer,
    gpus_on_host integer, device text, gpu_index integer, gpu_uuid text, gpu_name text,
    gpu_fraction double precision, cpu_threads integer, reason text
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('device_map', pg_catalog.json_build_object(
        'options', options::pg_catalog.text
    ))
)) AS (
    segment_id integer, hostname pg_catalog.text, local_rank integer, segments_on_host integer,
    gpus_on_host integer, device pg_catalog.text, gpu_index integer, gpu_uuid pg_catalog.text,
    gpu_name pg_catalog.text, gpu_fraction double precision, cpu_threads integer,
    reason pg_catalog.text
)
$$;

-- plan_devices is in 55-plan-devices.sql.

CREATE OR REPLACE FUNCTION madgpu.configure_host(hostname text, settings jsonb)
RETURNS void LANGUAGE sql AS $$
SELECT NULL::pg_catalog.void FROM madgpu._call('configure_host', pg_catalog.json_build_object(
    'hostname', hostname, 'settings', settings::pg_catalog.text
))
$$;

CREATE OR REPLACE FUNCTION madgpu.doctor(options jsonb DEFAULT '{}')
RETURNS TABLE (hostname text, check_name text, ok boolean, detail text, hint text)
LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('doctor', pg_catalog.json_build_object(
        'options', options::pg_catalog.text
    ))
)) AS (
    hostname pg_catalog.text, check_name pg_catalog.text, ok boolean, detail pg_catalog.text,
    hint pg_catalog.text
)
$$;

-- Training

CREATE OR REPLACE FUNCTION madgpu.fit(
    model text, source text, label text, features text DEFAULT NULL, architecture json DEFAULT NULL,
    compile_params text DEFAULT NULL, epochs integer DEFAULT 10, batch_size integer DEFAULT 32,
    validation text DEFAULT NULL, options jsonb DEFAULT '{}',
    OUT model text, OUT epochs integer, OUT rows bigint, OUT loss double precision,
    OUT metrics jsonb, OUT val_loss double precision, OUT val_metrics jsonb,
    OUT seconds double precision, OUT gpu_workers integer, OUT cpu_workers integer
) RETURNS SETOF record LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('fit', pg_catalog.json_build_object(
        'model', model, 'source', source, 'label', label, 'features', features,
        'architecture', architecture::pg_catalog.text, 'compile_params', compile_params,
        'epochs', epochs, 'batch_size', batch_size, 'validation', validation,
        'options', options::pg_catalog.text
    ))
)) AS (
    model pg_catalog.text, epochs integer, rows bigint, loss double precision,
    metrics pg_catalog.jsonb, val_loss double precision, val_metrics pg_catalog.jsonb,
    seconds double precision, gpu_workers integer, cpu_workers integer
)
$$;

CREATE OR REPLACE FUNCTION madgpu.autofit(
    model text, source text, label text, features text DEFAULT NULL, validation text DEFAULT NULL,
    options jsonb DEFAULT '{}',
    OUT model text, OUT epochs integer, OUT rows bigint, OUT loss double precision,
    OUT metrics jsonb, OUT val_loss double precision, OUT val_metrics jsonb,
    OUT seconds double precision, OUT gpu_workers integer, OUT cpu_workers integer
) RETURNS SETOF record LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('autofit', pg_catalog.json_build_object(
        'model', model, 'source', source, 'label', label, 'features', features,
        'validation', validation, 'options', options::pg_catalog.text
    ))
)) AS (
    model pg_catalog.text, epochs integer, rows bigint, loss double precision,
    metrics pg_catalog.jsonb, val_loss double precision, val_metrics pg_catalog.jsonb,
    seconds double precision, gpu_workers integer, cpu_workers integer
)
$$;

DO $$
BEGIN
    IF to_regtype('madgpu.trial') IS NULL THEN
        CREATE TYPE madgpu.trial AS (
            trial integer, params jsonb, state text, epochs integer, loss double precision,
            metrics jsonb, val_loss double precision, val_metrics jsonb, best boolean,
            gpu_uuids text[], started_at timestamptz, finished_at timestamptz, error text,
            placements jsonb
        );
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION madgpu.tune(
    model text, source text, label text, space jsonb, features text DEFAULT NULL,
    architecture json DEFAULT NULL, compile_params text DEFAULT NULL, epochs integer DEFAULT 10,
    batch_size integer DEFAULT 32, validation text DEFAULT NULL, options jsonb DEFAULT '{}'
) RETURNS SETOF madgpu.trial LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_populate_recordset(NULL::madgpu.trial, (
    SELECT madgpu._rows('tune', pg_catalog.json_build_object(
        'model', model, 'source', source, 'label', label, 'space', space::pg_catalog.text,
        'features', features, 'architecture', architecture::pg_catalog.text,
        'compile_params', compile_params, 'epochs', epochs, 'batch_size', batch_size,
        'validation', validation, 'options', options::pg_catalog.text
    ))
))
$$;

-- Using a model

CREATE OR REPLACE FUNCTION madgpu.predict(
    model text, source text, output text, keep text DEFAULT NULL, options jsonb DEFAULT '{}'
) RETURNS bigint LANGUAGE sql AS $$
SELECT (madgpu._call('predict', pg_catalog.json_build_object(
    'model', model, 'source', source, 'output', output, 'keep', keep,
    'options', options::pg_catalog.text
))).value::bigint
$$;

CREATE OR REPLACE FUNCTION madgpu.embed(
    model text, source text, output text, keep text DEFAULT NULL, options jsonb DEFAULT '{}'
) RETURNS bigint LANGUAGE sql AS $$
SELECT (madgpu._call('embed', pg_catalog.json_build_object(
    'model', model, 'source', source, 'output', output, 'keep', keep,
    'options', options::pg_catalog.text
))).value::bigint
$$;

CREATE OR REPLACE FUNCTION madgpu.evaluate(model text, source text, options jsonb DEFAULT '{}')
RETURNS TABLE (rows bigint, loss double precision, metrics jsonb) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('evaluate', pg_catalog.json_build_object(
        'model', model, 'source', source, 'options', options::pg_catalog.text
    ))
)) AS (
    rows bigint, loss double precision, metrics pg_catalog.jsonb
)
$$;

CREATE OR REPLACE FUNCTION madgpu.history(model text)
RETURNS TABLE (
    epoch integer, loss double precision, metrics jsonb, val_loss double precision,
    val_metrics jsonb, seconds double precision
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('history', pg_catalog.json_build_object(
        'model', model
    ))
)) AS (
    epoch integer, loss double precision, metrics pg_catalog.jsonb, val_loss double precision,
    val_metrics pg_catalog.jsonb, seconds double precision
)
$$;

CREATE OR REPLACE FUNCTION madgpu.trial_history(model text)
RETURNS TABLE (
    trial integer, epoch integer, loss double precision, metrics jsonb, val_loss double precision,
    val_metrics jsonb, seconds double precision
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('trial_history', pg_catalog.json_build_object('model', model))
)) AS (
    trial integer, epoch integer, loss double precision, metrics pg_catalog.jsonb,
    val_loss double precision, val_metrics pg_catalog.jsonb, seconds double precision
)
$$;

CREATE OR REPLACE FUNCTION madgpu.devices_used(model text)
RETURNS TABLE (
    segment_id integer, hostname text, device text, gpu_uuid text, gpu_name text, rows bigint,
    seconds double precision
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('devices_used', pg_catalog.json_build_object(
        'model', model
    ))
)) AS (
    segment_id integer, hostname pg_catalog.text, device pg_catalog.text, gpu_uuid pg_catalog.text,
    gpu_name pg_catalog.text, rows bigint, seconds double precision
)
$$;

CREATE OR REPLACE FUNCTION madgpu.trials(model text) RETURNS SETOF madgpu.trial LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_populate_recordset(NULL::madgpu.trial, (
    SELECT madgpu._rows('trials', pg_catalog.json_build_object(
        'model', model
    ))
))
$$;

-- Keras files and MADlib

CREATE OR REPLACE FUNCTION madgpu.export_model(model text) RETURNS bytea LANGUAGE sql AS $$
SELECT (madgpu._call('export_model', pg_catalog.json_build_object(
    'model', model
))).data
$$;

CREATE OR REPLACE FUNCTION madgpu.export_onnx(model text) RETURNS bytea LANGUAGE sql AS $$
SELECT (madgpu._call('export_onnx', pg_catalog.json_build_object(
    'model', model
))).data
$$;

CREATE OR REPLACE FUNCTION madgpu.export_onnx(model text, options jsonb)
RETURNS bytea LANGUAGE sql AS $$
SELECT (madgpu._call('export_onnx', pg_catalog.json_build_object(
    'model', model, 'options', options::pg_catalog.text
))).data
$$;

CREATE OR REPLACE FUNCTION madgpu.import_model(
    model text, keras_file bytea, features text, label text, classes text[] DEFAULT NULL,
    options jsonb DEFAULT '{}'
) RETURNS text LANGUAGE sql AS $$
SELECT (madgpu._call('import_model', pg_catalog.json_build_object(
    'model', model, 'features', features, 'label', label, 'classes', classes,
    'options', options::pg_catalog.text
), keras_file)).value
$$;

CREATE OR REPLACE FUNCTION madgpu.import_madlib_model(
    model text, madlib_model text, options jsonb DEFAULT '{}'
) RETURNS text LANGUAGE sql AS $$
SELECT (madgpu._call('import_madlib_model', pg_catalog.json_build_object(
    'model', model, 'madlib_model', madlib_model, 'options', options::pg_catalog.text
))).value
$$;
