-- Expected: a notice or an error when no row has a known category.
DROP SCHEMA IF EXISTS category_drift CASCADE; CREATE SCHEMA category_drift; SET search_path = category_drift, public;
-- Training has the flag as text; the scoring table has it as a boolean, as a CSV load would type it.
CREATE TABLE t AS SELECT id, CASE WHEN id % 2 = 0 THEN 'True' ELSE 'False' END AS member, id % 2 = 0 AS y FROM generate_series(1, 400) id;
CREATE TABLE later AS SELECT id, member::boolean AS member, y FROM t;
SELECT metrics FROM madgpu.fit('m', 't', 'y', epochs := 3, options := '{"seed":1}');
SELECT madgpu.predict('m', 'later', 'p');
SELECT avg((prediction = y)::int) AS accuracy, count(DISTINCT confidence) AS distinct_answers FROM p;
SELECT metrics FROM madgpu.evaluate('m', 'later');
