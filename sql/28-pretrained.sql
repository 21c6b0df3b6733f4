-- The client's import_pretrained calls these, in one transaction: see madgpu/db/api/pretrained.py.

CREATE OR REPLACE FUNCTION madgpu._begin_import(model text, size bigint, replace boolean)
RETURNS json LANGUAGE sql AS $$
SELECT madgpu._rows('_begin_import', pg_catalog.json_build_object(
    'model', $1, 'size', $2, 'replace', $3
))
$$;

CREATE OR REPLACE FUNCTION madgpu._end_import(
    model text, description text, revision text, pieces integer, checksum bigint
) RETURNS text LANGUAGE sql AS $$
SELECT (madgpu._call('_end_import', pg_catalog.json_build_object(
    'model', $1, 'description', $2, 'revision', $3, 'pieces', $4, 'checksum', $5
))).value
$$;
