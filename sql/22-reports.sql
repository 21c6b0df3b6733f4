-- Reports on a model. These functions are wrappers like those in 20-functions.sql.

CREATE OR REPLACE FUNCTION madgpu.features(model text)
RETURNS TABLE (
    feature text, type text, encoding text, detail text
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('features', pg_catalog.json_build_object(
        'model', model
    ))
)) AS (
    feature pg_catalog.text, type pg_catalog.text, encoding pg_catalog.text, detail pg_catalog.text
)
$$;

CREATE OR REPLACE FUNCTION madgpu.confusion_matrix(
    model text, source text, options jsonb DEFAULT '{}'
)
RETURNS TABLE (
    actual text, predicted text, rows bigint
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('confusion_matrix', pg_catalog.json_build_object(
        'model', model, 'source', source, 'options', options::pg_catalog.text
    ))
)) AS (
    actual pg_catalog.text, predicted pg_catalog.text, rows bigint
)
$$;

CREATE OR REPLACE FUNCTION madgpu.class_report(
    model text, source text, options jsonb DEFAULT '{}'
)
RETURNS TABLE (
    class text, rows bigint, "precision" double precision, recall double precision,
    f1 double precision, auc double precision
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('class_report', pg_catalog.json_build_object(
        'model', model, 'source', source, 'options', options::pg_catalog.text
    ))
)) AS (
    class pg_catalog.text, rows bigint, "precision" double precision, recall double precision,
    f1 double precision, auc double precision
)
$$;

CREATE OR REPLACE FUNCTION madgpu.thresholds(model text, source text, options jsonb DEFAULT '{}')
RETURNS TABLE (
    threshold double precision, "precision" double precision, recall double precision,
    false_positive_rate double precision, flagged bigint
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('thresholds', pg_catalog.json_build_object(
        'model', model, 'source', source, 'options', options::pg_catalog.text
    ))
)) AS (
    threshold double precision, "precision" double precision, recall double precision,
    false_positive_rate double precision, flagged bigint
)
$$;

CREATE OR REPLACE FUNCTION madgpu.feature_importance(
    model text, source text, options jsonb DEFAULT '{}'
)
RETURNS TABLE (
    feature text, importance double precision, deviation double precision
) LANGUAGE sql AS $$
SELECT * FROM pg_catalog.json_to_recordset((
    SELECT madgpu._rows('feature_importance', pg_catalog.json_build_object(
        'model', model, 'source', source, 'options', options::pg_catalog.text
    ))
)) AS (
    feature pg_catalog.text, importance double precision, deviation double precision
)
$$;
