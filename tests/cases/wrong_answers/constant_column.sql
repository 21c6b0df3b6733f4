-- Expected: a column that was constant in training does not move predictions; mae stays near 0.11.
DROP SCHEMA IF EXISTS constant_column CASCADE; CREATE SCHEMA constant_column; SET search_path = constant_column, public;
-- budget is 250000 in every training row, and 1% higher when scoring. y = 10 * x.
CREATE TABLE t AS SELECT id, sin(id) AS x, 250000::float8 AS budget, 10 * sin(id) AS y FROM generate_series(1, 800) id;
CREATE TABLE later AS SELECT id, x, 252500::float8 AS budget, y FROM t;
SELECT metrics FROM madgpu.fit('m', 't', 'y', epochs := 5, options := '{"seed":1}');
SELECT metrics AS same_budget FROM madgpu.evaluate('m', 't');
SELECT metrics AS budget_plus_1_percent FROM madgpu.evaluate('m', 'later');
SELECT madgpu.predict('m', 'later', 'p');
SELECT min(y), max(y), min(prediction), max(prediction) FROM p;
