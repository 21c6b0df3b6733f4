"""An ONNX file that takes a table's columns gives predict's answers in plain ONNX Runtime."""

import numpy as np
import onnx
import psycopg
import pytest

from tests.helpers import paths
from tests.helpers.doc_examples import examples
from tests.helpers.networks import dense, layer, sequential
from tests.helpers.onnx_files import answers, assert_file_as_predict


@pytest.mark.long
@pytest.mark.parametrize(
    "dump", sorted(paths.CASES.glob("model_format_*.sql")), ids=lambda p: p.stem
)
def test_a_model_of_every_released_format(db, dump):
    with db.connection.transaction(force_rollback=True):
        db.run(dump.read_text())
        assert_file_as_predict(db, "released.model", "released.probe")


def test_several_labels_in_their_units_and_rows_without_an_answer(db, table, iris):
    columns = "1e9 + sl::float8 AS sl, pl, id % 3 AS part, species, 1e9 + pw::float8 * 100 AS stamp"
    table("far", f"AS SELECT id, {columns} FROM {iris}")
    db.fit("exported", "far", "species, stamp", epochs=2, exclude=["id"], encode={"part": "id"})
    db.run("UPDATE far SET pl = NULL WHERE id = 3; UPDATE far SET part = 7 WHERE id = 4")
    session = assert_file_as_predict(db, "exported", "far")
    expected = [row["prediction_stamp"] or np.nan for row in db.predict("exported", "far", "id")]
    found = answers(db, session, "far")["prediction_stamp"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
    assert np.isnan(found).sum() == 1


@pytest.mark.long
def test_a_recurrent_network_of_ids(db, table):
    tokens = "ARRAY[1 + i % 7, i % 9, i % 2 * 3, 0]"
    table("ids", f"AS SELECT i AS id, {tokens} AS x, i % 9 > 4 AS y FROM generate_series(1, 63) i")
    embedding = layer("Embedding", input_dim=10, output_dim=4, mask_zero=True)
    network = sequential([4], embedding, layer("LSTM", units=4), dense(1, "sigmoid"))
    db.fit("exported", "ids", "y", features="x", architecture=network, epochs=1)
    db.run("UPDATE ids SET x[2] = 10 WHERE id = 5")
    assert_file_as_predict(db, "exported", "ids")


def test_the_manuals_example_and_a_column_named_like_an_output(db, table):
    table(
        "orders",
        "AS SELECT i / 2.0 AS amount, (ARRAY['Oslo', 'Rome'])[1 + i % 2] AS city, i > 20 AS late,"
        " timestamptz '2024-01-01' + i * interval '17 h' AS ordered_at"
        " FROM generate_series(1, 40) i",
    )
    db.fit("late_orders", "orders", "late", epochs=1, nulls="impute", encode={"ordered_at": "time"})
    (example,) = [each for each in examples(paths.DOCS / "tables.md") if each.language == "python"]
    names = {}
    exec(example.code.replace("connect()", "connect(DSN)"), {"DSN": db.connection}, names)
    row = '{"amount": 19.9, "city": "Oslo", "ordered_at": "2024-01-31T13:30Z"}'
    expected = db.value("SELECT madgpu.predict_probability('late_orders', %s, 'true')", row)
    assert names["probabilities"][0, 1] == pytest.approx(expected, abs=1e-5)
    assert set(names["prediction"]) <= {"true", "false"}

    db.run(
        "UPDATE late_orders SET info = replace(info::text, '\"amount\"', '\"confidence\"')::json"
    )
    file = onnx.load_from_string(names["db"].export_onnx("late_orders", inputs="columns"))
    onnx.checker.check_model(file, full_check=True)
    assert [e.name for e in file.graph.output] == ["prediction", "confidence_", "probabilities"]


def test_a_wrong_option_is_refused(db, iris_model):
    with pytest.raises(psycopg.Error, match='did you mean "columns"'):
        db.value("""SELECT madgpu.export_onnx(%s, '{"inputs": "column"}')""", iris_model)
