-- Expected: the model learns, or a notice about the column.
DROP SCHEMA IF EXISTS outlier CASCADE; CREATE SCHEMA outlier; SET search_path = outlier, public;
CREATE TABLE t AS SELECT id, CASE WHEN id = 1 THEN 999999 ELSE sin(id) END AS x, sin(id) > 0 AS y FROM generate_series(1, 600) id;
SELECT metrics FROM madgpu.fit('m', 't', 'y', options := '{"seed":1}');
CREATE VIEW clean AS SELECT * FROM t WHERE id > 1;
SELECT metrics AS control FROM madgpu.fit('m2', 'clean', 'y', options := '{"seed":1}');
