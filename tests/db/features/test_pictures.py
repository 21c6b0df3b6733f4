"""Columns of picture files."""

import json

import numpy as np
import psycopg
import pytest

from tests.helpers.expressions import assert_as_predict
from tests.helpers.networks import dense, from_file, layer, sequential, to_file
from tests.helpers.pictures import as_file, bars, deep_file, insert, on_clear, shuffled_digits

SMALL = sequential([14, 14, 1], layer("Flatten"), dense(10, "softmax"))


@pytest.fixture
def few(table, scans):
    return table("few_scans", f"AS SELECT * FROM {scans[0]} WHERE id < 200")


def test_autofit_reads_digits_from_png_files(db, scans, scan_model):
    accuracy = db.evaluate(scan_model, scans[1])["metrics"]["accuracy"]
    print(f"test accuracy {accuracy:.3f}")
    assert accuracy >= 0.96
    feature = db.features(scan_model)["png"]
    assert feature["encoding"] == "image" and "28 x 28" in feature["detail"]


def test_expressions_and_the_exported_file_agree_with_predict(db, few, scan_model):
    assert_as_predict(db, scan_model, few)
    expected = db.column("SELECT probabilities FROM predicted ORDER BY id")
    file = db.export(scan_model)
    found = from_file(file).predict(shuffled_digits()[0][:200, ..., None], verbose=0)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    db.call("import_model", "scans_back", file, "png", "digit", None, {"replace": True})
    again = [row["probabilities"] for row in db.predict("scans_back", few, "id")]
    np.testing.assert_allclose(again, expected, atol=1e-4)
    with db.connection.transaction():
        db.run("SET LOCAL bytea_output = escape")
        sql = f"SELECT madgpu.predict_vector('{scan_model}', s) FROM {few} s WHERE id = 0"
        assert db.value(sql) == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.parametrize("function", ["fit", pytest.param("autofit", marks=pytest.mark.long)])
def test_white_on_clear_and_ten_bits_are_seen_by_every_route(db, table, function):
    table("bars", "(id int PRIMARY KEY, photo bytea, stands boolean)")
    noise = np.random.default_rng(0).integers(0, 30, (120, 16, 16))
    kinds = (
        lambda mask, _: on_clear(mask, [255] * 3),
        lambda mask, noise: deep_file(300 + 150 * mask + noise),
        lambda mask, noise: deep_file(1e-3 * mask + 1e-5 * noise, "f4", "TIFF"),
    )
    masks = enumerate(bars(120))
    insert(db, "bars", [(n, kinds[n % 3](mask, noise[n]), n % 2 == 0) for n, mask in masks])
    if function == "autofit":
        assert db.autofit("barred", "bars", "stands")["val_metrics"]["accuracy"] >= 0.9
    else:
        network = sequential([16, 16, 1], layer("Flatten"), dense(32, "relu"), dense(2, "softmax"))
        given = {"architecture": network, "compile_params": "optimizer=Adam(0.01)", "scale": 255}
        db.fit("barred", "bars", "stands", epochs=20, **given)
    assert db.evaluate("barred", "bars")["metrics"]["accuracy"] >= 0.97
    assert db.said("transparent parts on black") and not db.said("all come out")
    assert "float values from 0 to" in db.features("barred")["photo"]["detail"]
    assert_as_predict(db, "barred", "bars")


def test_blank_tiff_files_are_recognized_and_get_a_warning(db, table):
    table("blanks", "(photo bytea, y int)")
    insert(db, "blanks", [(as_file(np.zeros((n, n)), "TIFF"), n % 2) for n in range(4, 12)])
    db.fit("blank", "blanks", "y", epochs=1)
    assert db.said('pictures of column "photo" all come out blank')


def test_files_train_as_their_pixels_do(parallel, table, few):
    db, (pixels, digits) = parallel, shuffled_digits()
    table("few_pixels", "(id int, png real[], digit int)")
    insert(db, "few_pixels", [(n, pixels[n].tolist(), int(digits[n])) for n in range(200)])
    network = sequential([28, 28], layer("Flatten"), dense(10, "softmax"))
    common = {"architecture": network, "scale": 255, "batch_size": 200, "epochs": 1}
    # Before the first step, the loss does not depend on the order of the rows.
    losses = [
        db.fit("by_file", each, "digit", **common, **db.several())["loss"]
        for each in (few, "few_pixels")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_damaged_or_oversized_picture_counts_as_null_and_its_row_is_named(db, few):
    db.run(f"UPDATE {few} SET png = substr(png, 1, 60) WHERE id = 7")
    with pytest.raises(psycopg.DataError, match=r'"png" .* damaged picture .* id = 7; .*"skip"'):
        db.fit("scanned", few, "digit", architecture=SMALL)
    db.run(f"UPDATE {few} SET png = png || repeat('0', 34000000)::bytea WHERE id = 8")
    db.run(f"UPDATE {few} SET png = NULL WHERE id = 9")
    assert (
        db.fit("scanned", few, "digit", architecture=SMALL, nulls="skip", epochs=1)["rows"] == 197
    )
    assert db.said("over 32 MB in the row with id = 8") and db.said("skipped 3 rows")
    unanswered = [
        row["id"] for row in db.predict("scanned", few, "id") if row["prediction"] is None
    ]
    assert unanswered == [7, 8, 9]
    db.run(f"DELETE FROM {few} WHERE id = 8")
    assert_as_predict(db, "scanned", few)
    assert db.said("a row has an unreadable picture")
    db.run(f"DELETE FROM {few} WHERE id = 7")
    with pytest.raises(psycopg.DataError, match="is NULL in the row with id = 9"):
        db.evaluate("scanned", few)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"architecture": SMALL, "image_size": [7, 28]}, r"shape \(14, 14, 1\), but column"),
        ({"architecture": sequential([1, 14, 56], layer("Flatten"), dense(10))}, "channels last"),
        ({"image_size": [7]}, r"\[height, width\]"),
        ({"features": "id", "image_size": [7, 7]}, "there is none"),
        ({"features": "id", "encode": {"id": "image"}}, 'cannot be encoded as "image"'),
    ],
)
def test_a_size_that_does_not_fit_is_refused(db, few, given, message):
    with pytest.raises(psycopg.Error, match=message):
        db.fit("scanned", few, "digit", **given)


