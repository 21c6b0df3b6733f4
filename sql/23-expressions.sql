-- Predictions as expressions: see "Scoring by expression" in docs/architecture.md.
--
-- Each function here either fixes its search path, or qualifies every name and operator. None of
-- them catches errors, because on Greenplum that involves the segments, which the calling query may
-- be using.

-- The text of these functions depends on the server. Greenplum 6 is based on PostgreSQL 9.4.
DO $outer$
DECLARE
    is_old boolean := current_setting('server_version_num')::integer < 90500;
    -- Cloudberry's single-node mode counts as PostgreSQL, here as in madgpu/db/runtime/process.py.
    is_greenplum boolean := to_regclass('madgpu._routes') IS NOT NULL;
    -- This expression is true in a segment's process, and false on the coordinator.
    on_segment text := CASE WHEN is_greenplum
        THEN $$pg_catalog.texteq(pg_catalog.current_setting('gp_role'), 'execute')$$
        ELSE 'false' END;
    -- The functions turn ORCA off, because it may be in the middle of planning the calling query.
    settings text := CASE WHEN is_greenplum THEN 'SET optimizer = off' END;
BEGIN
    -- Checks that a table is a plain model table. Reading any other table could run its author's
    -- code with the reader's rights. That includes the expressions of indexes, constraints and
    -- statistics, which the planner evaluates.
    EXECUTE replace(format($function$
        CREATE OR REPLACE FUNCTION madgpu._is_model(id oid)
        RETURNS boolean STABLE STRICT LANGUAGE plpgsql %s AS $$
        BEGIN
            RETURN EXISTS (
                SELECT 1 FROM pg_catalog.pg_class c
                WHERE c.oid == id AND relkind == 'r' AND relchecks == 0 AND %s
                AND NOT EXISTS (
                    SELECT 1 FROM pg_catalog.pg_index
                    WHERE indrelid == id AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
                )
                AND 5 == (
                    SELECT pg_catalog.count(*) FROM pg_catalog.pg_attribute WHERE attrelid == id
                    AND atttypid == CASE
                        WHEN attname == 'madgpu_format' THEN 'pg_catalog.int4'
                        WHEN attname == 'piece' THEN 'pg_catalog.int4'
                        WHEN attname == 'revision' THEN 'pg_catalog.text'
                        WHEN attname == 'info' THEN 'pg_catalog.json'
                        WHEN attname == 'data' THEN 'pg_catalog.bytea'::pg_catalog.regtype END
                )
            );
        END
        $$
    $function$, settings, CASE WHEN is_old THEN $$NOT (relstorage == 'x')$$ ELSE $$
        NOT relrowsecurity AND NOT relispartition
        AND NOT EXISTS (SELECT 1 FROM pg_catalog.pg_statistic_ext WHERE stxrelid == id)
        AND NOT EXISTS (SELECT 1 FROM pg_catalog.pg_attrdef WHERE adrelid == id)
    $$ END), '==', 'OPERATOR(pg_catalog.=)');

    -- Locks and returns the named table, if it is a model that this process can read. The function
    -- is volatile so that, after waiting for the lock, it sees whether another transaction has
    -- replaced the table.
    EXECUTE format($function$
        CREATE OR REPLACE FUNCTION madgpu._hold_model(model text)
        RETURNS regclass STRICT LANGUAGE plpgsql AS $$
        DECLARE
            id pg_catalog.regclass := pg_catalog.to_regclass(%1$s);
        BEGIN
            IF %2$s THEN
                PERFORM 1 FROM pg_catalog.gp_distribution_policy
                WHERE pg_catalog.oideq(localoid, id) AND pg_catalog.chareq(policytype, 'r');
                id := CASE WHEN FOUND THEN id END;
            ELSIF id IS NOT NULL THEN
                EXECUTE pg_catalog.format('LOCK TABLE ONLY %%s IN ACCESS SHARE MODE', id);
                id := pg_catalog.to_regclass(%1$s);
            END IF;
            RETURN CASE WHEN madgpu._is_model(id) THEN id END;
        END
        $$
    $function$, CASE WHEN is_old THEN 'pg_catalog.textout(model)' ELSE 'model' END, on_segment);

    -- Returns "oid/version" for the model that the statement's snapshot sees. The version changes
    -- whenever the model's description is written, even by a manual UPDATE. PostgreSQL uses the
    -- row's xmin and ctid, which are cheap to read. They differ between segments, so Greenplum
    -- hashes the description instead.
    EXECUTE format($function$
        CREATE OR REPLACE FUNCTION madgpu._version(id regclass)
        RETURNS text STABLE STRICT LANGUAGE plpgsql %s AS $$
        DECLARE
            version pg_catalog.text;
        BEGIN
            EXECUTE pg_catalog.format(
                'SELECT ARRAY(SELECT pg_catalog.concat(madgpu_format, revision, %s)'
                ' FROM ONLY %%s WHERE pg_catalog.int4eq(piece, 0))::pg_catalog.text', id
            ) INTO version;
            RETURN CASE WHEN pg_catalog.textne(version, '{}')
                THEN pg_catalog.concat(id::pg_catalog.oid, '/', pg_catalog.md5(version)) END;
        END
        $$
    $function$, settings, CASE WHEN is_greenplum
        THEN 'pg_catalog.md5(info::pg_catalog.text)' ELSE 'xmin, ctid' END);

    -- Finishes a call that one of the PL/Python functions below left unfinished because it needs a
    -- query.
    EXECUTE format($function$
        CREATE OR REPLACE FUNCTION madgpu._complete(number integer)
        RETURNS text STABLE STRICT LANGUAGE plpgsql %s
        SET extra_float_digits = 3 SET array_nulls = on SET bytea_output = hex AS $$
        BEGIN
            PERFORM madgpu._load();
            PERFORM madgpu._pin_path(true);
            PERFORM madgpu._run(number);
            PERFORM madgpu._pin_path(false);
            RETURN (madgpu._finish(number)).value;
        END
        $$
    $function$, COALESCE(settings, 'SET search_path = pg_catalog, pg_temp'));
