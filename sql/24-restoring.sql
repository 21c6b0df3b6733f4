-- These functions let a dump be restored even if its constraints or views score rows: see
-- "Restoring a dump" in docs/architecture.md.
--
-- The functions run with their caller's search path. In their bodies, == and ~~~ stand for
-- pg_catalog's operators = and ~. Backslashes appear only inside dollar quotes, whose meaning does
-- not depend on any setting.
DO $outer$
DECLARE
    is_greenplum boolean := to_regclass('madgpu._routes') IS NOT NULL;
    definition text;
BEGIN
    FOREACH definition IN ARRAY ARRAY[

    -- Returns the table that a restore is loading, or NULL if the client's query is anything else.
    -- A restore is recognized because pg_dump turns check_function_bodies off, and writes a COPY
    -- that names the table's schema.
    $function$
    CREATE OR REPLACE FUNCTION madgpu._table_in_restore()
    RETURNS regclass STABLE LANGUAGE plpgsql AS $$
    BEGIN
        IF pg_catalog.current_setting('check_function_bodies')::pg_catalog.bool THEN
            RETURN NULL;
        END IF;
        RETURN pg_catalog.substring(
            pg_catalog.current_query(), $re$^\s*COPY ((?:"[^"]*"|[^" ])+) [(].*[)] FROM stdin;?\s*\Z$re$
        )::pg_catalog.regclass;
    END
    $$
    $function$,

    -- A restore has no schema on its search path. While it loads a table or refreshes a
    -- materialized view, this function returns the qualified name that an unqualified name stands
    -- for. At any other time it returns NULL. It is volatile so that it sees what a refresh has
    -- done so far.
    format($function$
    CREATE OR REPLACE FUNCTION madgpu._name_in_restore(name text)
    RETURNS text STRICT LANGUAGE plpgsql %s AS $$
    DECLARE
        filled pg_catalog.regclass := madgpu._table_in_restore();
        own_schema pg_catalog.oid;
        schema pg_catalog.record;
        qualified pg_catalog.text;
        chosen pg_catalog.text;
        candidates pg_catalog.int4 := 0;
        is_likely pg_catalog.bool := false;
    BEGIN
        IF NOT name ~~~ $re$^\s*("([^"]|"")+"|[^".]+)\s*\Z$re$ OR EXISTS (
            SELECT 1 FROM pg_catalog.unnest(pg_catalog.current_schemas(false)) AS t(on_path)
            WHERE NOT on_path ~~~ '^pg_'
        ) THEN
            RETURN NULL;
        END IF;
        -- A refresh fills a table that is named after its view, and that no other session sees.
        IF filled IS NULL THEN
            SELECT v.oid INTO filled FROM pg_catalog.pg_class v JOIN pg_catalog.pg_class t
            ON t.relname == pg_catalog.concat('pg_temp_', v.oid)::pg_catalog.name
            WHERE v.relkind == 'm';
        END IF;
        SELECT relnamespace INTO own_schema FROM pg_catalog.pg_class c
        WHERE c.oid == filled::pg_catalog.oid;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
        FOR schema IN
            SELECT nspname, place FROM (
                SELECT nspname, CASE WHEN n.oid == own_schema THEN 1
                    WHEN nspname == CURRENT_USER THEN 2 WHEN nspname == 'public' THEN 3 END AS place
                FROM pg_catalog.pg_namespace n
                WHERE NOT nspname ~~~ '^pg_' AND pg_catalog.has_schema_privilege(n.oid, 'USAGE')
            ) AS usable ORDER BY place
        LOOP
            qualified := pg_catalog.concat(pg_catalog.quote_ident(schema.nspname), '.', name);
            IF pg_catalog.has_table_privilege(pg_catalog.to_regclass(%s), 'SELECT') THEN
                candidates := pg_catalog.int4pl(candidates, 1);
                chosen := COALESCE(chosen, qualified);
                is_likely := is_likely OR schema.place IS NOT NULL;
            END IF;
        END LOOP;
        IF pg_catalog.int4lt(candidates, 2) THEN
            RETURN chosen;
        ELSIF NOT is_likely THEN
            RAISE ambiguous_alias USING MESSAGE = pg_catalog.format(
                'madgpu: %%s names %%s, which several schemas have; put the right one on the '
                'search path, and refresh or load it again', filled, name
            );
        END IF;
        RAISE WARNING USING MESSAGE = pg_catalog.format(
            '%%s names %%s, which several schemas have, and %%s is used; if another is meant, put '
            'its schema on the search path, and refresh or load it again', filled, name, chosen
        );
        RETURN chosen;
    END
    $$
    $function$, CASE WHEN is_greenplum THEN 'SET optimizer = off' END,
        CASE WHEN current_setting('server_version_num')::integer < 90500
        THEN 'pg_catalog.textout(qualified)' ELSE 'qualified' END),

    -- Returns whether the client's query creates a materialized view WITH NO DATA and, if
    -- `only_that`, does nothing else. Greenplum plans the query of such a view, and a restore
    -- creates the view before it loads the model's rows.
    format($function$
    CREATE OR REPLACE FUNCTION madgpu._makes_empty_view(only_that boolean)
    RETURNS boolean STABLE LANGUAGE plpgsql AS $$
    DECLARE
        query pg_catalog.text := pg_catalog.lower(pg_catalog.current_query());
    BEGIN
        IF NOT (%L AND query ~~~ $re$\mcreate\s+materialized\s+view\M.*\mwith\s+no\s+data\M$re$) THEN
            RETURN false;
        END IF;
        query := pg_catalog.regexp_replace(query, $re$'[^']*'|"[^"]*"|--[^\n]*$re$, '', 'g');
        RETURN NOT only_that OR query ~~~ $re$^\s*create\s+materialized[^;]*with\s+no\s+data[^;]*;?\s*\Z$re$;
    END
    $$
    $function$, is_greenplum),

    -- A parallel restore loads the largest tables first, and adds a table's constraint once that
    -- table's own rows are there. A parent's or a domain's constraint could then check other tables'
    -- rows before the model is loaded. So this trigger holds such a constraint back, for as long as a
    -- model is empty and the restore's other connections are at work. It runs for every role, so it
    -- calls nothing in madgpu's schema.
    $function$
    CREATE OR REPLACE FUNCTION madgpu._await_models()
    RETURNS event_trigger LANGUAGE plpgsql AS $$
    DECLARE
        adding CONSTANT pg_catalog.text :=
            $re$^\s*ALTER (TABLE|DOMAIN) ((?:"[^"]*"|[^"\s])+)\s+ADD CONSTRAINT .* CHECK $re$;
        target pg_catalog.text[];
    BEGIN
        IF pg_catalog.current_setting('check_function_bodies')::pg_catalog.bool THEN
            RETURN;
        END IF;
        target := pg_catalog.regexp_match(pg_catalog.current_query(), adding);
        IF target IS NULL OR target[1] == 'TABLE' AND NOT EXISTS (
            SELECT 1 FROM pg_catalog.pg_inherits
            WHERE inhparent == pg_catalog.to_regclass(target[2])::pg_catalog.oid
        ) THEN
            RETURN;
        END IF;
        LOOP
            PERFORM pg_catalog.pg_stat_clear_snapshot();
            -- A connection that has changed its state within the last two seconds may be between
            -- two of its tasks.
            EXIT WHEN NOT EXISTS (
                SELECT 1 FROM pg_catalog.pg_stat_activity
                WHERE datname == pg_catalog.current_database()
                AND application_name == pg_catalog.current_setting('application_name')
                AND NOT pid == pg_catalog.pg_backend_pid() AND (
                    state == 'active' AND NOT query ~~~ adding OR pg_catalog.interval_lt(
                        pg_catalog.timestamptz_mi(pg_catalog.clock_timestamp(), state_change), '2 s'
                    )
                )
            );
            -- A model that is being loaded is locked, so this waits until it is complete.
            EXIT WHEN NOT EXISTS (
                SELECT 1 FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_class c ON c.oid == attrelid
                WHERE CASE WHEN attname == 'madgpu_format' AND relkind == 'r'
                    THEN pg_catalog.pg_relation_size(c.oid) == 0 END
            );
            PERFORM pg_catalog.pg_sleep(0.05);
        END LOOP;
    END
    $$
    $function$,

    -- pg_dump adds a NOT VALID constraint after the rows. It adds any other constraint before them,
    -- when the model's table may still be empty. So this trigger marks each constraint that scores
    -- rows as NOT VALID, once its table's rows have passed it. The trigger runs for every role, so
    -- it calls nothing in madgpu's schema.
    format($function$
    CREATE OR REPLACE FUNCTION madgpu._defer_constraints()
    RETURNS event_trigger LANGUAGE plpgsql AS $$
    DECLARE
        stack pg_catalog.text;
        item pg_catalog.record;
        functions pg_catalog.oid[];
        called pg_catalog.oid[];
        scoring pg_catalog.oid[] := '{}';
        alters_domain pg_catalog.bool := TG_TAG == 'ALTER DOMAIN';
        own_xid pg_catalog.int8;
        locked pg_catalog.oid[];
        changed pg_catalog.oid;
        root pg_catalog.oid;
        parent pg_catalog.oid;
        lineage pg_catalog.oid[];
        heir pg_catalog.regclass;
    BEGIN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        IF %s OR stack ~~~ '_defer_constraints.*_defer_constraints' THEN
            RETURN;
        END IF;
        FOR item IN
            SELECT refobjid, pg_catalog.array_agg(objid) AS constraints
            FROM pg_catalog.pg_depend JOIN pg_catalog.pg_constraint c ON c.oid == objid
            WHERE refclassid == 'pg_catalog.pg_proc'::pg_catalog.regclass::pg_catalog.oid
            AND classid == 'pg_catalog.pg_constraint'::pg_catalog.regclass::pg_catalog.oid
            AND contype == 'c' AND convalidated AND %s GROUP BY 1
        LOOP
            -- Follow the constraint's function and every function that it may call. Most function
            -- bodies are stored as text, so they are searched for names.
            functions := '{}';
            called := ARRAY[item.refobjid];
            WHILE called[1] IS NOT NULL LOOP
                functions := pg_catalog.array_cat(functions, called);
                IF EXISTS (
                    SELECT 1 FROM pg_catalog.pg_proc p
                    JOIN pg_catalog.pg_namespace n ON n.oid == pronamespace
                    WHERE p.oid == ANY (called) AND nspname == 'madgpu'
                    AND proname ~~~ '^(predict_|embed_text$)'
                ) THEN
                    scoring := pg_catalog.array_cat(scoring, item.constraints);
                    EXIT;
                END IF;
                called := ARRAY(
                    SELECT q.oid FROM pg_catalog.pg_proc q
                    JOIN pg_catalog.pg_namespace n ON n.oid == pronamespace
                    WHERE NOT nspname == 'pg_catalog' AND q.proname::pg_catalog.text == ANY (ARRAY(
                        SELECT (pg_catalog.regexp_matches(
                            pg_catalog.concat(prosrc, ' ', pg_catalog.lower(prosrc)),
                            $re$(\w+)"?\s*\($re$, 'g'
                        ))[1] FROM pg_catalog.pg_proc p WHERE p.oid == ANY (called)
                    ))
                    UNION SELECT refobjid FROM pg_catalog.pg_depend WHERE objid == ANY (called)
                    AND classid == 'pg_catalog.pg_proc'::pg_catalog.regclass::pg_catalog.oid
                    AND refclassid == classid
                    EXCEPT SELECT pg_catalog.unnest(functions)
                );
            END LOOP;
        END LOOP;

        IF scoring[1] IS NOT NULL THEN
            own_xid := pg_catalog.int8mod(pg_catalog.txid_current(), 4294967296);
            locked := ARRAY(
                SELECT relation FROM pg_catalog.pg_locks WHERE pid == pg_catalog.pg_backend_pid()
                AND mode == ANY ('{AccessExclusiveLock, ShareUpdateExclusiveLock}'::pg_catalog.text[])
            );
        END IF;
        FOREACH changed IN ARRAY scoring LOOP
            root := changed;
            -- An inherited constraint can be changed only where it was first declared.
            lineage := '{}';
            LOOP
                SELECT p.oid INTO parent FROM pg_catalog.pg_constraint c
                JOIN pg_catalog.pg_inherits ON inhrelid == c.conrelid
                JOIN pg_catalog.pg_constraint p ON p.conrelid == inhparent AND p.conname == c.conname
                WHERE c.oid == root;
                EXIT WHEN NOT FOUND;
                lineage := pg_catalog.array_prepend(root, lineage);
                root := parent;
            END LOOP;
            SELECT conname, CASE WHEN t.oid IS NULL THEN 'DOMAIN' ELSE 'TABLE' END AS kind,
                COALESCE(
                    t.oid::pg_catalog.regclass::pg_catalog.text,
                    d.oid::pg_catalog.regtype::pg_catalog.text
                ) AS target,
                pg_catalog.regexp_replace(pg_catalog.pg_get_constraintdef(c.oid), ' NOT VALID$', '')
                    AS definition,
                pg_catalog.obj_description(c.oid, 'pg_constraint') AS comment
            INTO item FROM pg_catalog.pg_constraint c
            LEFT JOIN pg_catalog.pg_class t ON t.oid == conrelid AND NOT relkind == 'f'
            LEFT JOIN pg_catalog.pg_type d ON d.oid == contypid
            WHERE c.oid == root AND pg_catalog.pg_has_role(COALESCE(relowner, typowner), 'USAGE')
            AND NOT pg_catalog.pg_is_other_temp_schema(connamespace)
            -- Reading a definition again can run its author's code. So another role's constraint
            -- is left alone, unless this transaction has just written it or updates madgpu.
            AND (
                pg_catalog.pg_get_userbyid(COALESCE(relowner, typowner)) == CURRENT_USER
                OR stack ~~~ 'ALTER TABLE madgpu[.]host_settings'
                OR EXISTS (
                    SELECT 1 FROM pg_catalog.pg_constraint written WHERE written.oid == changed
                    AND pg_catalog.int8ge(written.xmin::pg_catalog.text::pg_catalog.int8, own_xid)
                    AND (written.conrelid == ANY (locked) OR d.oid IS NOT NULL AND alters_domain)
                )
            );
            CONTINUE WHEN NOT FOUND;
            EXECUTE pg_catalog.format(
                'ALTER %%s %%s DROP CONSTRAINT %%I', item.kind, item.target, item.conname
            );
            -- A child table that also declared the constraint itself still has it.
            FOREACH parent IN ARRAY lineage LOOP
                SELECT conrelid INTO heir FROM pg_catalog.pg_constraint c WHERE c.oid == parent;
                CONTINUE WHEN NOT FOUND;
                -- Greenplum's segments may have dropped it already.
                EXECUTE pg_catalog.format(
                    'ALTER TABLE %%s DROP CONSTRAINT IF EXISTS %%I', heir, item.conname
                );
            END LOOP;
            EXECUTE pg_catalog.format(
                'ALTER %%s %%s ADD CONSTRAINT %%I %%s NOT VALID',
                item.kind, item.target, item.conname, item.definition
            );
            IF item.comment IS NOT NULL THEN
                EXECUTE pg_catalog.format(
                    'COMMENT ON CONSTRAINT %%I ON %%s %%s IS %%L', item.conname,
                    NULLIF(item.kind, 'TABLE'), item.target, item.comment
                );
            END IF;
            RAISE NOTICE USING MESSAGE = pg_catalog.format(
                'constraint %%I of %%s uses a model, so it is marked NOT VALID: it checks every new '
                'row, but not the rows of a restored dump', item.conname, item.target
            );
        END LOOP;
    END
    $$
    $function$, CASE WHEN is_greenplum
        THEN $$pg_catalog.current_setting('gp_role') == 'execute'$$ ELSE 'false' END,
        -- Greenplum 6 dumps only the constraints of a partitioned table's root.
        CASE WHEN to_regclass('pg_catalog.pg_partition_rule') IS NULL THEN 'true' ELSE
        'NOT EXISTS (SELECT 1 FROM pg_catalog.pg_partition_rule WHERE parchildrelid == conrelid)' END)

    ] LOOP
        EXECUTE replace(
            replace(definition, '==', 'OPERATOR(pg_catalog.=)'), '~~~', 'OPERATOR(pg_catalog.~)'
        );
    END LOOP;

    -- Before PostgreSQL 12, a parallel restore starts to load every table before it adds a constraint.
    IF current_setting('server_version_num')::integer >= 120000
        AND NOT EXISTS (SELECT 1 FROM pg_event_trigger WHERE evtname = 'madgpu_restores')
    THEN
        CREATE EVENT TRIGGER madgpu_restores ON ddl_command_start
        WHEN TAG IN ('ALTER TABLE', 'ALTER DOMAIN') EXECUTE PROCEDURE madgpu._await_models();
    END IF;

    IF NOT EXISTS (SELECT 1 FROM pg_event_trigger WHERE evtname = 'madgpu_constraints') THEN
        CREATE EVENT TRIGGER madgpu_constraints ON ddl_command_end
        WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE DOMAIN', 'ALTER DOMAIN', 'CREATE SCHEMA')
        EXECUTE PROCEDURE madgpu._defer_constraints();
        -- This statement changes nothing. It fires the trigger, which marks the existing
        -- constraints.
        ALTER TABLE madgpu.host_settings ALTER settings SET NOT NULL;
    END IF;
END
$outer$;
