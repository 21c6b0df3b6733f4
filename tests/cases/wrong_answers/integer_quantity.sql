-- Expected: a notice that an integer price looks like a quantity.
DROP SCHEMA IF EXISTS integer_quantity CASCADE; CREATE SCHEMA integer_quantity; SET search_path = integer_quantity, public;
CREATE TABLE t AS SELECT id, sin(id) AS x, (200000 + 90000 * sin(id))::int AS price FROM generate_series(1, 600) id;
SELECT metrics, val_metrics FROM madgpu.fit('m', 't', 'price', epochs := 2, options := '{"seed":1,"validation_split":0.2}');
SELECT task, cardinality(classes) AS classes FROM madgpu.models WHERE model::text IN ('m', 'integer_quantity.m');
