-- Reservations of GPUs for programs outside the database.

CREATE OR REPLACE FUNCTION madgpu.reserve(options jsonb DEFAULT '{}')
RETURNS TABLE (
    hostname text, gpu_index integer, gpu_uuid text, gpu_fraction double precision
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('reserve', pg_catalog.json_build_object(
        'options', options::pg_catalog.text
    ))
)) AS (
    hostname pg_catalog.text, gpu_index integer, gpu_uuid pg_catalog.text,
    gpu_fraction double precision
)
$$;

-- The client's form of reserve, which needs the same privilege. On Greenplum any open transaction
-- holds back VACUUM, so with past_commit the reservation goes on without one. held_for is the
-- backend whose calls the client would wait for before it ends the reservation.
CREATE OR REPLACE FUNCTION madgpu._reserve(options jsonb, past_commit boolean, held_for integer)
RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN madgpu._rows('reserve', pg_catalog.json_build_object(
        'options', options::pg_catalog.text, 'past_commit', past_commit, 'held_for', held_for
    ));
END
$$;

-- Raises an error if this connection has lost one of its reservations.
CREATE OR REPLACE FUNCTION madgpu._confirm_reservations() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM madgpu._call('_confirm_reservations', '{}');
END
$$;

CREATE OR REPLACE FUNCTION madgpu._release_reservations() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM madgpu._call('_release_reservations', '{}');
END
$$;
