-- What runs on the segments, or on PostgreSQL in the caller's own process.

CREATE OR REPLACE FUNCTION madgpu._segment(request text, payload bytea)
RETURNS bytea LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].segment(request, payload)
$$;

-- Weights cross hosts as parcels. Their list is an array, because PL/Python would go on with a
-- set-returning function's old rows after a cancel.
CREATE OR REPLACE FUNCTION madgpu._fill_outbox(request text) RETURNS json LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].fill_outbox(request)
$$;

CREATE OR REPLACE FUNCTION madgpu._take_parcel(secret text, parcel json)
RETURNS bytea STRICT LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].take_parcel(secret, parcel)
$$;

CREATE OR REPLACE FUNCTION madgpu._deliver_parcel(secret text, data bytea)
RETURNS boolean STRICT COST 10000 LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
GD["madgpu"].deliver_parcel(secret, data)
$$;

-- A value's bytes as they are stored, after some others. byteacat takes any variable-length value.
CREATE OR REPLACE FUNCTION madgpu._append(bytea, real[]) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteacat';

CREATE OR REPLACE FUNCTION madgpu._append(bytea, double precision[]) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteacat';

CREATE OR REPLACE FUNCTION madgpu._append(bytea, text) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteacat';

-- A row's literal that reads back as the same values, whatever the process's own settings.
CREATE OR REPLACE FUNCTION madgpu._exact_literal(record) RETURNS cstring
LANGUAGE internal STABLE STRICT AS 'record_out'
SET extra_float_digits = 3 SET DateStyle = 'ISO' SET IntervalStyle = 'postgres';

-- Reads such a literal back as a row of the second argument's type, with its arrays' NULLs.
CREATE OR REPLACE FUNCTION madgpu._exact_row(literal text, INOUT result anyelement)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    EXECUTE pg_catalog.format('SELECT (%L::%s).*', literal, pg_catalog.pg_typeof(result))
    INTO result;
END
$$ SET array_nulls = on;

-- A value's text, which is the same in every process. After a RESET, Greenplum's segments can even
-- have another time zone than the coordinator, and than each other.
CREATE OR REPLACE FUNCTION madgpu._exact_text(value anyelement) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$ BEGIN RETURN value::pg_catalog.text; END $$
SET extra_float_digits = 3 SET DateStyle = 'ISO' SET IntervalStyle = 'postgres'
SET TimeZone = 'UTC' SET bytea_output = hex;

-- Gives the worker some rows: see madgpu/protocol/row_buffer.py. The result starts the next batch.
CREATE OR REPLACE FUNCTION madgpu._feed_batch(stream text, batch bytea)
RETURNS bytea STRICT LANGUAGE plpython3u AS $$
@LOAD@
extension = GD["madgpu"]
extension.interruptible.value = False
return extension.feeds[stream].feed(batch)
$$;

-- The state is a batch. It is copied for each row, so it stays small. The cost steers Greenplum to
-- run this in parallel.
CREATE OR REPLACE FUNCTION madgpu._add_to_batch(batch bytea, stream text, fields bytea)
RETURNS bytea COST 10000 LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN pg_catalog.int4lt(pg_catalog.octet_length(batch), 4096)
        AND pg_catalog.int4lt(pg_catalog.octet_length(fields), 2048)
        THEN pg_catalog.byteacat(batch, fields)
        ELSE madgpu._feed_batch(stream, COALESCE(pg_catalog.byteacat(batch, fields), fields)) END;
END
$$;

-- Its result is each segment's last batch, which the workers have yet to be given.
DO $$
BEGIN
    IF to_regproc('madgpu._feed') IS NULL THEN
        CREATE AGGREGATE madgpu._feed(text, bytea) (
            SFUNC = madgpu._add_to_batch, STYPE = bytea, COMBINEFUNC = pg_catalog.byteacat
        );
    END IF;
END
$$;

-- For PostgreSQL. Being STABLE, it reads under its caller's snapshot. It gives the query's error.
CREATE OR REPLACE FUNCTION madgpu._feed_from(stream text, query text)
RETURNS text[] STABLE LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].feed_from(stream, query)
$$;

CREATE OR REPLACE FUNCTION madgpu._destination(split text) RETURNS integer LANGUAGE plpython3u AS $$
@LOAD@
extension = GD["madgpu"]
extension.interruptible.value = False
return next(extension.destinations[split]) + 1
$$;

CREATE OR REPLACE FUNCTION madgpu._predictions(secret text, worker integer, keeps boolean)
RETURNS text[] LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].predictions(secret, worker, keeps)
$$;

CREATE OR REPLACE FUNCTION madgpu._unpack(data bytea, shape integer[], constant double precision)
RETURNS SETOF real[] LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].unpack(data, shape, constant)
$$;

CREATE OR REPLACE FUNCTION madgpu._unpack_classes(data bytea, shape integer[], classes text[])
RETURNS SETOF text LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].unpack_classes(data, shape, classes)
$$;
