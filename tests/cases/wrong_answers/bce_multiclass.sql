-- Expected: accuracy, and above all categorical_accuracy, near the true 0.119.
DROP SCHEMA IF EXISTS bce_multiclass CASCADE; CREATE SCHEMA bce_multiclass; SET search_path = bce_multiclass, public;
-- Ten classes that x says nothing about.
CREATE TABLE t AS SELECT id, sin(id) AS x, 'c' || abs(hashint4(id)) % 10 AS y FROM generate_series(1, 1000) id;
SELECT metrics FROM madgpu.fit('m', 't', 'y', compile_params := $$loss='binary_crossentropy', metrics=['accuracy','categorical_accuracy']$$, epochs := 3, options := '{"seed":1}');
SELECT metrics AS evaluate FROM madgpu.evaluate('m', 't');
SELECT madgpu.predict('m', 't', 'p'); SELECT avg((prediction = y)::int) AS true_accuracy FROM p;
