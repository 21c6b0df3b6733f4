-- These functions run on the segments. On PostgreSQL they run in the caller's own process.

CREATE OR REPLACE FUNCTION madgpu._segment(request text, payload bytea)
RETURNS bytea LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].segment(request, payload)
$$;

-- Lists each segment's own request, on Greenplum's coordinator: see request_files.py.
CREATE OR REPLACE FUNCTION madgpu._own_requests(secret text) RETURNS json LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].own_requests(secret)
$$;

-- Weights travel between hosts in packets. This function lists them in an array, not as a set of
-- rows, because after a cancel PL/Python would resume a set-returning function with its old rows.
CREATE OR REPLACE FUNCTION madgpu._fill_outbox(request text) RETURNS json LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].fill_outbox(request)
$$;

CREATE OR REPLACE FUNCTION madgpu._take_packet(secret text, packet json)
RETURNS bytea STRICT LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].take_packet(secret, packet)
$$;

CREATE OR REPLACE FUNCTION madgpu._deliver_packet(secret text, data bytea)
RETURNS boolean STRICT COST 10000 LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
GD["madgpu"].deliver_packet(secret, data)
$$;

-- Appends a value's bytes, as they are stored, to a bytea. byteacat accepts any variable-length
-- value.
CREATE OR REPLACE FUNCTION madgpu._append(bytea, real[]) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteacat';

CREATE OR REPLACE FUNCTION madgpu._append(bytea, double precision[]) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteacat';

CREATE OR REPLACE FUNCTION madgpu._append(bytea, text) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteacat';

-- Prints a row as a literal that reads back as the same values, whatever the process's settings.
CREATE OR REPLACE FUNCTION madgpu._exact_literal(record) RETURNS cstring
LANGUAGE internal STABLE STRICT AS 'record_out'
SET extra_float_digits = 3 SET DateStyle = 'ISO' SET IntervalStyle = 'postgres';

-- Reads such a literal back as a row of the second argument's type, keeping the NULLs in arrays.
CREATE OR REPLACE FUNCTION madgpu._exact_row(literal text, INOUT result anyelement)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    EXECUTE pg_catalog.format('SELECT (%L::%s).*', literal, pg_catalog.pg_typeof(result))
    INTO result;
END
$$ SET array_nulls = on;

-- Prints a value as text, in the same way in every process. After a RESET, Greenplum's segments can
-- even have time zones that differ from the coordinator's and from each other's.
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

-- The aggregate's state is a batch of rows. It is copied for each row, so it is kept small. The
-- high cost makes Greenplum run this function on the segments, in parallel.
CREATE OR REPLACE FUNCTION madgpu._add_to_batch(batch bytea, stream text, fields bytea)
RETURNS bytea COST 10000 LANGUAGE plpgsql AS $$
BEGIN
    RETURN CASE WHEN pg_catalog.int4lt(pg_catalog.octet_length(batch), 4096)
        AND pg_catalog.int4lt(pg_catalog.octet_length(fields), 2048)
        THEN pg_catalog.byteacat(batch, fields)
        ELSE madgpu._feed_batch(stream, COALESCE(pg_catalog.byteacat(batch, fields), fields)) END;
END
$$;

-- The aggregate returns each segment's last batch, which has not yet been given to the workers.
DO $$
BEGIN
    IF to_regproc('madgpu._feed') IS NULL THEN
        CREATE AGGREGATE madgpu._feed(text, bytea) (
            SFUNC = madgpu._add_to_batch, STYPE = bytea, COMBINEFUNC = pg_catalog.byteacat
        );
    END IF;
END
$$;

-- Feeds a query's rows to the workers on PostgreSQL. It is STABLE, so it reads under its caller's
-- snapshot. If the query fails, it returns the error instead of raising it.
CREATE OR REPLACE FUNCTION madgpu._feed_from(stream text, query text)
RETURNS text[] STABLE LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].feed_from(stream, query)
$$;

-- The hash that chooses the worker for a row of a view. SQL cannot call hashvarlena by itself.
-- It is VOLATILE, or the planner would keep the rows of a view that reads no table in one place.
CREATE OR REPLACE FUNCTION madgpu._hash(bytea) RETURNS integer
LANGUAGE internal VOLATILE STRICT AS 'hashvarlena';

-- Chooses the workers in turn, where a hash would not spread the rows as they must be.
CREATE OR REPLACE FUNCTION madgpu._destination(split text) RETURNS integer LANGUAGE plpython3u AS $$
@LOAD@
extension = GD["madgpu"]
extension.interruptible.value = False
return next(extension.destinations[split]) + 1
$$;

CREATE OR REPLACE FUNCTION madgpu._fetch_rows(secret text, worker integer)
RETURNS text[] LANGUAGE plpython3u AS $$
@LOAD@
GD["madgpu"].interruptible.value = False
return GD["madgpu"].fetch_rows(secret, worker)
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
