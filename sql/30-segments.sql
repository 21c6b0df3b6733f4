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

-- An array's bytes as they are stored, which spares Python an object for each element. byteasend
-- returns a plain copy of any variable-length value.
CREATE OR REPLACE FUNCTION madgpu._bytes(real[]) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteasend';

CREATE OR REPLACE FUNCTION madgpu._bytes(double precision[]) RETURNS bytea
LANGUAGE internal IMMUTABLE STRICT AS 'byteasend';

-- A row's literal that reads back as the same values, whatever the process's own settings.
CREATE OR REPLACE FUNCTION madgpu._exact_literal(record) RETURNS cstring
LANGUAGE internal STABLE STRICT AS 'record_out'
SET extra_float_digits = 3 SET DateStyle = 'ISO' SET IntervalStyle = 'postgres';

CREATE OR REPLACE FUNCTION madgpu._exact_text(value anyelement) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$ BEGIN RETURN value::pg_catalog.text; END $$
SET extra_float_digits = 3 SET DateStyle = 'ISO' SET IntervalStyle = 'postgres';

-- The state stays NULL: rows go to the worker. The cost steers Greenplum to run it in parallel.
CREATE OR REPLACE FUNCTION madgpu._feed_row(
    state bigint, stream text, singles bytea, doubles bytea, texts text[]
) RETURNS bigint COST 10000 LANGUAGE plpython3u AS $$
@LOAD@
extension = GD["madgpu"]
extension.interruptible.value = False
extension.feeds[stream](singles, doubles, texts)
$$;

DO $$
BEGIN
    IF to_regproc('madgpu._feed') IS NULL THEN
        CREATE AGGREGATE madgpu._feed(text, bytea, bytea, text[]) (
            SFUNC = madgpu._feed_row, STYPE = bigint, COMBINEFUNC = int8pl
        );
    END IF;
END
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
