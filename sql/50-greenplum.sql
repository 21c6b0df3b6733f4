-- On Greenplum, the wrappers that return sets become STABLE. The planner then inlines a wrapper, so
-- that its subquery runs before any part of the calling query is dispatched. Only then can the
-- driver query the segments. EXECUTE ON stops ORCA from planning that query, because ORCA would
-- plan it differently.
DO $$
DECLARE
    wrapper regprocedure;
    place text := CASE WHEN current_setting('server_version_num')::integer < 120000
        THEN 'MASTER' ELSE 'COORDINATOR' END;
BEGIN
    FOR wrapper IN
        SELECT p.oid FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
        JOIN pg_language l ON l.oid = prolang
        WHERE nspname = 'madgpu' AND proretset AND lanname = 'sql'
            -- plan_devices runs no query, so it may run anywhere, with arguments from any table.
            AND proname <> 'plan_devices'
            AND to_regclass('madgpu._routes') IS NOT NULL
    LOOP
        EXECUTE format('ALTER FUNCTION %s STABLE EXECUTE ON %s', wrapper, place);
    END LOOP;
END
$$;