END
$outer$;

-- Greenplum uses this in place of SET search_path: see override_search_path in
-- madgpu/db/runtime/process.py.
CREATE OR REPLACE FUNCTION madgpu._pin_path(pin boolean) RETURNS void LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
GD["madgpu"].pin_path(pin)
$$;

CREATE OR REPLACE FUNCTION madgpu._unfinished() RETURNS integer LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
return GD["madgpu"].unfinished()
$$;

-- A cache that lasts for one statement. It stores `answer` under `subject` if an answer is given,
-- and returns what is stored there.
CREATE OR REPLACE FUNCTION madgpu._memo(subject text, trigger_depth integer, answer text)
RETURNS text LANGUAGE plpython3u AS $$
@LOAD@
extension = GD["madgpu"]
extension.interruptible.value = False
return extension.memos.exchange(subject, trigger_depth, answer)
$$;

CREATE OR REPLACE FUNCTION madgpu._provide(model text, ticket text, schemas name[])
RETURNS text LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
return GD["madgpu"].provide(model, ticket, schemas)
$$;

-- Returns a ticket, which is a text that names the version of the model that this statement uses.
-- It also makes sure that the hosts have that version. Greenplum evaluates this function on the
-- coordinator if the model's name is a constant.
CREATE OR REPLACE FUNCTION madgpu._ticket(model text)
RETURNS text STABLE STRICT LANGUAGE plpgsql AS $$
DECLARE
    subject pg_catalog.text := pg_catalog.textcat('model ', model);
    ticket pg_catalog.text := madgpu._memo(subject, pg_catalog.pg_trigger_depth(), NULL);
BEGIN
    IF ticket IS NOT NULL THEN
        RETURN ticket;
    END IF;
    ticket := madgpu._version(madgpu._hold_model(model));
    IF ticket IS NULL THEN
        ticket := madgpu._version(madgpu._hold_model(madgpu._name_in_restore(model)));
    END IF;
    IF ticket IS NULL AND pg_catalog.int4eq(pg_catalog.pg_trigger_depth(), 0)
        AND madgpu._table_in_restore() IS NOT NULL
    THEN
        -- While a restore loads a table, only a constraint can be calling. These rows passed that
        -- constraint before they were dumped.
        RETURN NULL;
    ELSIF ticket IS NULL AND madgpu._makes_empty_view(false) THEN
        -- This ticket names no table. If a row is scored with it after all, _score raises the
        -- error.
        RETURN pg_catalog.textcat('0/', model);
    END IF;
    ticket := COALESCE(
        madgpu._provide(model, ticket, pg_catalog.current_schemas(true)),
        madgpu._complete(madgpu._unfinished())
    );
    RETURN madgpu._memo(subject, pg_catalog.pg_trigger_depth(), ticket);
END
$$;

-- Returns "oid/hash" for the columns of a row type, "record" for a subquery's row, and an empty
-- text for any other type.
CREATE OR REPLACE FUNCTION madgpu._row_type(id oid) RETURNS text STABLE STRICT LANGUAGE plpgsql AS $$
DECLARE
    subject pg_catalog.text := pg_catalog.textcat('type ', id::pg_catalog.text);
    signature pg_catalog.text := madgpu._memo(subject, pg_catalog.pg_trigger_depth(), NULL);
BEGIN
    IF signature IS NOT NULL THEN
        RETURN signature;
    ELSIF pg_catalog.oideq(id, 'pg_catalog.record'::pg_catalog.regtype) THEN
        RETURN madgpu._memo(subject, pg_catalog.pg_trigger_depth(), 'record');
    END IF;
    SELECT pg_catalog.concat_ws('/', pg_catalog.max(attrelid), pg_catalog.md5(
        pg_catalog.string_agg(pg_catalog.concat_ws(' ', attname, atttypid, attcollation), ',')
    )) INTO signature FROM pg_catalog.pg_attribute
    WHERE attnum OPERATOR(pg_catalog.>) 0 AND attrelid OPERATOR(pg_catalog.=) (
        SELECT typrelid FROM pg_catalog.pg_type t WHERE t.oid OPERATOR(pg_catalog.=) id
    );
    RETURN madgpu._memo(subject, pg_catalog.pg_trigger_depth(), signature);
