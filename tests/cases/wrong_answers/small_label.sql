-- Expected: r2 above 0.99, as for the same label times 10,000.
DROP SCHEMA IF EXISTS small_label CASCADE; CREATE SCHEMA small_label; SET search_path = small_label, public;
CREATE TABLE t AS SELECT id, sin(id) AS x, 1e-4 * sin(id) AS y FROM generate_series(1, 800) id;
SELECT metrics FROM madgpu.fit('m', 't', 'y', compile_params := 'metrics=["r2"]', epochs := 5, options := '{"seed":1}');
