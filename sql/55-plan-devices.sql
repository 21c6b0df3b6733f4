-- On Greenplum 6, ORCA crashes on WITH ORDINALITY after a function that has OUT parameters. The
-- other functions avoid ORCA with EXECUTE ON. plan_devices cannot, because it must be able to take
-- its cluster from a table. So on Greenplum 6 it returns a named type instead.
--
-- Versions before 0.3.0 had OUT parameters there too. A function's result type cannot change, so an
-- update sets the earlier function aside, and points what users built on it to the new one.
DO $outer$
DECLARE
    columns text := 'segment_id integer, hostname pg_catalog.text, local_rank integer,'
        ' segments_on_host integer, gpus_on_host integer, device pg_catalog.text,'
        ' gpu_index integer, gpu_uuid pg_catalog.text, gpu_name pg_catalog.text,'
        ' gpu_fraction double precision, cpu_threads integer, reason pg_catalog.text';
    result text := format('TABLE (%s)', columns);
    earlier oid := to_regproc('madgpu.plan_devices')::oid;
    -- The earlier function, and the materialized views that must be created again.
    replaced oid[];
    dependent record;
    -- The statements that rebuild the dependent objects, in three rounds.
    creating text[] := '{}';
    repointing text[] := '{}';
    finishing text[] := '{}';
    statement text;
BEGIN
    IF current_setting('server_version_num')::integer < 90500 THEN
        result := 'SETOF madgpu._planned_device';
        IF to_regtype('madgpu._planned_device') IS NULL THEN
            EXECUTE format('CREATE TYPE madgpu._planned_device AS (%s)', columns);
        END IF;
    END IF;

    IF (pg_get_function_result(earlier) LIKE 'TABLE%') <> (result LIKE 'TABLE%') THEN
        replaced := ARRAY[earlier];
        -- A materialized view is always newer than those that it reads.
        FOR dependent IN
            SELECT c.oid, c.*, r.oid AS rule, c.oid::regclass::text AS name
            FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class ORDER BY relkind <> 'm', c.oid
        LOOP
            CONTINUE WHEN NOT EXISTS (
                SELECT 1 FROM pg_depend WHERE classid = 'pg_rewrite'::regclass
                AND objid = dependent.rule AND refobjid = ANY (replaced)
            );
            IF dependent.relkind <> 'm' THEN
                repointing := repointing
                    || regexp_replace(pg_get_ruledef(dependent.rule), '^CREATE', 'CREATE OR REPLACE');
                CONTINUE;
            END IF;
            replaced := replaced || dependent.oid;
            creating := creating || ARRAY[
                format('ALTER TABLE %s RENAME TO madgpu_outdated_%s', dependent.name, dependent.oid),
                concat_ws(' ',
                    'CREATE MATERIALIZED VIEW', dependent.name,
                    'WITH (' || array_to_string(dependent.reloptions, ', ') || ')',
                    (
                        SELECT 'TABLESPACE ' || quote_ident(spcname) FROM pg_tablespace
                        WHERE oid = dependent.reltablespace
                    ),
                    'AS', rtrim(pg_get_viewdef(dependent.oid), ';'), 'WITH NO DATA',
                    pg_get_table_distributedby(dependent.oid)
                )
            ];
            finishing := finishing || ARRAY[
                'ALTER EXTENSION madgpu DROP MATERIALIZED VIEW ' || dependent.name,
                format(
                    'ALTER TABLE %s OWNER TO %I', dependent.name, pg_get_userbyid(dependent.relowner)
                ),
                format(
                    'COMMENT ON MATERIALIZED VIEW %s IS %L',
                    dependent.name, obj_description(dependent.oid, 'pg_class')
                ),
                CASE WHEN dependent.relispopulated
                    THEN 'REFRESH MATERIALIZED VIEW ' || dependent.name END
            ] || ARRAY(
                SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = dependent.oid
                UNION ALL
                SELECT format(
                    'GRANT %s %s ON %s TO %s %s', (acl).privilege_type, listed, dependent.name,
                    CASE (acl).grantee WHEN 0 THEN 'PUBLIC'
                        ELSE quote_ident(pg_get_userbyid((acl).grantee)) END,
                    CASE WHEN (acl).is_grantable THEN 'WITH GRANT OPTION' END
                ) FROM (
                    SELECT aclexplode(dependent.relacl), NULL
                    UNION ALL SELECT aclexplode(attacl), format('(%I)', attname) FROM pg_attribute
                    WHERE attrelid = dependent.oid
                ) AS granted(acl, listed)
            );
        END LOOP;
        ALTER FUNCTION madgpu.plan_devices(jsonb, jsonb) RENAME TO plan_devices_outdated;
    END IF;

    EXECUTE format($function$
        CREATE OR REPLACE FUNCTION madgpu.plan_devices(cluster jsonb, options jsonb DEFAULT '{}')
        RETURNS %s LANGUAGE sql AS $$
        SELECT * FROM pg_catalog.json_to_recordset(
            madgpu._pure_rows('plan_devices', pg_catalog.json_build_object(
                'cluster', cluster::pg_catalog.text, 'options', options::pg_catalog.text
            ))
        ) AS (%s)
        $$
    $function$, result, columns);

    FOREACH statement IN ARRAY creating || repointing LOOP
        EXECUTE statement;
    END LOOP;
    SELECT 'DROP MATERIALIZED VIEW ' || string_agg(oid::regclass::text, ', ') INTO statement
    FROM pg_class WHERE oid = ANY (replaced);
    FOREACH statement IN ARRAY statement || finishing LOOP
        CONTINUE WHEN statement IS NULL;
        EXECUTE statement;
    END LOOP;
END
$outer$;