END
$$;

-- Like to_json, but numbers keep all their digits and bytes are hexadecimal, whatever the settings.
CREATE OR REPLACE FUNCTION madgpu._as_json(anyelement) RETURNS json
LANGUAGE internal STABLE STRICT AS 'to_json' SET extra_float_digits = 3 SET bytea_output = hex;

CREATE OR REPLACE FUNCTION madgpu._score_now(
    ticket text, row_type text, input text, wanted text, class_name text, label text
) RETURNS text LANGUAGE plpython3u AS $$
@LOAD@
extension = GD["madgpu"]
extension.interruptible.value = False
return extension.score(ticket, row_type, input, wanted, class_name, label)
$$;

CREATE OR REPLACE FUNCTION madgpu._score(
    ticket text, row_type text, input text, wanted text, class text, label text
) RETURNS text STABLE COST 5000 LANGUAGE plpgsql AS $$
DECLARE
    model pg_catalog.oid := pg_catalog.split_part(ticket, '/', 1)::pg_catalog.oid;
BEGIN
    IF ticket IS NULL THEN
        RETURN NULL;
    ELSIF pg_catalog.oideq(model, 0) THEN
        -- The planner calls this too, if the input is a constant.
        IF madgpu._makes_empty_view(true) THEN
            RETURN NULL;
        END IF;
        RAISE undefined_table USING MESSAGE = pg_catalog.format(
            'madgpu: model %s does not exist, or is empty; see madgpu.models',
            pg_catalog.substr(ticket, 3)
        );
    ELSIF pg_catalog.has_table_privilege(model, 'SELECT') IS NOT TRUE THEN
        RAISE insufficient_privilege USING MESSAGE = pg_catalog.format(
            'madgpu: permission denied for model %s; ask its owner for SELECT on it',
            model::pg_catalog.regclass
        );
    END IF;
    RETURN COALESCE(
        madgpu._score_now(ticket, row_type, input, wanted, class, label),
        madgpu._complete(madgpu._unfinished())
    );
END
$$;

-- The public functions. Each has a variant for a row, for json, for jsonb and for text.
--
-- They must stay single expressions that the planner inlines, or Greenplum would evaluate _ticket
-- on the segments. The COLLATE clause makes ORCA leave the query to the other planner, because ORCA
-- ignores COST and would gather narrow rows on the coordinator to score them. The caller's time
-- zone is appended to the row's type, because a segment's own time zone may differ.
DO $outer$
DECLARE
    wanted record;
    input record;
BEGIN
    FOR wanted IN SELECT * FROM (VALUES
        ('class', 'pg_catalog.text', '', 'NULL'),
        ('probability', 'pg_catalog.float8', 'class text,', 'class'),
        ('value', 'pg_catalog.float8', '', 'NULL'),
        ('vector', 'pg_catalog.float4[]', '', 'NULL')
    ) AS t(name, result, more, class) LOOP
        FOR input IN SELECT * FROM (VALUES
            ('anyelement', 'madgpu._row_type(pg_catalog.pg_typeof(input))', 'madgpu._as_json(input)'),
            ('json', $$''$$, 'input'),
            ('jsonb', $$''$$, 'input'),
            -- This variant takes JSON that has no cast, or a pretrained model's plain text.
            ('text', $$'text'$$, 'input')
        ) AS t(type, row_type, as_json) LOOP
            EXECUTE format($function$
                CREATE OR REPLACE FUNCTION madgpu.predict_%1$s(
                    model text, input %2$s, %3$s label text DEFAULT NULL
                ) RETURNS %4$s STABLE LANGUAGE sql AS $$
                SELECT madgpu._score(
                    madgpu._ticket(model),
                    pg_catalog.textcat(
                        %5$s, pg_catalog.textcat(' ', pg_catalog.current_setting('TimeZone'))
                    ),
                    %6$s::pg_catalog.text, %1$L COLLATE pg_catalog."C", %7$s, label
                )::%4$s
                $$
            $function$, wanted.name, input.type, wanted.more, wanted.result, input.row_type,
                input.as_json, wanted.class);
        END LOOP;
    END LOOP;
END
$outer$;

CREATE OR REPLACE FUNCTION madgpu.embed_text(model text, text text, prompt text DEFAULT 'query')
RETURNS real[] STABLE LANGUAGE sql AS $$
SELECT madgpu._score(
    madgpu._ticket($1), 'text', $2, 'embedding' COLLATE pg_catalog."C", $3, NULL
)::pg_catalog.float4[]
$$;

-- Returns what predict would store for a few rows. Each row is a JSON object, and `types` gives the
-- types of its columns.
CREATE OR REPLACE FUNCTION madgpu._predict_rows(
    model text, types json, rows text[], keep text DEFAULT NULL
) RETURNS json LANGUAGE sql AS $$
SELECT madgpu._rows('_predict_rows', pg_catalog.json_build_object(
    'model', $1, 'types', $2, 'rows', $3, 'keep', $4
))
$$;
