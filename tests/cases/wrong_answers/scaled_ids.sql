-- Expected: accuracy 1, as without the option: ids that feed an Embedding are not scaled.
DROP SCHEMA IF EXISTS scaled_ids CASCADE; CREATE SCHEMA scaled_ids; SET search_path = scaled_ids, public;
CREATE TABLE t AS SELECT id, id % 50 AS item, id % 2 = 0 AS y FROM generate_series(1, 3000) id;
SELECT metrics FROM madgpu.fit('m', 't', 'y', options := '{"seed":1,"scale":"standard"}', architecture :=
 '{"class_name":"Sequential","config":{"layers":[{"class_name":"Embedding","config":{"input_dim":50,"output_dim":4}},{"class_name":"Flatten","config":{}},{"class_name":"Dense","config":{"units":1,"activation":"sigmoid"}}]}}');
