\echo Use "CREATE EXTENSION madgpu" or "ALTER EXTENSION madgpu UPDATE" to run this file. \quit

-- `madgpu install` joins the numbered files into one script, which both installs the extension and
-- updates any earlier version. It runs on PostgreSQL 9.4 (Greenplum 6) and later.

DO $$
DECLARE
    name text;
    relations oid[] := ARRAY(
        SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = 'madgpu'
    );
BEGIN
    PERFORM set_config('madgpu.earlier_relations', COALESCE(relations, '{}')::text, true);
    IF to_regclass('madgpu.host_settings') IS NULL THEN
        CREATE SCHEMA madgpu;
        PERFORM set_config('madgpu.earlier_functions', '{}', true);
        RETURN;
    END IF;
    PERFORM set_config('madgpu.earlier_functions', array_agg(p.oid)::text, true)
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname = 'madgpu';

    -- An update cannot add columns to a function's result. So the functions behind the views are
    -- renamed here, and 60-access.sql drops them once the views use the new ones.
    FOR name IN
        SELECT proname FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
        WHERE nspname = 'madgpu' AND proname IN ('_gpus', '_hosts', '_jobs', '_models', '_usage')
    LOOP
        EXECUTE format('ALTER FUNCTION madgpu.%I() RENAME TO %I', name, name || '_outdated');
    END LOOP;
END
$$;

-- An update from version 0.1.0 drops the functions that are no longer used.
DO $$
BEGIN
    IF to_regproc('madgpu._resume') IS NOT NULL THEN
        DROP FUNCTION madgpu._resume();
        DROP AGGREGATE madgpu._feed(text, bytea, double precision[], text[]);
        DROP FUNCTION madgpu._feed_row(bigint, text, bytea, double precision[], text[]);
        DROP FUNCTION madgpu._bytes(real[]);
        DROP FUNCTION madgpu._deal(text);
        DROP FUNCTION madgpu._predictions(text, integer, boolean);
    END IF;
END
$$;

-- An update from version 0.2.0 does the same.
DO $$
BEGIN
    IF to_regprocedure('madgpu._enqueue(oid, text, text, integer, integer)') IS NOT NULL THEN
        ALTER FUNCTION madgpu._enqueue(oid, text, text, integer, integer)
        RENAME TO _enqueue_outdated;
        DROP FUNCTION madgpu._take_parcel(text, json);
        DROP FUNCTION madgpu._deliver_parcel(text, bytea);
        DROP FUNCTION madgpu._predictions(text, integer, boolean);
    END IF;
END
$$;
