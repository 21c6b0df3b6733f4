-- Expected: right predictions and probabilities within 0 to 1, or a refusal.
DROP SCHEMA IF EXISTS logits_mismatch CASCADE; CREATE SCHEMA logits_mismatch; SET search_path = logits_mismatch, public;
CREATE TABLE t AS SELECT id, sin(id) AS x, sin(id) > 0 AS y, CASE WHEN sin(id) > .5 THEN 'hi' WHEN sin(id) < -.5 THEN 'lo' ELSE 'mid' END AS z FROM generate_series(1, 600) id;
-- A sigmoid output, and a loss that says from_logits.
SELECT loss, metrics FROM madgpu.fit('m', 't', 'y', 'x', compile_params := $$optimizer=Adam(0.02), loss=BinaryCrossentropy(from_logits=True)$$, epochs := 5, options := '{"seed":1}', architecture :=
 '{"class_name":"Sequential","config":{"layers":[{"class_name":"Dense","config":{"units":16,"activation":"relu"}},{"class_name":"Dense","config":{"units":1,"activation":"sigmoid"}}]}}');
SELECT madgpu.predict('m', 't', 'p'); SELECT y, prediction, min(probabilities[2]), max(probabilities[2]), count(*) FROM p GROUP BY 1, 2;
-- No activation, and a loss that expects probabilities.
SELECT loss, metrics FROM madgpu.fit('m2', 't', 'y', 'x', compile_params := $$optimizer=Adam(0.02), loss='binary_crossentropy'$$, epochs := 5, options := '{"seed":1}', architecture :=
 '{"class_name":"Sequential","config":{"layers":[{"class_name":"Dense","config":{"units":16,"activation":"relu"}},{"class_name":"Dense","config":{"units":1}}]}}');
SELECT madgpu.predict('m2', 't', 'p2'); SELECT min(probabilities[2]), max(probabilities[2]), max(confidence) FROM p2;
