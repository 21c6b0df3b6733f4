DO $$
DECLARE
    settings text := 'CREATE TABLE madgpu.host_settings'
        ' (hostname text PRIMARY KEY, settings jsonb NOT NULL)';
    has_segments boolean := to_regclass('pg_catalog.gp_segment_configuration') IS NOT NULL;
BEGIN
    IF to_regclass('madgpu.host_settings') IS NOT NULL THEN
        RETURN;
    END IF;
    IF has_segments THEN
        -- Cloudberry's single-node mode has none.
        has_segments := EXISTS (SELECT 1 FROM gp_segment_configuration WHERE content >= 0);
    END IF;
    IF has_segments THEN
        -- The table is replicated, so that each segment can read its host's settings for itself.
        EXECUTE settings || ' WITH (appendonly = false) DISTRIBUTED REPLICATED';

        -- For each segment, some key in this table hashes to it. That key is used to send a row or
        -- a request to the segment.
        EXECUTE 'CREATE TABLE madgpu._routes (key integer PRIMARY KEY)'
            ' WITH (appendonly = false) DISTRIBUTED BY (key)';
        INSERT INTO madgpu._routes SELECT generate_series(1, 32768);
        ANALYZE madgpu._routes;
    ELSE
        EXECUTE settings;
    END IF;
    PERFORM pg_extension_config_dump('madgpu.host_settings', '');
END
$$;

-- configure_host and configure_role rewrite these, so that each returns its table's latest rows:
-- see madgpu/db/runtime/configuration.py. The rows are JSON in hexadecimal.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['_latest_host_settings', '_latest_role_settings'] LOOP
        CONTINUE WHEN EXISTS (
            SELECT 1 FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
            WHERE nspname = 'madgpu' AND proname = name
        );
        EXECUTE format(
            'CREATE FUNCTION madgpu.%I() RETURNS text LANGUAGE plpgsql AS %L',
            name, format('BEGIN RETURN %L; END', encode('{}', 'hex'))
        );
    END LOOP;
END
$$;
