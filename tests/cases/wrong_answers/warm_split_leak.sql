-- Expected: validation accuracy stays near 0.5.
DROP SCHEMA IF EXISTS warm_split_leak CASCADE; CREATE SCHEMA warm_split_leak; SET search_path = warm_split_leak, public;
-- Labels are pure noise, so an honest validation accuracy is 0.5.
SELECT setseed(0.1);
CREATE TABLE t AS SELECT id, ARRAY(SELECT random()::real FROM generate_series(1, 30) WHERE id = id) AS x, random() < 0.5 AS y FROM generate_series(1, 400) id;
SELECT metrics, val_metrics FROM madgpu.fit('m', 't', 'y', epochs := 30, options := '{"seed":1,"validation_split":0.25}');
SELECT val_metrics AS same_rows FROM madgpu.fit('m', 't', 'y', epochs := 1, options := '{"warm_start":true,"validation_split":0.25}');
INSERT INTO t SELECT id, ARRAY(SELECT random()::real FROM generate_series(1, 30) WHERE id = id), random() < 0.5 FROM generate_series(401, 408) id;
SELECT val_metrics AS after_8_new_rows FROM madgpu.fit('m', 't', 'y', epochs := 1, options := '{"warm_start":true,"validation_split":0.25}');
