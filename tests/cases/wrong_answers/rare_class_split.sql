-- Expected: a positive row in validation, or NULL metrics or a notice.
DROP SCHEMA IF EXISTS rare_class_split CASCADE; CREATE SCHEMA rare_class_split; SET search_path = rare_class_split, public;
CREATE TABLE t AS SELECT id, sin(id) + (id % 100 = 0)::int * 5 AS x, id % 100 = 0 AS y FROM generate_series(1, 500) id;
SELECT val_metrics FROM madgpu.fit('m', 't', 'y', compile_params := $$metrics=['auc','recall','true_positives','false_negatives']$$, epochs := 1, options := '{"seed":1,"validation_split":0.1,"class_weight":"balanced"}');
SELECT val_metrics FROM madgpu.fit('m2', 't', 'y', compile_params := $$metrics=['auc','recall','true_positives','false_negatives']$$, epochs := 1, options := '{"seed":2,"validation_split":0.1,"class_weight":"balanced"}');
