-- Python decides and PL/pgSQL runs the statements: see madgpu/db/runtime/call.py.
--
-- Every function runs with its caller's rights and search path. So these functions qualify every
-- function and type with its schema, and use no operators.

CREATE OR REPLACE FUNCTION madgpu._load() RETURNS void LANGUAGE plpython3u AS $$
@LOAD@
import os, sys

version = sys.modules["madgpu"].__version__
if version.split(".")[:2] != "@VERSION@".split(".")[:2]:
    del GD["madgpu"]
    plpy.error(
        "the extension is version @VERSION@, but host %s has the package %s; run madgpu install on "
        "every host, reconnect, and run ALTER EXTENSION madgpu UPDATE"
        % (os.uname().nodename, version)
    )
GD["madgpu"].interruptible.value = False
$$;

CREATE OR REPLACE FUNCTION madgpu._begin(name text, arguments json, data bytea)
RETURNS integer LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
return GD["madgpu"].begin(name, arguments, data)
$$;

CREATE OR REPLACE FUNCTION madgpu._step(
    number integer, result text, blobs bytea[],
    OUT query text, OUT guarded text, OUT write text, OUT notice text, OUT warning text,
    OUT debug text, OUT new_snapshot text, OUT texts text[], OUT data bytea
) LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
return GD["madgpu"].step(number, result, blobs)
$$;

CREATE OR REPLACE FUNCTION madgpu._fail(number integer, error text[], rolled_back boolean)
RETURNS void LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
GD["madgpu"].fail(number, error, rolled_back)
$$;

-- Holds back cancels until the next _step or _end. Call it as the last statement of a block that
-- catches errors: see hold_interrupts in madgpu/db/runtime/process.py.
CREATE OR REPLACE FUNCTION madgpu._hold_cancels() RETURNS void LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
GD["madgpu"].hold_cancels(True)
$$;

CREATE OR REPLACE FUNCTION madgpu._end(
    number integer,
    OUT value text, OUT data bytea, OUT code text, OUT message text, OUT detail text, OUT hint text
) LANGUAGE plpython3u AS $$
GD["madgpu"].interruptible.value = False
return GD["madgpu"].end(number)
$$;

CREATE OR REPLACE FUNCTION madgpu._write(statement text, texts text[], data bytea)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    touched bigint;
BEGIN
    EXECUTE statement USING texts[1], texts[2], texts[3], data;
    GET DIAGNOSTICS touched = ROW_COUNT;
    RETURN touched;
END
$$;

-- This function is STABLE, so all its queries see one snapshot. It returns true when it wants to be
-- called again with a new snapshot.
CREATE OR REPLACE FUNCTION madgpu._run(number integer)
RETURNS boolean STABLE LANGUAGE plpgsql AS $$
DECLARE
    step pg_catalog.record;
    result pg_catalog.text;
    blobs pg_catalog.bytea[];
    detail pg_catalog.text;
    hint pg_catalog.text;
BEGIN
    LOOP
        step := madgpu._step(number, result, blobs);
        result := NULL;
        blobs := NULL;
        IF step.query IS NOT NULL THEN
            EXECUTE step.query INTO result, blobs
            USING step.texts[1], step.texts[2], step.texts[3], step.data;
        ELSIF step.guarded IS NOT NULL THEN
            BEGIN
                EXECUTE step.guarded INTO result, blobs
                USING step.texts[1], step.texts[2], step.texts[3], step.data;
                PERFORM madgpu._hold_cancels();
            EXCEPTION WHEN OTHERS THEN
                GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
                PERFORM madgpu._fail(number, ARRAY[SQLSTATE, SQLERRM, detail, hint], false);
            END;
        ELSIF step.write IS NOT NULL THEN
            result := madgpu._write(step.write, step.texts, step.data);
        ELSIF step.notice IS NOT NULL THEN
            RAISE NOTICE USING MESSAGE = step.notice, COLUMN = COALESCE(step.texts[1], '');
        ELSIF step.warning IS NOT NULL THEN
            RAISE WARNING USING MESSAGE = step.warning;
        ELSIF step.debug IS NOT NULL THEN
            RAISE DEBUG USING MESSAGE = step.debug;
        ELSE
            RETURN step.new_snapshot IS NOT NULL;
        END IF;
    END LOOP;
END
$$;

-- Gives a call's result, or raises its error.
CREATE OR REPLACE FUNCTION madgpu._finish(number integer, OUT value text, OUT data bytea)
LANGUAGE plpgsql AS $$
DECLARE
    outcome pg_catalog.record;
BEGIN
    outcome := madgpu._end(number);
    IF outcome.code IS NULL THEN
        value := outcome.value;
        data := outcome.data;
    ELSIF outcome.detail IS NOT NULL AND outcome.hint IS NOT NULL THEN
        RAISE USING ERRCODE = outcome.code, MESSAGE = outcome.message, DETAIL = outcome.detail,
            HINT = outcome.hint;
    ELSIF outcome.detail IS NOT NULL THEN
        RAISE USING ERRCODE = outcome.code, MESSAGE = outcome.message, DETAIL = outcome.detail;
    ELSIF outcome.hint IS NOT NULL THEN
        RAISE USING ERRCODE = outcome.code, MESSAGE = outcome.message, HINT = outcome.hint;
    ELSE
        RAISE USING ERRCODE = outcome.code, MESSAGE = outcome.message;
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION madgpu._call(
    name text, arguments json, file bytea DEFAULT NULL, OUT value text, OUT data bytea
) LANGUAGE plpgsql AS $$
DECLARE
    number integer;
    outcome pg_catalog.record;
    detail pg_catalog.text;
    hint pg_catalog.text;
BEGIN
    PERFORM madgpu._load();
    number := madgpu._begin(name, arguments, file);
    -- After an error the call is resumed, so that it can stop its workers. That clean-up may fail
    -- too, so it is tried several times.
    FOR attempt IN 1..10 LOOP
        BEGIN
            WHILE madgpu._run(number) LOOP END LOOP;
            PERFORM madgpu._hold_cancels();
            EXIT;
        EXCEPTION WHEN OTHERS OR query_canceled THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
            PERFORM madgpu._fail(number, ARRAY[SQLSTATE, SQLERRM, detail, hint], true);
        END;
    END LOOP;
    outcome := madgpu._finish(number);
    value := outcome.value;
    data := outcome.data;
END
$$;

-- The driver for a function that runs no query. It catches no errors, because on Greenplum that
-- involves the segments, which the calling query may be using.
CREATE OR REPLACE FUNCTION madgpu._pure_rows(name text, arguments json)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    number integer;
BEGIN
    PERFORM madgpu._load();
    number := madgpu._begin(name, arguments, NULL);
    PERFORM madgpu._run(number);
    RETURN (madgpu._finish(number)).value::pg_catalog.json;
END
$$;

CREATE OR REPLACE FUNCTION madgpu._rows(name text, arguments json DEFAULT '{}')
RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (madgpu._call(name, arguments)).value::pg_catalog.json;
END
$$;
