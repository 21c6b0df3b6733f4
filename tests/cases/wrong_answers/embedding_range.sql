-- Expected: an error that names the column and the id, or NULL for that row.
DROP SCHEMA IF EXISTS embedding_range CASCADE; CREATE SCHEMA embedding_range; SET search_path = embedding_range, public;
CREATE TABLE t AS SELECT id, id % 10 AS item, id % 10 > 4 AS y FROM generate_series(1, 400) id;
CREATE TABLE later AS SELECT id, item FROM (VALUES (1, 0), (2, 9), (3, 10), (4, 5000), (5, -1)) v(id, item);
CREATE TABLE arch AS SELECT '{"class_name":"Sequential","config":{"layers":[{"class_name":"Embedding","config":{"input_dim":10,"output_dim":4}},{"class_name":"Flatten","config":{}},{"class_name":"Dense","config":{"units":1,"activation":"sigmoid"}}]}}'::json AS j;
SELECT metrics FROM madgpu.fit('m', 't', 'y', architecture := (SELECT j FROM arch), compile_params := 'optimizer=Adam(0.05)', epochs := 3, options := '{"seed":1}');
SELECT madgpu.predict('m', 'later', 'p', 'item');
