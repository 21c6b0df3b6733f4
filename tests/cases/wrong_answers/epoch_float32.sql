-- Expected: the control's accuracy, 0.99, or a notice.
DROP SCHEMA IF EXISTS epoch_float32 CASCADE; CREATE SCHEMA epoch_float32; SET search_path = epoch_float32, public;
-- One minute of events; the label is "in the second half-minute".
CREATE TABLE t AS SELECT id, 1760000000000 + id * 50::bigint AS at_ms, id * 50::bigint AS since_ms, id > 600 AS late FROM generate_series(1, 1200) id;
SELECT metrics AS epoch_ms FROM madgpu.fit('m1', 't', 'late', 'at_ms', epochs := 5, options := '{"seed":1}');
SELECT metrics AS control_offset FROM madgpu.fit('m2', 't', 'late', 'since_ms', epochs := 5, options := '{"seed":1}');
