-- Expected: evaluate's r2 equals the one computed in SQL, 0.476.
DROP SCHEMA IF EXISTS r2_offset CASCADE; CREATE SCHEMA r2_offset; SET search_path = r2_offset, public;
-- Air pressure in pascals: a large mean and a small spread, with noise that x cannot explain.
CREATE TABLE t AS SELECT id, sin(id) AS x, 101325 + 20 * sin(id) + 20 * cos(id * 7.3) AS y FROM generate_series(1, 2000) id;
SELECT metrics FROM madgpu.fit('m', 't', 'y', compile_params := 'metrics=["r2","mae"]', epochs := 3, options := '{"seed":1}');
SELECT metrics AS evaluate FROM madgpu.evaluate('m', 't');
SELECT madgpu.predict('m', 't', 'p');
SELECT 1 - avg((prediction - y) ^ 2) / var_pop(y) AS true_r2 FROM p;