def test_pictures_beyond_the_cache_train_as_those_within_it(db, few, configure):
    network = sequential(
        [200, 200, 3],
        layer("AveragePooling2D", pool_size=20),
        layer("Flatten"),
        dense(10, "softmax"),
    )
    common = {"architecture": network, "scale": 255, "epochs": 1}
    # As floats they would take 96 MB.
    configure(cache_mb=32)
    within = db.fit("scanned", few, "digit", **common)
    assert not db.said("exceeds cache_mb")
    configure(cache_mb=2)
    assert db.fit("scanned", few, "digit", **common)["loss"] == within["loss"]
    assert db.said("exceeds cache_mb")


def test_an_imported_model_takes_files_or_arrays(db, table):
    import keras

    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 8, 3))
    table("swatches", "(id int, picture bytea, pixels real[])")
    insert(db, "swatches", [(n, as_file(x), x.tolist()) for n, x in enumerate(pixels)])
    table("swatch_arrays", "AS SELECT id, pixels AS picture FROM swatches")
    for shape, options in (((6, 8, 3), {}), ((None, None, 3), {"image_size": [6, 8]})):
        model = keras.Sequential(
            [keras.Input(shape), keras.layers.Conv2D(2, 3), keras.layers.GlobalMaxPooling2D()]
        )
        options = {**options, "scale": 255, "replace": True}
        db.call("import_model", "swatch_model", to_file(model), "picture", "y", None, options)
        for source in ("swatches", "swatch_arrays")[: 1 if None in shape else 2]:
            found = [row["prediction"] for row in db.predict("swatch_model", source, "id")]
            np.testing.assert_allclose(found, model(pixels / 255), atol=1e-5)
            assert_as_predict(db, "swatch_model", source)


def test_an_autoencoder_of_pictures_needs_one_column(db, few):
    network = sequential(
        [14, 14, 1], layer("Conv2D", filters=1, kernel_size=1, activation="sigmoid")
    )
    given = {"compile_params": "optimizer=Adam(0.2), loss='mse'", "scale": 255, "strategy": "hop"}
    fitted = db.fit("redrawn", few, "png", features="png", architecture=network, **given)
    drawn = np.array([row["prediction"] for row in db.predict("redrawn", few, "id")])
    halved = shuffled_digits()[0][:200].reshape(-1, 14, 2, 14, 2, 1).mean(axis=(2, 4)) / 255
    assert fitted["loss"] < 0.01 and np.square(drawn - halved).mean() < 0.01


@pytest.mark.long
def test_one_network_learns_from_numbers_text_a_picture_and_a_sequence(db, table):
    table(
        "listings",
        "(id int PRIMARY KEY, price real, note text, photo bytea, visits real[], y real)",
    )
    rng, rows = np.random.default_rng(0), []
    for n, (price, kind, bright, busy) in enumerate(rng.integers(2, size=(600, 4)).tolist()):
        note = f"flat number {n} is {['dreadful', 'lovely'][kind]} today"
        size = rng.integers(8, 20, 2)
        photo = as_file(rng.integers(90, size=(*size, 3)) + 150 * bright, ["PNG", "JPEG"][n % 2])
        visits = rng.normal(3 * busy, 1, rng.integers(2, 12)).tolist()
        rows.append(
            (
                n,
                price,
                note if n % 50 else None,
                photo,
                visits,
                price + kind + bright + busy + n / 1e4,
            )
        )
    insert(db, "listings", rows)
    assert db.autofit("listed", "listings", "y")["val_metrics"]["rmse"] < 0.3
    kinds = {name: row["encoding"] for name, row in db.features("listed").items()}
    assert kinds == {
        "id": "left out",
        "price": "number",
        "note": "text",
        "photo": "image",
        "visits": "sequence",
    }
    importance = db.call("feature_importance", "listed", "listings", {"repeats": 1})
    assert all(row["importance"] > 0.2 for row in importance)
    table("some_listings", "AS SELECT * FROM listings WHERE id < 60")
    assert_as_predict(db, "listed", "some_listings")
    with pytest.raises(psycopg.DataError, match='"photo" of the input is 5, but the model takes a'):
        row = {"price": 1, "note": "", "photo": 5, "visits": []}
        db.value("SELECT madgpu.predict_value('listed', %s::json)", json.dumps(row))
