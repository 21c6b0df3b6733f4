-- Users' own functions, which run in workers: see docs/functions.md.

-- The type of such a function's first argument. No value has this type, so the server cannot run
-- the function's body itself.
DO $$
BEGIN
    IF to_regtype('madgpu.batches') IS NULL THEN
        CREATE DOMAIN madgpu.batches AS bytea NOT NULL
        CONSTRAINT "only madgpu.apply runs this function" CHECK (false);
    END IF;
END
$$;

-- An outer join or an empty subquery still makes a NULL of that type. The server does not call a
-- strict function with a NULL, so this trigger makes each such function strict.
CREATE OR REPLACE FUNCTION madgpu._keep_functions_strict() RETURNS event_trigger
LANGUAGE plpgsql AS $$
DECLARE
    signature pg_catalog.text;
BEGIN
    FOR signature IN
        SELECT p.oid::pg_catalog.regprocedure FROM pg_catalog.pg_proc p
        JOIN pg_catalog.pg_type t ON t.oid OPERATOR(pg_catalog.=) p.proargtypes[0]
        JOIN pg_catalog.pg_namespace n ON n.oid OPERATOR(pg_catalog.=) t.typnamespace
        JOIN pg_catalog.pg_language l ON l.oid OPERATOR(pg_catalog.=) p.prolang
        WHERE t.typname OPERATOR(pg_catalog.=) 'batches' AND n.nspname OPERATOR(pg_catalog.=) 'madgpu'
        AND l.lanname OPERATOR(pg_catalog.=) 'plpython3u' AND NOT p.proisstrict
        AND pg_catalog.pg_has_role(p.proowner, 'USAGE')
    LOOP
        EXECUTE pg_catalog.format('ALTER FUNCTION %s STRICT', signature);
    END LOOP;
END
$$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT 1 FROM pg_event_trigger WHERE evtname = 'madgpu_functions') THEN
        CREATE EVENT TRIGGER madgpu_functions ON ddl_command_end
        WHEN TAG IN ('CREATE FUNCTION', 'ALTER FUNCTION')
        EXECUTE PROCEDURE madgpu._keep_functions_strict();
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION madgpu.apply(
    function text, source text, output text, arguments jsonb DEFAULT '{}',
    group_by text DEFAULT NULL, options jsonb DEFAULT '{}'
) RETURNS bigint LANGUAGE sql AS $$
SELECT (madgpu._call('apply', pg_catalog.json_build_object(
    'function', function, 'source', source, 'output', output,
    'arguments', arguments::pg_catalog.text, 'group_by', group_by,
    'options', options::pg_catalog.text
))).value::bigint
$$;

-- Gives a worker a function's code. It runs on the worker's segment, and returns NULL.
CREATE OR REPLACE FUNCTION madgpu._define_function(secret text, worker integer, id oid)
RETURNS bytea STRICT LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
GD["madgpu"].define_function(secret, worker, int(id))
$$;
