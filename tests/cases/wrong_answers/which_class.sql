-- Expected: a notice that names the class that recall describes, and the option "positive" to choose it.
DROP SCHEMA IF EXISTS which_class CASCADE; CREATE SCHEMA which_class; SET search_path = which_class, public;
CREATE TABLE t AS SELECT id, sin(id) AS x, CASE WHEN abs(hashint4(id)) % 8 = 0 THEN 'churned' ELSE 'stayed' END AS y FROM generate_series(1, 1000) id;
SELECT metrics FROM madgpu.fit('m', 't', 'y', compile_params := $$metrics=['recall']$$, epochs := 5, options := '{"seed":1}');
SELECT madgpu.predict('m', 't', 'p');
SELECT y, avg((prediction = y)::int) AS recall FROM p GROUP BY y;
